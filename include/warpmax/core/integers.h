// Integer helpers for launch plans and index arithmetic.
#pragma once

#include <cstdint>

#include "warpmax/core/portability.h"

namespace warpmax {

template <class T>
WARPMAX_INLINE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
WARPMAX_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
WARPMAX_INLINE constexpr T clamped(T value, T low, T high) {
  return smaller(larger(value, low), high);
}

WARPMAX_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

WARPMAX_INLINE constexpr int ceil_log2(int64_t value) {
  int log2 = 0;
  while ((int64_t{1} << log2) < value) ++log2;
  return log2;
}

// The upper 32 bits of a * b.
WARPMAX_INLINE constexpr uint32_t high_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  if (!__builtin_is_constant_evaluated()) return __umulhi(a, b);
#endif
  return static_cast<uint32_t>((uint64_t{a} * b) >> 32);
}

// Division by a run-time constant as a multiply and a shift (Granlund and Montgomery, 1994).
// Divisor and dividend are below 2^31.
class Divisor {
 public:
  constexpr Divisor() = default;
  constexpr explicit Divisor(int64_t value)
      : value_(static_cast<uint32_t>(value)),
        shift_(ceil_log2(value)),
        magic_(static_cast<uint32_t>((((int64_t{1} << shift_) - value) << 32) / value + 1)) {}

  WARPMAX_INLINE constexpr uint32_t value() const { return value_; }

  WARPMAX_INLINE constexpr uint32_t quotient(uint32_t number) const {
    return (high_product(number, magic_) + number) >> shift_;
  }

  // Divides `number` in place and returns the remainder.
  WARPMAX_INLINE constexpr uint32_t take_digit(uint32_t& number) const {
    const uint32_t dividend = number;
    number = quotient(dividend);
    return dividend - number * value_;
  }

 private:
  uint32_t value_ = 1;
  uint32_t shift_ = 0;
  uint32_t magic_ = 1;
};

}  // namespace warpmax
