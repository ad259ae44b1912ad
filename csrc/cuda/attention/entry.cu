// The forward pass's kernels in order, and the small ones that the backward pass shares.
#include "attention/launchers.h"
#include "warpmax/attention/cuda.h"
#include "warpmax/attention/generic/combine_splits.cuh"
#include "warpmax/attention/generic/unused_tokens.cuh"
#include "warpmax/attention/mask/summary.cuh"
#include "warpmax/ptx/early_start.cuh"

namespace warpmax::attention::cuda_backend {
namespace {

// The main kernel cannot start early behind a memset. A mask's summary clears the counter too.
__global__ void clear_counter_kernel(uint32_t* counter) {
  ptx::await_last_kernel();
  *counter = 0;
}

// A call with few splits has many rows, which need many warps at once. One with many splits has few
// rows, each of which needs many loads at once.
template <class T>
cudaError_t combine_splits(const Launch& launch) {
  const auto& [args, plan, stream] = launch;
  const int64_t blocks = ceil_div(args.out_rows() * combining_warps_of_row(args), kCombineWarps);
  return launch_kernel(plan.order.splits <= 8 ? combine_kernel<T, 4> : combine_kernel<T, 16>,
                       Grid::starting_early(plan, blocks), kCombineWarps * kLanes, 0, stream, args);
}

template <class T>
cudaError_t run_pass(const Launch& launch) {
  const KernelArgs& args = launch.args;
  if (args.counter != nullptr && !args.mask_summary)
    WARPMAX_TRY(launch_kernel(clear_counter_kernel, Grid::starting_early(launch.plan, 1), 1, 0,
                              launch.stream, args.counter));
  WARPMAX_TRY(summarise_mask(launch));
  WARPMAX_TRY(launch_tuned<T>(launch));
  return args.split_sums == nullptr ? cudaSuccess : combine_splits<T>(launch);
}

template <class T>
cudaError_t attend(const Params& params, const Plan& plan, char* workspace, cudaStream_t stream) {
  if constexpr (sizeof(T) > 2) {
    if (plan.kernel == Kernel::kGeneric) {
      const KernelArgs args = make_kernel_args(params, plan, workspace);
      WARPMAX_TRY(summarise_mask({args, plan, stream}));
      return launch_generic<T>({args, plan, stream});
    }
  }
  if constexpr (sizeof(T) <= 4) {
    for (int first = 0; first < params.value_size; first += kPassValueSize)
      WARPMAX_TRY(run_pass<T>(
          {make_kernel_args(value_pass(params, first), plan, workspace), plan, stream}));
  }
  return cudaSuccess;
}

template <class T>
cudaError_t run(const Params& params, const Plan& plan, char* workspace, cudaStream_t stream) {
  if (params.ragged() && !params.tokens_are_a_bound)
    WARPMAX_TRY(fill_unused_rows(unused_outputs(params), stream));
  if (params.size[kBatch] == 0) return cudaSuccess;
  if (plan.order.items() > INT32_MAX) return cudaErrorInvalidConfiguration;
  WARPMAX_TRY(attend<T>(params, plan, workspace, stream));
  return write_probs(params, stream);
}

}  // namespace

cudaError_t summarise_mask(const Launch& launch, int* shown_before, const View& query_bounds) {
  const auto& [args, plan, stream] = launch;
  if (!args.mask_summary) return cudaSuccess;
  const SummaryShape& shape = plan.summary;
  const int plane_tiles = larger(plan.order.tiles, shape.size[kKey]);
  const int64_t token_tiles = args.size[kBatch] * args.size[kHead] * plane_tiles;
  const bool reads_matrices = args.hide || shape.has_bias;
  if (larger(reads_matrices ? shape.tiles() : shape.rows(), shape.has_bias ? token_tiles : 0) >
      INT32_MAX)
    return cudaErrorInvalidConfiguration;
  const auto run = [&](auto kernel, int64_t blocks, const auto&... arguments) {
    return launch_kernel(kernel, Grid::starting_early(launch.plan, blocks), kSummaryThreads, 0,
                         launch.stream, arguments...);
  };
  const int64_t warp_to_a_row = ceil_div(shape.rows() * kLanes, kSummaryThreads);
  if (shape.has_spans)
    WARPMAX_TRY(run(summarise_compact_masks_kernel, warp_to_a_row, args, shape, query_bounds));
  if (reads_matrices) WARPMAX_TRY(run(summarise_mask_kernel, shape.tiles(), args, shape));
  if (shape.has_bias)
    WARPMAX_TRY(run(check_faint_tiles_kernel, token_tiles, args, shape, plane_tiles));
  if (shown_before == nullptr) return cudaSuccess;
  return run(link_shown_tiles_kernel, warp_to_a_row, args, shape, shown_before);
}

cudaError_t fill_unused_rows(const UnusedResults& results, cudaStream_t stream) {
  constexpr int64_t kBlocksSharingHeads = 8;
  const dim3 grid(ceil_div(results.side.packing.tokens, kClearingThreads),
                  smaller(results.first.heads, kBlocksSharingHeads));
  return launch_kernel(fill_unused_rows_kernel, grid, kClearingThreads, 0, stream, results);
}

cudaError_t write_probs(const Params& params, cudaStream_t stream) {
  if (!params.probs) return cudaSuccess;
  const Plan generic = make_generic_plan(params);
  if (generic.order.items() > INT32_MAX) return cudaErrorInvalidConfiguration;
  return dispatch_type<__half, __nv_bfloat16>(params.type, [&]<class T>() {
    return launch_probs<T>({make_kernel_args(params, generic, nullptr), generic, stream});
  });
}

cudaError_t forward(const Params& params, const Plan& plan, void* workspace, cudaStream_t stream) {
  if (params.out_rows() == 0) return cudaSuccess;
  return dispatch_type<__half, __nv_bfloat16>(params.type, [&]<class T>() {
    return run<T>(params, plan, static_cast<char*>(workspace), stream);
  });
}

}  // namespace warpmax::attention::cuda_backend
