// A lane's share of 16 x 16 elements of a matrix, as the tensor cores take them.
#pragma once

#include <cfloat>

#include "warpmax/mma/fragment.h"
#include "warpmax/ptx/mma.cuh"

namespace warpmax::mma {

template <class T>
struct Operand {
  uint32_t pairs[4];

  struct Corrections {
    WARPMAX_DEVICE void add_to(float*) const {}
  };

  // `sums` are a lane's eight of this * right, once the corrections of all runs are added to them.
  WARPMAX_DEVICE void add_product(const Operand& right, float* sums, Corrections&) const {
    ptx::mma<T>(sums, pairs, right.pairs);
    ptx::mma<T>(sums + 4, pairs, right.pairs + 2);
  }
};

// The two parts of an fp32 number add up to within two units in its last place, or for one more
// instruction within one.
enum class Split : uint8_t { kQuick, kClose };

// The tensor cores read only the first 11 bits of an fp32 number. So it is split in two such parts,
// and a product takes three of theirs: high·high + high·low + low·high.
template <>
class Operand<float> {
 public:
  // The products with low parts. They are so small that they need no care over many runs.
  struct Corrections {
    float sums[8] = {};

    // The low part of an infinity is NaN, which the minimum drops.
    WARPMAX_DEVICE void add_to(float* whole) const {
      WARPMAX_UNROLL
      for (int i = 0; i < 8; ++i) whole[i] = fmaf(fminf(sums[i], FLT_MAX), 1 / kLowScale, whole[i]);
    }
  };

  Operand() = default;

  // Four numbers for each 8 terms of the sum, in the order of ptx::mma_tf32().
  struct Numbers {
    float value[8];
  };

  WARPMAX_DEVICE explicit Operand(const Numbers& numbers, Split split = Split::kQuick) {
    WARPMAX_UNROLL
    for (int i = 0; i < 8; ++i) {
      float high = numbers.value[i];
      low_[i] = __float_as_uint(take_low(high, split));
      high_[i] = __float_as_uint(high);
    }
  }

  WARPMAX_DEVICE Operand(const Numbers& high, const Numbers& low) {
    memcpy(high_, &high, sizeof(high_));
    memcpy(low_, &low, sizeof(low_));
  }

  // Leaves the high part in `number`. The tensor cores truncate the low part, hence its nudge,
  // which must not round that of the largest numbers to infinity.
  static WARPMAX_DEVICE float take_low(float& number, Split split = Split::kQuick) {
    const float whole = number;
    number = split == Split::kQuick ? ptx::near_tf32(whole) : nearest_tf32(whole);
    return __fmul_rz(whole - number, kLowScale * ptx::kTf32Nudge);
  }

  // The tensor cores' own sums truncate, so they get 16 terms and no more.
  WARPMAX_DEVICE void add_product(const Operand& right, float* sums,
                                  Corrections& corrections) const {
    WARPMAX_UNROLL
    for (int half = 0; half < 2; ++half) {
      float large[4] = {};
      float* small = corrections.sums + 4 * half;
      WARPMAX_UNROLL
      for (int i = 0; i < 8; i += 4) {
        ptx::mma_tf32(small, low_ + i, right.high_ + i + 2 * half);
        ptx::mma_tf32(large, high_ + i, right.high_ + i + 2 * half);
        ptx::mma_tf32(small, high_ + i, right.low_ + i + 2 * half);
      }
      WARPMAX_UNROLL
      for (int i = 0; i < 4; ++i) sums[4 * half + i] += large[i];
    }
  }

 private:
  // Adds half a unit and truncates. Unlike cvt's, that addition never reaches infinity.
  static WARPMAX_DEVICE float nearest_tf32(float x) {
    const float power = __uint_as_float(__float_as_uint(x) & 0xFF800000);
    return __uint_as_float(__float_as_uint(__fmaf_rz(power, 0x1p-11F, x)) & 0xFFFFE000);
  }

  static constexpr float kLowScale = 0x1p11F;  // or the low parts of tiny numbers would underflow

  uint32_t high_[8];
  uint32_t low_[8];
};

}  // namespace warpmax::mma
