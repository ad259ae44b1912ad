// The forward pass's kernels in order, and the small ones that the backward pass shares.
#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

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

template <class T>
cudaError_t attend(const Launch& launch) {
  if constexpr (sizeof(T) > 2) {
    return launch_generic<T>(launch);
  } else {
    const KernelArgs& args = launch.args;
    if (args.counter != nullptr && !args.mask_summary)
      WARPMAX_TRY(launch_kernel(clear_counter_kernel, Grid::starting_early(1), 1, 0, launch.stream,
                                args.counter));
    WARPMAX_TRY(summarise_mask(launch));
    WARPMAX_TRY((launch_half<T, kHeadShapeCount>(launch)));
    if (args.split_sums == nullptr) return cudaSuccess;
    const int threads = ceil_div(args.value_size, kLanes) * kLanes;
    return launch_kernel(combine_kernel<T>, args.out_rows(), threads, 0, launch.stream, args);
  }
}

template <class T>
cudaError_t run(const Params& params, const Plan& plan, char* workspace, cudaStream_t stream) {
  if (params.ragged() && !params.tokens_are_a_bound)
    WARPMAX_TRY(fill_unused_rows(unused_outputs(params), stream));
  if (params.size[kBatch] == 0) return cudaSuccess;
  if (plan.order.items() > INT32_MAX) return cudaErrorInvalidConfiguration;
  WARPMAX_TRY(attend<T>({make_kernel_args(params, plan, workspace), plan, stream}));
  if (!params.probs) return cudaSuccess;
  const Plan generic = make_generic_plan(params);
  if (generic.order.items() > INT32_MAX) return cudaErrorInvalidConfiguration;
  return launch_probs<T>({make_kernel_args(params, generic, nullptr), generic, stream});
}

}  // namespace

cudaError_t summarise_mask(const Launch& launch) {
  if (!launch.args.mask_summary) return cudaSuccess;
  SummaryShape shape{.tile_keys = launch.plan.tile.keys};
  std::copy_n(launch.plan.summary_size, kAxes, shape.size);
  if (shape.tiles() > INT32_MAX) return cudaErrorInvalidConfiguration;
  return launch_kernel(summarise_mask_kernel, shape.tiles(), kSummaryThreads, 0, launch.stream,
                       launch.args, shape);
}

cudaError_t fill_unused_rows(const UnusedResults& results, cudaStream_t stream) {
  constexpr int64_t kBlocksSharingHeads = 8;
  const dim3 grid(ceil_div(results.side.packing.tokens, kClearingThreads),
                  smaller(results.first.heads, kBlocksSharingHeads));
  return launch_kernel(fill_unused_rows_kernel, grid, kClearingThreads, 0, stream, results);
}

cudaError_t current_device(Device& device) {
  int index = 0;
  int major = 0;
  cudaError_t status = cudaGetDevice(&index);
  for (const auto& [value, attribute] :
       {std::pair{&major, cudaDevAttrComputeCapabilityMajor},
        std::pair{&device.multiprocessors, cudaDevAttrMultiProcessorCount}}) {
    if (status == cudaSuccess) status = cudaDeviceGetAttribute(value, attribute, index);
  }
  const char* wanted = std::getenv("WARPMAX_ATTENTION_KERNEL");
  const bool forced = wanted != nullptr && std::string_view(wanted) == "sm80";
  device.half_kernel = kHasSm90 && major == 9 && !forced ? Kernel::kSm90 : Kernel::kSm80;
  return status;
}

cudaError_t forward(const Params& params, const Plan& plan, void* workspace, cudaStream_t stream) {
  if (params.out_rows() == 0) return cudaSuccess;
  return dispatch_type<__half, __nv_bfloat16>(params.type, [&]<class T>() {
    return run<T>(params, plan, static_cast<char*>(workspace), stream);
  });
}

}  // namespace warpmax::attention::cuda_backend
