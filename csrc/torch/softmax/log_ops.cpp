// The ops of log_softmax.
#include "back_end.h"
#include "cpu/softmax/entry.h"
#include "op.h"
#include "softmax/call.h"
#include "softmax/rows.h"

namespace warpmax::ops {
namespace {

Values log_softmax_op(const Values& arguments) {
  const Tensor given = arguments.tensor("x");
  const Tensor y = check_and_allocate_y(given, arguments);
  if (given.is_meta() || given.numel() == 0) return {{"y", y}};
  const Tensor x = with_adjacent_keys(given, y);
  SoftmaxCall call(x, x.scalar_type(), y.scalar_type(), arguments);
  call.bind(call.params.x, x);
  call.bind(call.params.y, y);
  call.for_each_batch([&] { softmax::cpu_backend::log_forward(call.params); });
  return {{"y", y}};
}

Values log_softmax_backward_op(const Values& arguments) {
  const Tensor saved = arguments.tensor("y");
  const at::ScalarType x_type = type_or(arguments["x_dtype"], saved);
  check_floating(saved, "y");
  check_like(arguments.tensor("grad"), "grad", saved, "y", saved.scalar_type());
  check_result_type(x_type, saved.scalar_type());

  const Tensor grad_x = allocate(saved, saved.sym_sizes(), x_type);
  if (saved.is_meta() || saved.numel() == 0) return {{"grad_x", grad_x}};
  const Tensor y = with_adjacent_keys(saved);
  const Tensor grad = with_adjacent_keys(arguments.tensor("grad"), grad_x);
  SoftmaxCall call(y, x_type, y.scalar_type(), arguments);
  call.bind(call.params.y, y);
  call.bind(call.params.grad_y, grad);
  call.bind(call.params.grad_x, grad_x);
  call.for_each_batch([&] { softmax::cpu_backend::log_backward(call.params); });
  return {{"grad_x", grad_x}};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpmax, library) {
  Op::define_for_cpu(
      library, "log_softmax",
      "Tensor x, Tensor? hide, Tensor? bias, float scale, float? softcap, ScalarType? dtype", {"y"},
      log_softmax_op);
  Op::define_for_cpu(library, "log_softmax_backward",
                     "Tensor grad, Tensor y, float scale, ScalarType? x_dtype", {"grad_x"},
                     log_softmax_backward_op);
}

}  // namespace warpmax::ops
