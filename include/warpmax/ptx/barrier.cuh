// Barriers that, unlike __syncthreads(), a warp may pass without waiting.
#pragma once

#include "warpmax/core/portability.h"

namespace warpmax::ptx {

WARPMAX_DEVICE void block_sync() { asm volatile("bar.sync 0, %0;" ::"r"(blockDim.x) : "memory"); }

WARPMAX_DEVICE void block_arrive() {
  asm volatile("bar.arrive 0, %0;" ::"r"(blockDim.x) : "memory");
}

// Barrier `id`, from 1 to 15, among kThreads of the block.
template <int kThreads>
WARPMAX_DEVICE void named_sync(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

template <int kThreads>
WARPMAX_DEVICE void named_arrive(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

}  // namespace warpmax::ptx
