// Attention backward on Hopper: a persistent block whose warps have the roles in pipeline.cuh.
#pragma once

#include "warpmax/attention/sm90/backward/adder.cuh"
#include "warpmax/attention/sm90/backward/producer.cuh"
#include "warpmax/attention/sm90/backward/scorer.cuh"
#include "warpmax/attention/sm90/backward/summer.cuh"

namespace warpmax::attention::sm90::backward {

template <class Traits>
__global__ void __launch_bounds__(Pipeline<Traits>::kThreads, 1)
    kernel(const __grid_constant__ Maps maps, const __grid_constant__ BackwardArgs args) {
  using Shared = Pipeline<Traits>;
  static_assert(sizeof(Shared) <= 227 * 1024);
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();  // the barriers exist

  constexpr int kFirstSummer = 4 + 4 * Shared::kScorers;
  const int warp = warp_index();
  if (warp < 4) {
    ptx::give_up_registers<Shared::kProducerRegisters>();
    if (warp == 0) {
      Producer<Traits>(args, maps, shared).run();
    } else if (warp <= Shared::kAdders) {
      run_adder(args, shared, warp - 1);
    }
  } else if (warp < kFirstSummer) {
    ptx::take_registers<Shared::kScorerRegisters>();
    Scorer<Traits>(args, maps.bias_rows, shared, warp - 4).run();
  } else {
    ptx::take_registers<Shared::kSummerRegisters>();
    Summer<Traits>(args, shared, warp - kFirstSummer).run();
  }
}

}  // namespace warpmax::attention::sm90::backward
