// The launches of the kernels for short sequences, for any type.
#pragma once

#include "attention/launchers.h"
#include "warpmax/attention/short/backward.cuh"
#include "warpmax/attention/short/forward.cuh"

namespace warpmax::attention::cuda_backend {

template <class T, int kShape>
cudaError_t launch_short(const Launch& launch) {
  constexpr int kSize = kShortShapes[kShape].head_size;
  return launch_kernel(short_sequences::forward_kernel<T, kSize>, launch.plan.blocks, mma::kThreads,
                       sizeof(short_sequences::ForwardTiles<T, kSize>), launch.stream, launch.args);
}

template <class T, int kShape>
cudaError_t launch_short(const BackwardLaunch& launch) {
  constexpr int kSize = kShortShapes[kShape].head_size;
  return launch_kernel(short_sequences::backward_kernel<T, kSize>, launch.plan.blocks,
                       mma::kThreads, sizeof(short_sequences::BackwardTiles<T, kSize>),
                       launch.stream, launch.args);
}

}  // namespace warpmax::attention::cuda_backend
