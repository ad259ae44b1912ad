// The backward pass's kernels, in order.
#include "attention/launchers.h"
#include "warpmax/attention/cuda.h"
#include "warpmax/attention/generic/backward_rows.cuh"
#include "warpmax/attention/generic/sum_partial_dkv.cuh"

namespace warpmax::attention::cuda_backend {
namespace {

template <class T, bool kHasVectors = sizeof(T) == 2>
cudaError_t find_row_terms(const BackwardLaunch& launch) {
  return launch_kernel(row_terms_kernel<T, kHasVectors>,
                       Grid::starting_early(launch.plan, launch.args.order.items()),
                       launch.plan.tile.rows / kWarpRows * kLanes, 0, launch.stream, launch.args,
                       launch.plan.head_size());
}

cudaError_t summarise(const BackwardLaunch& launch) {
  const auto& [args, plan, stream] = launch;
  if (args.query_bounds)
    WARPMAX_TRY(cudaMemsetAsync(args.query_bounds.data, 0, plan.query_bounds, stream));
  return summarise_mask({args, plan, stream}, args.shown_before, args.query_bounds);
}

template <class T>
cudaError_t run_tiled(const BackwardLaunch& launch) {
  const auto& [args, plan, stream] = launch;
  WARPMAX_TRY((find_row_terms<T, true>(launch)));
  WARPMAX_TRY(summarise(launch));
  WARPMAX_TRY(launch_tuned<T>(launch));
  if (args.partial_dk) {
    const dim3 grid(plan.key_order.items() / plan.step_splits, plan.tile.keys / kSummedKeys, 2);
    WARPMAX_TRY(launch_kernel(sum_partial_dkv_kernel<T>, grid, kSummingThreads, 0, stream, args));
  }
  return launch_kernel(convert_dq_kernel<T>, args.order.items(),
                       plan.tile.rows / kWarpRows * kLanes, 0, stream, args, plan.head_size());
}

template <class T>
cudaError_t run_main(const BackwardLaunch& launch) {
  if constexpr (sizeof(T) == 2) {
    return launch.plan.kernel == Kernel::kShort ? launch_half<T>(launch) : run_tiled<T>(launch);
  } else {
    if constexpr (sizeof(T) == 4) {
      if (launch.plan.kernel == Kernel::kShort) return launch_fp32(launch);
      if (launch.plan.kernel == Kernel::kFp32) return run_tiled<T>(launch);
    }
    WARPMAX_TRY(find_row_terms<T>(launch));
    WARPMAX_TRY(summarise(launch));
    return launch_generic<T>(launch);
  }
}

template <class T>
cudaError_t run(const Params& params, const Gradients& grad, const BackwardPlan& plan,
                char* workspace, cudaStream_t stream) {
  const BackwardArgs args = make_backward_args(params, grad, plan, workspace);
  WARPMAX_TRY(run_main<T>({args, plan, stream}));
  if (plan.dbias_splits == 0) return cudaSuccess;

  // That kernel has the generic tiles, and so row terms in their layout.
  BackwardPlan generic = make_generic_backward_plan(params);
  generic.dbias_splits = plan.dbias_splits;
  BackwardArgs generic_args = make_backward_args(params, grad, generic, workspace);
  generic_args.partial_dbias = args.partial_dbias;
  if (generic.tile.rows != plan.tile.rows || plan.kernel == Kernel::kShort)
    WARPMAX_TRY(find_row_terms<T>({generic_args, generic, stream}));
  return launch_bias_gradient<T>({generic_args, generic, stream});
}

}  // namespace

cudaError_t backward(const Params& params, const Gradients& grad, const BackwardPlan& plan,
                     void* workspace, cudaStream_t stream) {
  if (params.ragged()) {
    for (const UnusedResults& unused : unused_gradients(params, grad))
      WARPMAX_TRY(fill_unused_rows(unused, stream));
  }
  if (larger(larger(plan.order.items(), plan.key_order.items()), plan.blocks) > INT32_MAX ||
      params.out_rows() > UINT32_MAX)
    return cudaErrorInvalidConfiguration;
  return dispatch_type<__half, __nv_bfloat16>(params.type, [&]<class T>() {
    return run<T>(params, grad, plan, static_cast<char*>(workspace), stream);
  });
}

}  // namespace warpmax::attention::cuda_backend
