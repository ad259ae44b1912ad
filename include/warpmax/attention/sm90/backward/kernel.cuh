// Attention backward on Hopper: a persistent block whose warps have the roles in pipeline.cuh.
#pragma once

#include "warpmax/attention/sm90/backward/adder.cuh"
#include "warpmax/attention/sm90/backward/alternating_scorer.cuh"
#include "warpmax/attention/sm90/backward/bias_adder.cuh"
#include "warpmax/attention/sm90/backward/lone_scorer.cuh"
#include "warpmax/attention/sm90/backward/producer.cuh"
#include "warpmax/attention/sm90/backward/rounder.cuh"
#include "warpmax/attention/sm90/backward/summer.cuh"

namespace warpmax::attention::sm90::backward {

// The usual sets of options have loops of their own.
template <class Traits, class Scorer>
WARPMAX_DEVICE void run_scorer(Scorer scorer, Options options, bool drops_all) {
  if constexpr (Traits::kGeneral) {
    switch (options) {
      case kMask: return scorer.template run<kMask>();
      case kMask | kDropout:
        if (drops_all) break;  // which only the factor says, and this loop leaves that out
        return scorer.template run<kMask | kDropout>();
      case kMask | kStagedBias: return scorer.template run<kMask | kStagedBias>();
      case kMask | kDropout | kStagedBias:
        return scorer.template run<kMask | kDropout | kStagedBias>();
      default: break;
    }
  }
  scorer.template run<kOptionsOf<Traits>>();
}

template <class Traits>
__global__ void __launch_bounds__(Pipeline<Traits>::kThreads, 1)
    kernel(const __grid_constant__ Maps maps, const __grid_constant__ BackwardArgs args) {
  using Shared = Pipeline<Traits>;
  static_assert(sizeof(Shared) <= 227 * 1024);
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const bool has_bias_adder = BiasAdder<Traits>::is_needed(args, maps.bias_rows);
  if (threadIdx.x == 0) shared.init_barriers(has_bias_adder);
  if constexpr (Shared::kHasPartner) {
    __cluster_barrier_arrive();
    __cluster_barrier_wait();  // both blocks' barriers exist
  } else {
    ptx::sync_threads();  // the barriers exist
  }

  constexpr int kFirstSummer = 4 + 4 * Shared::kScorers;
  const int warp = warp_index();
  if (warp < 4) {
    ptx::give_up_registers<Shared::kProducerRegisters>();
    if (warp == 0) {
      Producer<Traits>(args, maps, shared).run();
    } else if (warp == 3) {
      if (has_bias_adder) {
        BiasAdder<Traits>::run(args, shared);
      } else if constexpr (Shared::kAdders > 0) {
        if (args.rounds_early) run_rounder(args, shared);
      }
    } else if constexpr (Shared::kAdders > 0) {
      run_adder(args, shared, warp - 1);
    }
  } else if (warp < kFirstSummer) {
    ptx::take_registers<Shared::kWarpgroupRegisters>();
    using Scorer =
        std::conditional_t<Shared::kScorers == 1, LoneScorer<Traits>, AlternatingScorer<Traits>>;
    run_scorer<Traits>(Scorer(args, maps.bias_rows, shared, warp - 4),
                       options_of(args, maps.bias_rows != 0), args.kept_scale.as<float>() == 0);
  } else {
    ptx::take_registers<Shared::kWarpgroupRegisters>();
    Summer<Traits>(args, shared, warp - kFirstSummer).run();
  }
}

}  // namespace warpmax::attention::sm90::backward
