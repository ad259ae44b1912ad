// Exchanges within a warp. A quad is the four lanes that share two rows of a fragment.
#pragma once

#include "warpmax/core/math.h"
#include "warpmax/mma/fragment.h"

namespace warpmax {

inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

WARPMAX_DEVICE int lane_index() { return threadIdx.x % kLanes; }

// What follows from this is worked out where it is used, and not once before a main loop, in
// registers that the loop needs.
WARPMAX_DEVICE uint32_t fresh_thread_index() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

WARPMAX_DEVICE int fresh_lane_index() { return fresh_thread_index() % kLanes; }

// Tells the compiler that all lanes hold the same value, so that it can use uniform registers.
template <class T>
WARPMAX_DEVICE T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

WARPMAX_DEVICE int warp_index() { return uniform(threadIdx.x / kLanes); }

// Into shared memory, a word to a lane.
template <class Small>
WARPMAX_DEVICE void copy_words(const Small& source, Small& target) {
  static_assert(sizeof(Small) <= 4 * kLanes && sizeof(Small) % 4 == 0);
  if (const uint32_t lane = fresh_lane_index(); lane < sizeof(Small) / 4)
    reinterpret_cast<uint32_t*>(&target)[lane] = reinterpret_cast<const uint32_t*>(&source)[lane];
  __syncwarp();
}

// A butterfly among kCount lanes that are kApart apart. It leaves the result in every lane, where
// CUB's reductions would need a broadcast.
template <int kCount, int kApart, class Acc, class Combine>
WARPMAX_DEVICE Acc butterfly(Acc value, Combine combine) {
  WARPMAX_UNROLL
  for (int distance = kCount / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance * kApart));
  }
  return value;
}

template <int kCount, int kApart = 1, class Acc>
WARPMAX_DEVICE Acc lane_max(Acc value) {
  return butterfly<kCount, kApart>(value, [](Acc a, Acc b) { return fmax(a, b); });
}

template <int kCount, int kApart = 1, class Acc>
WARPMAX_DEVICE Acc lane_sum(Acc value) {
  return butterfly<kCount, kApart>(value, [](Acc a, Acc b) { return a + b; });
}

template <class Acc>
WARPMAX_DEVICE Acc quad_max(Acc value) {
  value = Math<Acc>::max(value, __shfl_xor_sync(kAllLanes, value, 1));
  return Math<Acc>::max(value, __shfl_xor_sync(kAllLanes, value, 2));
}

template <class Acc>
WARPMAX_DEVICE Acc quad_sum(Acc value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

// Lane a's word b trades places with lane b's word a.
WARPMAX_DEVICE void quad_transpose(uint32_t (&words)[4]) {
  WARPMAX_UNROLL
  for (int distance = 1; distance <= 2; ++distance) {
    const bool upper = (lane_index() & distance) != 0;
    WARPMAX_UNROLL
    for (int pair = 0; pair < 2; ++pair) {
      uint32_t& low = words[pair * (3 - distance)];
      uint32_t& high = words[pair * (3 - distance) + distance];
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
      low = upper ? received : low;
      high = upper ? high : received;
    }
  }
}

}  // namespace warpmax
