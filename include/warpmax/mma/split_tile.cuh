// An fp32 tile that many products read, and so is split into its high and low parts only once.
#pragma once

#include "warpmax/mma/operand.cuh"
#include "warpmax/mma/shared_tile.cuh"

namespace warpmax::mma {

// It is loaded as any tile is, and split() leaves the high parts in that place.
template <int kRows, int kColumns>
struct SplitTile : SharedTile<float, kRows, kColumns> {
  using Part = SharedTile<float, kRows, kColumns>;

  Part low;

  WARPMAX_DEVICE const Part& high() const { return *this; }

  // This thread's share.
  template <int kBlockThreads>
  WARPMAX_DEVICE void split() {
    const auto take_low = [](float& number) { return Operand<float>::take_low(number); };
    WARPMAX_NO_UNROLL
    for (uint32_t first = 4 * threadIdx.x; first < kRows * kColumns; first += 4 * kBlockThreads) {
      const auto own = [&](Part& part) -> float4& {
        return reinterpret_cast<float4&>(part.at(first / kColumns, first % kColumns));
      };
      float4 four = own(*this);
      own(low) = {take_low(four.x), take_low(four.y), take_low(four.z), take_low(four.w)};
      own(*this) = four;
    }
  }
};

}  // namespace warpmax::mma
