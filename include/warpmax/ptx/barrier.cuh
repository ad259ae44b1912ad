// Barriers among a block's warps.
#pragma once

#include "warpmax/testing/delays.cuh"

namespace warpmax::ptx {

WARPMAX_DEVICE void sync_threads() {
  testing::delay_around([] { __syncthreads(); });
}

// The same, but a warp may call block_arrive() instead, and pass without waiting.
WARPMAX_DEVICE void block_sync() {
  testing::delay_around([] { asm volatile("bar.sync 0, %0;" ::"r"(blockDim.x) : "memory"); });
}

WARPMAX_DEVICE void block_arrive() {
  testing::delay();
  asm volatile("bar.arrive 0, %0;" ::"r"(blockDim.x) : "memory");
}

// Barrier `id`, from 1 to 15, among kThreads of the block.
template <int kThreads>
WARPMAX_DEVICE void named_sync(int id) {
  testing::delay_around([id] {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
  });
}

template <int kThreads>
WARPMAX_DEVICE void named_arrive(int id) {
  testing::delay();
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

}  // namespace warpmax::ptx
