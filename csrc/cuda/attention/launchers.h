// The attention launchers, which compile in parallel, a few to a file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include "warpmax/attention/plan/chunked_args.h"
#include "warpmax/attention/schedule/key_work.h"
#include "warpmax/attention/schedule/unused_rows.h"

#define WARPMAX_TRY(call) \
  if (const cudaError_t status = (call); status != cudaSuccess) return status

namespace warpmax::attention::cuda_backend {

struct Launch {
  const KernelArgs& args;
  const Plan& plan;
  cudaStream_t stream;
};

struct BackwardLaunch {
  const BackwardArgs& args;
  const BackwardPlan& plan;
  cudaStream_t stream;
};

template <class T, int kShape, Variant kVariant>
cudaError_t launch_sm90(const Launch& launch);
template <class T, int kShape, Variant kVariant>
cudaError_t launch_sm90(const BackwardLaunch& launch);

template <class T, int kShape, Variant kVariant>
cudaError_t launch_sm80(const Launch& launch);
template <class T, int kShape, Variant kVariant>
cudaError_t launch_sm80(const BackwardLaunch& launch);

cudaError_t launch_fp32(const Launch& launch);
cudaError_t launch_fp32(const BackwardLaunch& launch);

template <class T, int kShape>
cudaError_t launch_short(const Launch& launch);
template <class T, int kShape>
cudaError_t launch_short(const BackwardLaunch& launch);

template <class T, int kShape>
cudaError_t launch_decode(const Launch& launch);

template <class T>
cudaError_t launch_chunked_sm90(const ChunkedArgs& args, const Plan& plan, cudaStream_t stream);
template <class T>
cudaError_t launch_chunked_sm80(const ChunkedArgs& args, const Plan& plan, cudaStream_t stream);

template <class T>
cudaError_t launch_generic(const Launch& launch);
template <class T>
cudaError_t launch_generic(const BackwardLaunch& launch);

template <class T>
cudaError_t launch_probs(const Launch& launch);
template <class T>
cudaError_t launch_bias_gradient(const BackwardLaunch& launch);

// Does nothing if the plan has no summary. The backward pass's two tables are optional.
cudaError_t summarise_mask(const Launch& launch, int* shown_before = nullptr,
                           const View& query_bounds = {});
cudaError_t fill_unused_rows(const UnusedResults& results, cudaStream_t stream);
// Does nothing if the call wants none.
cudaError_t write_probs(const Params& params, cudaStream_t stream);

// `bytes` must be the same in every launch of a kernel.
cudaError_t allow_shared_memory(const void* kernel, int bytes);

#ifdef WARPMAX_WITH_SM90
inline constexpr bool kHasSm90 = true;
#else
inline constexpr bool kHasSm90 = false;
#endif

// Calls launch<kShape>() with the plan's head shape, which is one of the first kShapes.
template <int kShapes, class LaunchShape>
cudaError_t with_shape(const Plan& plan, LaunchShape launch) {
  if constexpr (kShapes > 1) {
    if (plan.head_shape != kShapes - 1) return with_shape<kShapes - 1>(plan, launch);
  }
  return launch.template operator()<kShapes - 1>();
}

// Calls launch<kShape, kVariant>() for a chunked plan.
template <class LaunchShape>
cudaError_t with_chunked_shape(const Plan& plan, LaunchShape launch) {
  return with_shape<kChunkedShapeCount>(plan, [&]<int kShape>() {
    if constexpr (has_plain_variant(kChunkedShapes[kShape])) {
      if (plan.variant == Variant::kPlain)
        return launch.template operator()<kShape, Variant::kPlain>();
    }
    return launch.template operator()<kShape, Variant::kGeneral>();
  });
}

// The main kernel that a plan names, for a half type.
template <class T, class AnyLaunch>
cudaError_t launch_half(const AnyLaunch& launch) {
  constexpr bool kForward = std::is_same_v<AnyLaunch, Launch>;
  const Plan& plan = launch.plan;
  if (plan.kernel == Kernel::kShort) {
    return with_shape<kShortShapeCount>(
        plan, [&]<int kShape>() { return launch_short<T, kShape>(launch); });
  }
  if constexpr (kForward) {
    if (plan.kernel == Kernel::kDecode) {
      return with_shape<kDecodeShapeCount>(
          plan, [&]<int kShape>() { return launch_decode<T, kShape>(launch); });
    }
  }
  return with_shape<(kForward ? kHeadShapeCount : kBackwardShapeCount)>(plan, [&]<int kShape>() {
    const bool plain = plan.variant == Variant::kPlain;
    if constexpr (kHasSm90 && (kForward || kBackwardShapes[kForward ? 0 : kShape].sm90.rows != 0)) {
      if (plan.kernel == Kernel::kSm90) {
        return plain ? launch_sm90<T, kShape, Variant::kPlain>(launch)
                     : launch_sm90<T, kShape, Variant::kGeneral>(launch);
      }
    }
    return plain ? launch_sm80<T, kShape, Variant::kPlain>(launch)
                 : launch_sm80<T, kShape, Variant::kGeneral>(launch);
  });
}

// The same for any type but fp64.
template <class T, class AnyLaunch>
cudaError_t launch_tuned(const AnyLaunch& launch) {
  if constexpr (sizeof(T) == 2) {
    return launch_half<T>(launch);
  } else {
    return launch_fp32(launch);
  }
}

#ifdef __CUDACC__
struct Grid {
  dim3 blocks;
  unsigned cluster_blocks = 1;
  bool starts_early = false;  // see ptx/early_start.cuh

  Grid(dim3 blocks) : blocks(blocks) {}
  Grid(int64_t blocks, int cluster_blocks = 1) : blocks(blocks), cluster_blocks(cluster_blocks) {}

  // Where the plan allows it.
  static Grid starting_early(const Plan& plan, int64_t blocks, int cluster_blocks = 1) {
    Grid grid(blocks, cluster_blocks);
    grid.starts_early = plan.starts_early;
    return grid;
  }
};

template <class... Args>
cudaError_t launch_kernel(void (*kernel)(Args...), Grid grid, int threads, int shared_bytes,
                          cudaStream_t stream, const Args&... args) {
  if (shared_bytes > 48 * 1024)
    WARPMAX_TRY(allow_shared_memory(reinterpret_cast<const void*>(kernel), shared_bytes));
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{grid.blocks, dim3(threads), static_cast<size_t>(shared_bytes),
                            stream,      attributes,    0};
  if (grid.cluster_blocks > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {grid.cluster_blocks, 1, 1};
  }
  if (grid.starts_early) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  const void* pointers[] = {&args...};
  return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel),
                             const_cast<void**>(pointers));
}
#endif

}  // namespace warpmax::attention::cuda_backend
