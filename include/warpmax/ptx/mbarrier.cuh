// The instructions on a barrier in shared memory (sm_90). <cuda/ptx> has them too, and takes longer
// to compile than many of our files do.
#pragma once

#include "warpmax/ptx/memory.cuh"

namespace warpmax::ptx {

WARPMAX_DEVICE void init_barrier(uint64_t* barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

WARPMAX_DEVICE void arrive_at(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// The phase then also needs that many bytes to land.
WARPMAX_DEVICE void arrive_expecting_at(uint64_t* barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.release.cta.shared::cta.b64 _, [%0], %1;" ::"r"(
                   shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

WARPMAX_DEVICE void await_phase(uint64_t* barrier, uint32_t parity) {
  asm volatile(
      "{.reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
      "@!over bra again;}" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

WARPMAX_DEVICE bool phase_is_over(uint64_t* barrier, uint32_t parity) {
  uint32_t is_over;
  asm volatile(
      "{.reg .pred over; mbarrier.test_wait.parity.shared::cta.b64 over, [%1], %2;"
      "selp.b32 %0, 1, 0, over;}"
      : "=r"(is_over)
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
  return is_over != 0;
}

}  // namespace warpmax::ptx
