// The ops of log_softmax.
#include "autograd_node.h"
#include "back_end.h"
#include "op.h"
#include "softmax/forward.h"

namespace warpmax::ops {
namespace {

Values log_softmax_op(const Values& arguments) {
  const Tensor x = arguments.tensor("x");
  const Tensor y = check_and_allocate_y(x, arguments);
  if (!x.is_meta() && x.numel() != 0) run_forward(x, arguments, y, {}, /*logarithm=*/true);
  return {{"y", y}};
}

Values log_softmax_backward_op(const Values& arguments) {
  const Tensor saved = arguments.tensor("y");
  const at::ScalarType x_type = type_or(arguments["x_dtype"], saved);
  check_floating(saved, "y");
  check_like(arguments.tensor("grad"), "grad", saved, "y", saved.scalar_type());
  check_result_type(x_type, saved.scalar_type());

  const Tensor grad_x = allocate_scores(saved, x_type, arguments);
  if (saved.is_meta() || saved.numel() == 0) return {{"grad_x", grad_x}};
  const KernelLayout layout(grad_x, arguments, true);
  const Tensor y = layout.input(saved, false);
  const Tensor grad = layout.input(arguments.tensor("grad"), true);
  SoftmaxCall call(y, x_type, y.scalar_type(), arguments);
  call.params.logarithm = true;
  call.bind(call.params.y, y);
  call.bind(call.params.grad_y, grad);
  call.bind(call.params.grad_x, layout.target());
  call.run(SoftmaxCall::Kernel::kBackward);
  layout.finish();
  return {{"grad_x", grad_x}};
}

Values keep_for_log_softmax_backward(const Values& arguments, const Values& results) {
  return {{"y", results["y"]},
          {"scale", arguments["scale"]},
          {"x_dtype", arguments.tensor("x").scalar_type()},
          {"keys_at", arguments["keys_at"]}};
}

Values log_softmax_gradients(const Values& kept, const Values& grads, const Names& /*wanted*/) {
  if (!grads.has("y")) return {};
  Values arguments = kept;
  arguments.add("grad", grads["y"]);
  return {{"x", Op::named("log_softmax_backward")(std::move(arguments))["grad_x"]}};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpmax, library) {
  Op::define(
      library, "log_softmax",
      "Tensor x, Tensor? hide, Tensor? bias, float scale, float? softcap, ScalarType? dtype, "
      "int? keys_at=None",
      {"y"}, log_softmax_op,
      Derivative{{"x"},
                 {"y"},
                 {"softcap"},
                 nullptr,
                 {},
                 keep_for_log_softmax_backward,
                 log_softmax_gradients,
                 call_and_record<LogSoftmax>});
  Op::define(library, "log_softmax_backward",
             "Tensor grad, Tensor y, float scale, ScalarType? x_dtype, int? keys_at=None",
             {"grad_x"}, log_softmax_backward_op);
}

}  // namespace warpmax::ops
