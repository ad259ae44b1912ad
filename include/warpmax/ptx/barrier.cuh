// A block-wide barrier that, unlike __syncthreads(), a warp may pass without waiting.
#pragma once

#include "warpmax/core/portability.h"

namespace warpmax::ptx {

WARPMAX_DEVICE void block_sync() { asm volatile("bar.sync 0, %0;" ::"r"(blockDim.x) : "memory"); }

WARPMAX_DEVICE void block_arrive() {
  asm volatile("bar.arrive 0, %0;" ::"r"(blockDim.x) : "memory");
}

}  // namespace warpmax::ptx
