// Attention backward on Hopper: a persistent block whose warps have the roles in pipeline.cuh.
#pragma once

#include "warpmax/attention/sm90/backward/dbias_writer.cuh"
#include "warpmax/attention/sm90/backward/dkv_warpgroup.cuh"
#include "warpmax/attention/sm90/backward/dq_converter.cuh"
#include "warpmax/attention/sm90/backward/dq_writer.cuh"
#include "warpmax/attention/sm90/backward/ds_ping_pong.cuh"
#include "warpmax/attention/sm90/backward/ds_pipelined.cuh"
#include "warpmax/attention/sm90/backward/producer.cuh"
#include "warpmax/ptx/early_start.cuh"

namespace warpmax::attention::sm90::backward {

// The usual sets of options have loops of their own.
template <class Traits, class DsWarpgroup>
WARPMAX_DEVICE void run_ds_warpgroup(DsWarpgroup warpgroup, Options options, bool drops_all) {
  if constexpr (Traits::kGeneral) {
    switch (options) {
      case kMask: return warpgroup.template run<kMask>();
      case kMask | kDropout:
        if (drops_all) break;  // which only the factor says, and this loop leaves that out
        return warpgroup.template run<kMask | kDropout>();
      case kMask | kStagedBias: return warpgroup.template run<kMask | kStagedBias>();
      case kMask | kDropout | kStagedBias:
        return warpgroup.template run<kMask | kDropout | kStagedBias>();
      case kMask | kTransform: return warpgroup.template run<kMask | kTransform>();
      case kMask | kPositionTerm: return warpgroup.template run<kMask | kPositionTerm>();
      default: break;
    }
  }
  warpgroup.template run<kOptionsOf<Traits>>();
}

template <class Traits>
__global__ void __launch_bounds__(Pipeline<Traits>::kThreads, 1)
    kernel(const __grid_constant__ Maps maps, const __grid_constant__ BackwardArgs args) {
  using Shared = Pipeline<Traits>;
  static_assert(sizeof(Shared) <= 227 * 1024);
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const bool has_dbias_writer = Traits::kGeneral && args.has_dbias_writer;
  if (threadIdx.x == 0) shared.init_barriers(has_dbias_writer);
  ptx::await_last_kernel();
  if constexpr (Shared::kHasPartner) {
    __cluster_barrier_arrive();
    __cluster_barrier_wait();  // both blocks' barriers exist
  } else {
    ptx::sync_threads();  // the barriers exist
  }

  constexpr int kFirstDkvWarp = 4 + 4 * Shared::kDsWarpgroups;
  const int warp = warp_index();
  if (warp < 4) {
    ptx::give_up_registers<Shared::kProducerRegisters>();
    if (warp == 0) {
      Producer<Traits>(args, maps, shared).run();
    } else if (warp == 3) {
      if (has_dbias_writer) {
        DbiasWriter<Traits>::run(args, shared);
      } else if constexpr (Shared::kDqWriters > 0) {
        if (args.converts_dq_early) run_dq_converter(args, shared);
      }
    } else if constexpr (Shared::kDqWriters > 0) {
      run_dq_writer(args, shared, warp - 1);
    }
  } else if (warp < kFirstDkvWarp) {
    ptx::take_registers<Shared::kWarpgroupRegisters>();
    using DsWarpgroup =
        std::conditional_t<Shared::kDsWarpgroups == 1, PipelinedDs<Traits>, PingPongDs<Traits>>;
    run_ds_warpgroup<Traits>(DsWarpgroup(args, maps.bias_rows, shared, warp - 4),
                             options_of(args, maps.bias_rows != 0),
                             args.kept_scale.as<float>() == 0);
  } else {
    ptx::take_registers<Shared::kWarpgroupRegisters>();
    if (Traits::kValueSize != Traits::kHeadSize && warp < kFirstDkvWarp + 4) {
      DkvWarpgroup<Traits, Traits::kValueSize>(args, shared, warp - kFirstDkvWarp).run();
    } else {
      DkvWarpgroup<Traits, Traits::kHeadSize>(args, shared, warp - kFirstDkvWarp).run();
    }
  }
}

}  // namespace warpmax::attention::sm90::backward
