// The arithmetic that the score rules are written in. This is the version for float and double;
// the CPU back end specialises it for SIMD vectors.
#pragma once

#include <cfloat>
#include <cmath>

#include "warpmax/core/portability.h"
#ifdef __CUDACC__
#include "warpmax/ptx/math.cuh"
#endif

namespace warpmax {

inline constexpr float kSmallTanhArgument = 0.6F;

// tanh below that size, by a polynomial that is fitted to it within 2^-23, relative.
WARPMAX_INLINE float small_tanh(float x) {
  const float square = x * x;
  float sum = std::fma(0.0156124718F, square, -0.0522117093F);
  sum = std::fma(sum, square, 0.133131146F);
  sum = std::fma(sum, square, -0.333325982F);
  return std::fma(sum * square, x, x);
}

template <class V>
struct Math {
  static constexpr bool kSingle = sizeof(V) == sizeof(float);

  static WARPMAX_INLINE V where(bool condition, V yes, V no) { return condition ? yes : no; }
  static WARPMAX_INLINE bool either(bool a, bool b) { return a || b; }
  static WARPMAX_INLINE V abs(V x) { return std::fabs(x); }
  static WARPMAX_INLINE V max(V a, V b) { return std::fmax(a, b); }
  static WARPMAX_INLINE V lowest() { return static_cast<V>(kSingle ? -FLT_MAX : -DBL_MAX); }

  // Rounded on its own, never fused into a later addition: a score must be the same number when
  // the maximum is taken, when it is subtracted, and again in the backward pass. Host code gets the
  // same from -ffp-contract=off.
  static WARPMAX_INLINE V product(V a, V b) {
#ifdef __CUDA_ARCH__
    if constexpr (kSingle) return __fmul_rn(a, b);
    if constexpr (!kSingle) return __dmul_rn(a, b);
#else
    return a * b;
#endif
  }

  static WARPMAX_INLINE V exp(V x) {
#ifdef __CUDA_ARCH__
    if constexpr (kSingle) return ptx::exp2(x * static_cast<float>(M_LOG2E));
    if constexpr (!kSingle) return ::exp(x);
#else
    return std::exp(x);
#endif
  }

  // A GPU works out both ways. A branch in each score would keep a tile's scores from overlapping.
  static WARPMAX_INLINE V tanh(V x) {
#ifdef __CUDA_ARCH__
    if constexpr (kSingle) {
      const float power = ptx::exp2(std::fabs(x) * static_cast<float>(2 * M_LOG2E));
      const float large = std::copysign(std::fma(ptx::reciprocal(power + 1), -2.0F, 1.0F), x);
      return ptx::select(std::fabs(x) < kSmallTanhArgument, small_tanh(x), large);
    }
    if constexpr (!kSingle) return ::tanh(x);
#else
    return std::tanh(x);
#endif
  }

  static WARPMAX_INLINE V reciprocal(V x) {
#ifdef __CUDA_ARCH__
    if constexpr (kSingle) return ptx::reciprocal(x);
    if constexpr (!kSingle) return 1 / x;
#else
    return 1 / x;
#endif
  }
};

}  // namespace warpmax
