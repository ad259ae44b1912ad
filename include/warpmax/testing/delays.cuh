// Random delays, which make rare orders of events common. They exist only in the build that
// `make reliability` makes with WARPMAX_INSTRUMENTED, and cost other builds nothing.
#pragma once

#include <cstdint>

#include "warpmax/core/portability.h"

namespace warpmax::testing {

#ifdef WARPMAX_INSTRUMENTED
inline constexpr bool kInstrumented = true;
#else
inline constexpr bool kInstrumented = false;
#endif

WARPMAX_DEVICE uint32_t cycles() { return static_cast<uint32_t>(clock()); }

// Differs from warp to warp, and is the same in all of a warp's lanes.
WARPMAX_DEVICE uint32_t scrambled(uint32_t number) {
  number = (number + (blockIdx.x * 32 + threadIdx.x / 32) * 0x632BE5AB) * 0x9E3779B1;
  number = (number ^ number >> 15) * 0x85EBCA6B;
  return number ^ number >> 13;
}

// Sometimes stops the warp for up to 2 microseconds. A warp does so often or seldom for a stretch
// of time, so that one role can fall many steps behind the others. Every wait and signal calls it.
WARPMAX_DEVICE void delay() {
  if constexpr (kInstrumented) {
    const uint32_t now = cycles();
    const uint32_t rarity = scrambled(now >> 16) % 8 == 0 ? 1 : 63;
    const uint32_t draw = scrambled(now);
    asm volatile("{.reg .pred p; setp.eq.b32 p, %0, 0; @p nanosleep.u32 %1;}" ::"r"(draw & rarity),
                 "r"(draw >> 21)
                 : "memory");
  }
}

// The same on both sides of a wait.
template <class Wait>
WARPMAX_DEVICE void delay_around(Wait wait) {
  delay();
  wait();
  delay();
}

}  // namespace warpmax::testing
