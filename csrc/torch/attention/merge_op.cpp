// The op that joins the pieces of a split sequence, in place.
#include "warpmax/attention/plan/merge.h"

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>

#include "attention/views.h"
#include "checks.h"
#include "op.h"
#ifdef WARPMAX_WITH_CUDA
#include "warpmax/attention/cuda.h"
#endif

namespace warpmax::ops {
namespace {

template <class T>
void merge_on_cpu(const attention::Merge& merge) {
  using Acc = Accumulator<T>;
  at::parallel_for(0, merge.rows(), 256, [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) {
      const RowIndex<int64_t> at = merge.index(number);
      const auto row = merge.read<Acc>(at);
      merge.write(at, row);
      Acc* sums = merge.sums.row<Acc>(at);
      const T* out = merge.out.row<T>(at);
      for (int64_t d = 0; d < merge.size[kKey]; ++d) sums[d] = row.merged(sums[d], out[d]);
    }
  });
}

void run_merge(const attention::Merge& merge, at::Device device) {
  check_back_end(device);
#ifdef WARPMAX_WITH_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    return check_launch(attention::cuda_backend::run(merge, c10::cuda::getCurrentCUDAStream()));
  }
#endif
  dispatch_type<at::Half, at::BFloat16>(merge.type, [&]<class T>() { merge_on_cpu<T>(merge); });
}

Values merge_op(const Values& arguments) {
  const Tensor out = arguments.tensor("out");
  const Tensor sums = arguments.tensor("sums");
  const Tensor lse = arguments.tensor("lse");
  check_floating(out, "out");
  const at::ScalarType working_type = at::toOpMathType(out.scalar_type());
  check_like(sums, "sums", out, "out", working_type);
  TORCH_CHECK_VALUE(
      (out.dim() == 3 || out.dim() == 4) && out.sym_stride(-1) == 1 && sums.sym_stride(-1) == 1,
      "out and sums take attention's results, with adjacent features");
  check_like(lse, "lse", out.select(-1, 0).mT(), "out's rows", at::kDouble);
  check_like(arguments.tensor("residual"), "residual", lse, "lse", working_type);
  for (const Name name : Names{"peak", "total"})
    check_like(arguments.tensor(name), name.c_str(), lse, "lse", at::kDouble);
  for (const Name name : Names{"sums", "peak", "total"})
    check_writable(arguments.tensor(name), name.c_str());
  if (out.is_meta() || out.numel() == 0) return {};

  run_merge({.size = {out.dim() == 4 ? out.size(0) : 1, out.size(-2), out.size(-3), out.size(-1)},
             .type = dtype_of(out.scalar_type()),
             .sums = tokens_of(sums),
             .peak = rows_of(arguments.tensor("peak")),
             .total = rows_of(arguments.tensor("total")),
             .out = tokens_of(out),
             .lse = rows_of(lse),
             .residual = rows_of(arguments.tensor("residual"))},
            out.device());
  return {};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpmax, library) {
  Op::define(library, "attention_merge_",
             "Tensor(a!) sums, Tensor(b!) peak, Tensor(c!) total, Tensor out, Tensor lse, "
             "Tensor residual",
             {}, merge_op);
}

}  // namespace warpmax::ops
