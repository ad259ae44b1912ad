// The tangent kernels, in order.
#include "attention/tangent_launchers.h"
#include "warpmax/attention/cuda.h"

namespace warpmax::attention::cuda_backend {
namespace {

template <class T>
cudaError_t launch_pass(const TangentLaunch& launch) {
  if constexpr (kHasSm90) {
    if (launch.plan.kernel == Kernel::kSm90) return launch_tangents<T, Kernel::kSm90>(launch);
  }
  return launch_tangents<T, Kernel::kSm80>(launch);
}

cudaError_t fill_unused(const Params& params, const Tangents& tangent, const Gradients& grad,
                        cudaStream_t stream) {
  UnusedResults outputs = unused_outputs(params);
  WARPMAX_TRY(fill_unused_rows(outputs, stream));
  outputs.first.view = tangent.out;
  outputs.second = UnusedRows::per_row(params, tangent.lse, 0);
  WARPMAX_TRY(fill_unused_rows(outputs, stream));
  if (!grad.out) return cudaSuccess;
  for (const UnusedResults& unused : unused_gradients(params, grad))
    WARPMAX_TRY(fill_unused_rows(unused, stream));
  return cudaSuccess;
}

}  // namespace

cudaError_t find_tangents(const Params& params, const Tangents& tangent, const Gradients& grad,
                          const TangentPlan& plan, void* workspace, cudaStream_t stream) {
  for (const BackwardPlan& pass : plan.passes) {
    if (larger(pass.order.items(), pass.blocks) > INT32_MAX || params.out_rows() > UINT32_MAX)
      return cudaErrorInvalidConfiguration;
  }
  if (params.ragged()) WARPMAX_TRY(fill_unused(params, tangent, grad, stream));
  for (int number = 0; number < plan.pass_count; ++number) {
    const BackwardPlan& pass = plan.passes[number];
    const TangentArgs args =
        make_tangent_args(params, tangent, grad, pass, static_cast<char*>(workspace));
    const TangentLaunch launch{args, pass, static_cast<TangentPass>(number), stream};
    WARPMAX_TRY(summarise_mask({args, pass, stream}));
    WARPMAX_TRY(params.type == DType::kFloat16 ? launch_pass<__half>(launch)
                                               : launch_pass<__nv_bfloat16>(launch));
  }
  return cudaSuccess;
}

}  // namespace warpmax::attention::cuda_backend
