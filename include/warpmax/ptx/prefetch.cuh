// Asking L2 for memory ahead of its use. It takes no registers, and before sm_90 does nothing.
#pragma once

#include <cstdint>

#include "warpmax/core/portability.h"

namespace warpmax::ptx {

// `bytes` is a multiple of 16. It starts at the 16-byte boundary at or before `first`.
WARPMAX_DEVICE void prefetch([[maybe_unused]] const char* first, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  const uintptr_t address = reinterpret_cast<uintptr_t>(first) & ~uintptr_t{15};
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

}  // namespace warpmax::ptx
