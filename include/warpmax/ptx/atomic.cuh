// Additions to global memory that return nothing, and the flags that put them in order.
#pragma once

#include <cstdint>

#include "warpmax/testing/delays.cuh"

namespace warpmax::ptx {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kAddsVectors = true;
#else
inline constexpr bool kAddsVectors = false;
#endif

WARPMAX_DEVICE void add_to(float* target, float value) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(target), "f"(value) : "memory");
}

// `target` is aligned to the whole vector.
WARPMAX_DEVICE void add_to(float* target, float a, float b) {
  if constexpr (kAddsVectors) {
    asm volatile("red.relaxed.gpu.global.add.v2.f32 [%0], {%1, %2};" ::"l"(target), "f"(a), "f"(b)
                 : "memory");
  } else {
    add_to(target, a);
    add_to(target + 1, b);
  }
}

WARPMAX_DEVICE void add_to(float* target, float a, float b, float c, float d) {
  if constexpr (kAddsVectors) {
    asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(a),
                 "f"(b), "f"(c), "f"(d)
                 : "memory");
  } else {
    add_to(target, a, b);
    add_to(target + 2, c, d);
  }
}

WARPMAX_DEVICE void add_to(double* target, double value) {
  asm volatile("red.relaxed.gpu.global.add.f64 [%0], %1;" ::"l"(target), "d"(value) : "memory");
}

WARPMAX_DEVICE void add_to(double* target, double a, double b) {
  add_to(target, a);
  add_to(target + 1, b);
}

// Counts up, and returns what was there. Around atomicAdd() the compiler shares one addition among
// the lanes, and so waits for it at once.
WARPMAX_DEVICE uint32_t take_number(uint32_t* counter) {
  uint32_t number;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0xFFFFFFFF;"
               : "=r"(number)
               : "l"(counter));
  return number;
}

WARPMAX_DEVICE void await_value(const int* flag, int value) {
  testing::delay();
  asm volatile(
      "{.reg .pred other; .reg .b32 seen; again: ld.acquire.gpu.global.b32 seen, [%0];"
      "setp.ne.b32 other, seen, %1; @other bra again;}" ::"l"(flag),
      "r"(value)
      : "memory");
}

// Returns what was there.
WARPMAX_DEVICE int raise_to(int* flag, int value) {
  testing::delay();
  asm volatile("atom.acquire.gpu.global.max.s32 %0, [%1], %0;"
               : "+r"(value)
               : "l"(flag)
               : "memory");
  return value;
}

WARPMAX_DEVICE void publish_value(int* flag, int value) {
  testing::delay();
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

WARPMAX_DEVICE void publish_one_more(int* count) {
  testing::delay();
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(count) : "memory");
}

WARPMAX_DEVICE int published_value(const int* flag) {
  int value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

}  // namespace warpmax::ptx
