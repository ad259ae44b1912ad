// A lane's share of 16 x 16 elements of a matrix, as the tensor cores take them.
#pragma once

#include <cfloat>

#include "warpmax/mma/fragment.h"
#include "warpmax/ptx/mma.cuh"

namespace warpmax::mma {

template <class T>
struct Operand {
  uint32_t pairs[4];

  // `sums` are a lane's eight of this * right.
  WARPMAX_DEVICE void add_product(const Operand& right, float* sums) const {
    ptx::mma<T>(sums, pairs, right.pairs);
    ptx::mma<T>(sums + 4, pairs, right.pairs + 2);
  }
};

// The tensor cores read only the first 11 bits of an fp32 number. So it is split in two such parts,
// and a product takes three of theirs: high·high + high·low + low·high.
template <>
class Operand<float> {
 public:
  Operand() = default;

  // Four numbers for each 8 terms of the sum, in the order of ptx::mma_tf32().
  WARPMAX_DEVICE explicit Operand(const float (&numbers)[8]) {
    WARPMAX_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float high = ptx::nearest_tf32(numbers[i]);
      high_[i] = __float_as_uint(high);
      low_[i] = __float_as_uint((numbers[i] - high) * kLowScale);
    }
  }

  // The tensor cores' own sums truncate, so they get 16 terms and no more.
  WARPMAX_DEVICE void add_product(const Operand& right, float* sums) const {
    WARPMAX_UNROLL
    for (int half = 0; half < 2; ++half) {
      float large[4] = {};
      float small[4] = {};
      WARPMAX_UNROLL
      for (int i = 0; i < 8; i += 4) {
        ptx::mma_tf32(small, low_ + i, right.high_ + i + 2 * half);
        ptx::mma_tf32(large, high_ + i, right.high_ + i + 2 * half);
        ptx::mma_tf32(small, high_ + i, right.low_ + i + 2 * half);
      }
      // The low part of an infinity is NaN, which the minimum drops.
      WARPMAX_UNROLL
      for (int i = 0; i < 4; ++i)
        sums[4 * half + i] += fmaf(fminf(small[i], FLT_MAX), 1 / kLowScale, large[i]);
    }
  }

 private:
  static constexpr float kLowScale = 0x1p11F;  // or the low parts of tiny numbers would underflow

  uint32_t high_[8];
  uint32_t low_[8];
};

}  // namespace warpmax::mma
