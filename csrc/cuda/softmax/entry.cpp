// The CUDA entry points: plan a call and hand it to the launcher for its types.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "softmax/launchers.h"
#include "warpmax/softmax/cuda.h"

namespace warpmax::softmax::cuda_backend {
namespace {

template <class Launch>
cudaError_t with_types(const Params& params, Launch launch) {
  return dispatch_types<__half, __nv_bfloat16>(params, launch);
}

template <Pass kPass>
cudaError_t run(const Params& whole, cudaStream_t stream, Limits limits) {
  if (whole.rows() == 0 || whole.size[kKey] == 0) return cudaSuccess;
  const int width = vector_width(size_of(whole.y_type));
  if (whole.dropout.seed != nullptr &&
      !result_phases(whole, kPass).match(position_phases(whole), whole, width)) {
    return cudaErrorMisalignedAddress;
  }
  cudaError_t status = cudaSuccess;
  for_each_launch(whole, limits.rows_per_launch, [&](const Params& params) {
    if (status != cudaSuccess) return;
    KernelArgs args = make_kernel_args(params, kPass);
    const auto plan_within = [&](int cluster_blocks) {
      return make_plan(kPass, choose_variant(args, kPass), params.y_type, params.size[kKey],
                       smaller(cluster_blocks, limits.cluster_blocks));
    };
    Plan plan = plan_within(kMaxClusterBlocks);
    if (int most = 1; plan.cluster_blocks > 1) {
      if ((status = max_cluster_blocks(stream, most)) != cudaSuccess) return;
      plan = plan_within(most);
    }
    args.row_lanes = plan.row_lanes;
    status = with_types(
        params, [&]<class X, class Y>() { return launch_rows<X, Y, kPass>(args, plan, stream); });
  });
  return status;
}

}  // namespace

cudaError_t forward(const Params& params, cudaStream_t stream, Limits limits) {
  return run<Pass::kForward>(params, stream, limits);
}

cudaError_t backward(const Params& params, cudaStream_t stream, Limits limits) {
  return params.x ? run<Pass::kBackwardFromX>(params, stream, limits)
                  : run<Pass::kBackwardFromY>(params, stream, limits);
}

cudaError_t bias_grad(const Params& params, const BiasGradParams& grad_bias, cudaStream_t stream) {
  if (params.rows() == 0 || params.size[kKey] == 0) return cudaSuccess;
  return with_types(params, [&]<class X, class Y>() {
    return params.x ? launch_bias_grad<X, Y, Pass::kBackwardFromX>(params, grad_bias, stream)
                    : launch_bias_grad<X, Y, Pass::kBackwardFromY>(params, grad_bias, stream);
  });
}

}  // namespace warpmax::softmax::cuda_backend
