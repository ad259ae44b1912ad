// Floating-point instructions that CUDA C++ does not expose.
#pragma once

#include "warpmax/core/portability.h"

namespace warpmax::ptx {

// 2^x within 2 units in the last place; results below 2^-126 become 0.
WARPMAX_DEVICE float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// x = 2^(x * unit + offset). Given the two apart, ptxas does a whole tile's multiplications first,
// in registers of their own.
WARPMAX_DEVICE void exp2_in_place(float& x, float unit, float offset) {
  asm volatile("fma.rn.f32 %0, %0, %1, %2; ex2.approx.ftz.f32 %0, %0;"
               : "+f"(x)
               : "f"(unit), "f"(offset));
}

// 1 / x within 1 unit in the last place.
WARPMAX_DEVICE float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Never a branch, as the conditional operator may become.
WARPMAX_DEVICE float select(bool condition, float yes, float no) {
  float result;
  asm("{.reg .pred p; setp.ne.b32 p, %3, 0; selp.f32 %0, %1, %2, p;}"
      : "=f"(result)
      : "f"(yes), "f"(no), "r"(int{condition}));
  return result;
}

}  // namespace warpmax::ptx
