// Pairs of fp16 or bf16 in a 32-bit word, as the matrix instructions take them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "warpmax/core/portability.h"

namespace warpmax::ptx {

template <class T>
struct HalfName;

template <>
struct HalfName<__half> {
  static constexpr char kName[] = "f16";
};

template <>
struct HalfName<__nv_bfloat16> {
  static constexpr char kName[] = "bf16";
};

template <class T>
WARPMAX_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.%3x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low), "C"(HalfName<T>::kName));
  return pair;
}

// A factor of 0 gives zeros, whatever the two hold.
template <class T>
WARPMAX_DEVICE uint32_t pack_scaled(float low, float high, float factor) {
  return pack<T>(low * factor, high * factor) & (factor == 0 ? 0 : ~0U);
}

template <class T>
WARPMAX_DEVICE float unpack(uint32_t pair, int index) {
  if constexpr (std::is_same_v<T, __half>) {
    const auto& halves = reinterpret_cast<const __half2&>(pair);
    return index == 0 ? __low2float(halves) : __high2float(halves);
  } else {
    return __uint_as_float(index == 0 ? pair << 16 : pair & 0xFFFF0000);
  }
}

// Fills a pair's halves with an even bit of `word` and the next. prmt can fill a byte with the top
// bit of any other, so calls for one word share their shifts.
WARPMAX_DEVICE uint32_t spread_two_bits(uint32_t word, int bit) {
  uint32_t pair;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(pair)
      : "r"(word << (7 - bit % 8)), "r"(word << (6 - bit % 8)), "r"(0xCC88 + bit / 8 * 0x1111));
  return pair;
}

// One instruction a pair: 0 * x is NaN unless x is finite.
template <class T, int kPairs>
WARPMAX_DEVICE bool all_finite(const uint32_t (&pairs)[kPairs]) {
  uint32_t sums[2] = {};
  WARPMAX_UNROLL
  for (int i = 0; i < kPairs; ++i) {
    asm("fma.rn.%3x2 %0, %1, %2, %0;"
        : "+r"(sums[i % 2])
        : "r"(pairs[i]), "r"(0), "C"(HalfName<T>::kName));
  }
  return ((sums[0] | sums[1]) & 0x7FFF7FFF) == 0;
}

}  // namespace warpmax::ptx
