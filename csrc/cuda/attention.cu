// The CUDA entry points: a planned call's kernels, in order.
#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "attention_launchers.h"
#include "warpmax/attention/combine.cuh"
#include "warpmax/attention/cuda.h"
#include "warpmax/attention/mask_summary.cuh"
#include "warpmax/attention/unused_tokens.cuh"

namespace warpmax::attention::cuda_backend {
namespace {

#ifdef WARPMAX_WITH_SM90
constexpr bool kHasSm90 = true;
#else
constexpr bool kHasSm90 = false;
#endif

template <class T, Variant kVariant, int kShape = 0>
cudaError_t launch_half(const Launch& launch) {
  if constexpr (kShape + 1 < kHeadShapeCount) {
    if (launch.plan.head_shape != kShape) return launch_half<T, kVariant, kShape + 1>(launch);
  }
  if constexpr (kHasSm90) {
    if (launch.plan.kernel == Kernel::kSm90) {
      return launch_sm90<Traits<T, Kernel::kSm90, kShape, kVariant>>(launch);
    }
  }
  return launch_sm80<Traits<T, Kernel::kSm80, kShape, kVariant>>(launch);
}

cudaError_t summarise_mask(const Launch& launch) {
  SummaryShape shape{.tile_keys = launch.plan.tile.keys};
  std::copy_n(launch.plan.summary_size, kAxes, shape.size);
  if (shape.tiles() > INT32_MAX) return cudaErrorInvalidConfiguration;
  return launch_kernel(summarise_mask_kernel, shape.tiles(), kSummaryThreads, 0, launch.stream,
                       launch.args, shape);
}

template <class T>
cudaError_t attend(const Launch& launch) {
  if constexpr (sizeof(T) > 2) {
    return launch_simple<T>(launch);
  } else {
    const KernelArgs& args = launch.args;
    cudaError_t status = cudaSuccess;
    if (args.counter) status = cudaMemsetAsync(args.counter, 0, sizeof(uint32_t), launch.stream);
    if (status == cudaSuccess && args.mask_summary) status = summarise_mask(launch);
    if (status != cudaSuccess) return status;
    status = launch.plan.variant == Variant::kPlain ? launch_half<T, Variant::kPlain>(launch)
                                                    : launch_half<T, Variant::kGeneral>(launch);
    if (status != cudaSuccess || args.split_sums == nullptr) return status;
    const int threads = ceil_div(args.value_size, kLanes) * kLanes;
    return launch_kernel(combine_kernel<T>, args.out_rows(), threads, 0, launch.stream, args);
  }
}

template <class T>
cudaError_t clear_unused_tokens(const Params& params, cudaStream_t stream) {
  constexpr int64_t kBlocksSharingHeads = 8;
  const dim3 grid(ceil_div(params.out_tokens(), kClearingThreads),
                  smaller(params.size[kHead], kBlocksSharingHeads));
  return launch_kernel(clear_unused_tokens_kernel<T>, grid, kClearingThreads, 0, stream, params);
}

template <class T>
cudaError_t run(const Params& params, const Plan& plan, char* workspace, cudaStream_t stream) {
  cudaError_t status = cudaSuccess;
  if (params.ragged() && !params.tokens_are_a_bound) {
    status = clear_unused_tokens<T>(params, stream);
  }
  if (status != cudaSuccess || params.size[kBatch] == 0) return status;
  if (plan.order.items() > INT32_MAX) return cudaErrorInvalidConfiguration;
  status = attend<T>({make_kernel_args(params, plan, workspace), plan, stream});
  if (status != cudaSuccess || !params.probs) return status;
  const Plan simple = make_simple_plan(params);
  if (simple.order.items() > INT32_MAX) return cudaErrorInvalidConfiguration;
  return launch_probs<T>({make_kernel_args(params, simple, nullptr), simple, stream});
}

}  // namespace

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
