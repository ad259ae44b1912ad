// The launches of the mma.sync kernels, for any type.
#pragma once

#include "attention/launchers.h"
#include "warpmax/attention/sm80/backward.cuh"
#include "warpmax/attention/sm80/forward.cuh"

namespace warpmax::attention::cuda_backend {

template <class Traits>
cudaError_t launch_with_traits(const Launch& launch) {
  return launch_kernel(sm80::forward_kernel<Traits>, launch.plan.blocks, mma::kThreads,
                       sizeof(sm80::Tiles<Traits>), launch.stream, launch.args);
}

template <class Traits>
cudaError_t launch_with_traits(const BackwardLaunch& launch) {
  using Tiles = sm80::BackwardTiles<Traits>;
  return launch_kernel(sm80::backward_kernel<Traits>, Grid(launch.plan.blocks, Tiles::kBlocks),
                       Tiles::kThreads, sizeof(Tiles), launch.stream, launch.args);
}

}  // namespace warpmax::attention::cuda_backend
