// Attention forward on Hopper: a persistent block of one producer warp and consumer warpgroups.
#pragma once

#include "warpmax/attention/sm90/forward/consumer.cuh"
#include "warpmax/attention/sm90/forward/producer.cuh"
#include "warpmax/ptx/early_start.cuh"

namespace warpmax::attention::sm90 {

template <class Traits, class Maps = MapsOf<Traits>, class Args = ArgsOf<Traits>>
__global__ void __launch_bounds__(Pipeline<Traits>::kThreads, Pipeline<Traits>::kResidentBlocks)
    forward_kernel(const __grid_constant__ Maps maps, const __grid_constant__ Args args) {
  using Shared = Pipeline<Traits>;
  static_assert(Shared::kResidentBlocks * (sizeof(Shared) + 1024) <= 228 * 1024);
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    ptx::prefetch_map(maps.q);
    ptx::prefetch_map(maps.k);
    ptx::prefetch_map(maps.v);
    shared.init_barriers(Shared::working_warps(args));
  }
  ptx::await_last_kernel();
  ptx::sync_threads();  // the barriers exist

  const int warp = warp_index();
  if (warp < 4) {
    ptx::give_up_registers<Shared::kProducerRegisters>();
    if (warp == 0) Producer<Traits>(args, maps, shared).run();
    if constexpr (kIsChunked<Traits>) {
      if (warp == 1) Items<Traits>(shared).find_all(args);
      if (warp == 2) KeyLoads<Traits>::load_all_values(args, maps, shared);
    }
    if (Traits::kGeneral && blockIdx.x == 0 && threadIdx.x == kLanes) args.dropout.copy_seed();
  } else if (warp - 4 < Shared::working_warps(args)) {
    ptx::take_registers<Shared::kConsumerRegisters>();
    Consumer<Traits>(args, maps.bias_rows, shared, warp - 4).run();
  }
}

}  // namespace warpmax::attention::sm90
