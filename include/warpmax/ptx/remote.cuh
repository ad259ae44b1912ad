// Reading the shared memory of another block of the cluster (sm_90).
#pragma once

#include "warpmax/ptx/mma.cuh"

namespace warpmax::ptx {

// Between waiting for that block's SharedBarrier::arrive_in() and the reads.
WARPMAX_DEVICE void acquire_remote() {
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
}

// `own` is this block's variable of the same name.
WARPMAX_DEVICE void read_remote(uint32_t block, const void* own, uint32_t (&words)[4]) {
  testing::delay();
  asm volatile(
      "{.reg .b32 twin; mapa.shared::cluster.u32 twin, %4, %5;"
      "ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [twin];}"
      : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
      : "r"(shared_address(own)), "r"(block)
      : "memory");
}

// 0, but only once these reads have returned. The signal that lets the other block overwrite what
// was read, or end, must depend on it: SharedBarrier::arrive_in() does not wait for them, and
// overtakes reads that queue behind atomic additions.
template <int kReads>
WARPMAX_DEVICE uint32_t zero_after(const uint32_t (&reads)[kReads][4]) {
  uint32_t zero = unknown_zero();
  WARPMAX_UNROLL
  for (int i = 0; i < kReads; ++i) zero &= reads[i][0];
  return zero;
}

}  // namespace warpmax::ptx
