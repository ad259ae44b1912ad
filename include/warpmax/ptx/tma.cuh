// Tile loads by the tensor memory accelerator, and the barriers in shared memory that they signal.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "warpmax/ptx/mbarrier.cuh"
#include "warpmax/testing/late_loads.cuh"

namespace warpmax::ptx {

// A box of a tensor map, or else plain bytes, on its way to shared memory.
struct BulkLoad {
  void* target;
  uint64_t* barrier;
  const void* source;
  uint32_t bytes;  // 0: `source` is a map, and `at` the box's corner
  int32_t at[5];

  WARPMAX_DEVICE void issue() const {
    if (bytes == 0) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.tile.mbarrier::complete_tx::bytes "
          "[%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared_address(target)),
          "l"(source), "r"(shared_address(barrier)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
          "r"(at[4])
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %3, "
          "[%2];" ::"r"(shared_address(target)),
          "l"(__cvta_generic_to_global(source)), "r"(shared_address(barrier)), "r"(bytes)
          : "memory");
    }
  }

  WARPMAX_DEVICE void start() const {
    if constexpr (testing::kInstrumented) {
      if (testing::LateLoads<BulkLoad>::hold(*this)) return;
    }
    issue();
  }
};

// Passes to its next phase once it has had its arrivals and the bytes that they announced.
class SharedBarrier {
 public:
  WARPMAX_DEVICE void init(uint32_t arrivals) { init_barrier(&state_, arrivals); }

  WARPMAX_DEVICE void arrive() {
    testing::delay();
    arrive_at(&state_);
  }

  // At this barrier's twin in another block of the cluster, for what is in this block's shared
  // memory.
  WARPMAX_DEVICE void arrive_in(uint32_t block) {
    testing::delay();
    asm volatile(
        "{.reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "fence.release.sync_restrict::shared::cta.cluster;"
        "mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [twin];}" ::"r"(
            shared_address(&state_)),
        "r"(block)
        : "memory");
  }

  WARPMAX_DEVICE void arrive_expecting(uint32_t bytes) { arrive_expecting_at(&state_, bytes); }

  // A whole warp waits until the phase of this parity is over. A new barrier counts as having
  // finished an odd one. A parity tells only neighbouring phases apart, so the caller must know
  // that the phase before is over, or the wait passes early; and that the phase after cannot end
  // without the caller, or the wait misses its phase and hangs.
  WARPMAX_DEVICE void wait(uint32_t parity) {
    if constexpr (testing::kInstrumented) {
      testing::delay_around([&] {
        while (!__all_sync(0xFFFFFFFF, is_over(parity))) testing::LateLoads<BulkLoad>::issue_due();
      });
    } else {
      await_phase(&state_, parity);
    }
  }

  WARPMAX_DEVICE bool is_over(uint32_t parity) { return phase_is_over(&state_, parity); }

  WARPMAX_DEVICE void load_tile(void* target, const CUtensorMap& map, const int32_t (&at)[5]) {
    BulkLoad{target, &state_, &map, 0, {at[0], at[1], at[2], at[3], at[4]}}.start();
  }

  WARPMAX_DEVICE void load_bytes(void* target, const void* source, uint32_t bytes) {
    __builtin_assume(bytes != 0);
    BulkLoad{target, &state_, source, bytes}.start();
  }

 private:
  uint64_t state_;
};

// Between writing shared memory and its use by TMA or wgmma, on either side of the barrier.
WARPMAX_DEVICE void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Starts to add floats in shared memory to those in global memory, or to replace those.
WARPMAX_DEVICE void send_floats(float* target, const float* source, uint32_t bytes, bool adds) {
  testing::delay();
  if (adds) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
        "r"(shared_address(source)), "r"(bytes)
        : "memory");
  } else {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target),
                 "r"(shared_address(source)), "r"(bytes)
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Orders ordinary accesses to global memory and TMA's, either way round.
WARPMAX_DEVICE void order_copies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Both are about this thread's send_floats().
WARPMAX_DEVICE void await_sources_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

WARPMAX_DEVICE void await_targets_written() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  order_copies();
}

WARPMAX_DEVICE void prefetch_tile(const CUtensorMap& map, const int32_t (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

WARPMAX_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// True in one lane of a converged warp, always the same.
WARPMAX_DEVICE bool elected() {
  uint32_t chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen != 0;
}

}  // namespace warpmax::ptx
