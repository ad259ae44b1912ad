// The kernels of a forward pass that reads a cache, or is batch-invariant, in order.
#include "attention/launchers.h"
#include "warpmax/attention/chunked/finish.cuh"
#include "warpmax/attention/chunked/paged_tiles.cuh"
#include "warpmax/attention/chunked/prepare.cuh"
#include "warpmax/attention/cuda.h"
#include "warpmax/attention/generic/forward.cuh"

namespace warpmax::attention::cuda_backend {
namespace {

cudaError_t prepare(const ChunkedArgs& args, const ChunkedPlan& plan, cudaStream_t stream) {
  constexpr int64_t kMostBlocks = 2048;  // as in a mixed batch most have nothing to append
  if (!args.cache && plan.most_extra_items == 0 && args.counter == nullptr) return cudaSuccess;
  const int64_t sequences = args.cache ? args.size[kBatch] : 0;
  if (sequences == INT32_MAX) return cudaErrorInvalidConfiguration;
  const int64_t new_keys =
      args.cache.new_k && args.ragged() ? args.size[kQuery] : args.cache.new_keys;
  Grid grid = Grid::starting_early(plan, sequences + 1);
  grid.blocks.y =
      larger<int64_t>(smaller(ceil_div(new_keys * args.key_heads, chunked::kPrepareWarps),
                              kMostBlocks / grid.blocks.x),
                      1);
  return launch_kernel(chunked::prepare_kernel, grid, chunked::kPrepareThreads, 0, stream, args);
}

template <class T>
cudaError_t attend_in_half(const ChunkedArgs& args, const Plan& plan, cudaStream_t stream) {
  constexpr int64_t kFinishBlocksForEach = 8;  // of Hopper's, which leave them few rows
  int64_t blocks = ceil_div(args.out_rows(), chunked::kFinishWarps);
  if (plan.kernel == Kernel::kSm80) {
    WARPMAX_TRY(launch_chunked_sm80<T>(args, plan, stream));
  } else if constexpr (kHasSm90) {
    WARPMAX_TRY(launch_chunked_sm90<T>(args, plan, stream));
    if (args.most_extra_items == 0) return cudaSuccess;
    blocks = smaller(blocks, kFinishBlocksForEach * args.resident_blocks);
  }
  return launch_kernel(chunked::finish_kernel<T>, Grid::starting_early(plan, blocks),
                       chunked::kFinishWarps * kLanes, 0, stream, args);
}

template <class T>
cudaError_t attend(const ChunkedArgs& args, const Plan& plan, cudaStream_t stream) {
  WARPMAX_TRY(summarise_mask({args, plan, stream}));
  if constexpr (sizeof(T) > 2) {
    const dim3 grid(plan.blocks, ceil_div(args.value_size, kGenericValueColumns));
    return launch_kernel(generic::forward_kernel<T, ChunkedArgs>, grid, generic::kThreads,
                         sizeof(generic::Products<T>), stream, args);
  } else {
    return attend_in_half<T>(args, plan, stream);
  }
}

}  // namespace

cudaError_t forward(const ChunkedParams& params, const ChunkedPlan& plan, void* workspace,
                    cudaStream_t stream) {
  if (larger(plan.order.items() + plan.most_extra_items, params.out_rows()) > INT32_MAX)
    return cudaErrorInvalidConfiguration;
  if (params.ragged() && params.out_rows() > 0)
    WARPMAX_TRY(fill_unused_rows(unused_outputs(params), stream));
  if (params.size[kBatch] == 0) return cudaSuccess;
  const ChunkedArgs args = make_chunked_args(params, plan, static_cast<char*>(workspace));
  WARPMAX_TRY(prepare(args, plan, stream));
  if (params.out_rows() == 0) return cudaSuccess;
  return dispatch_type<__half, __nv_bfloat16>(params.type, [&]<class T>() {
    WARPMAX_TRY(attend<T>(args, plan, stream));
    return write_probs(params, stream);
  });
}

}  // namespace warpmax::attention::cuda_backend
