// The dropout rule: a pure function of a seed and an element's position.
#pragma once

#include <cstdint>

#include "warpmax/core/dtype.h"
#include "warpmax/core/philox.h"

namespace warpmax {

// Each element draws 16 bits, so one Philox block serves 8 consecutive positions.
inline constexpr int kDrawsPerBlock = 8;
inline constexpr uint32_t kDrawValues = 1U << 16;

struct Dropout {
  const uint64_t* seed = nullptr;  // on the tensors' device; null: no dropout
  uint32_t limit = 0;              // a draw in a word's upper half is kept if the word exceeds this
  Real keep_scale{1.0};            // 1 / the keep rate actually used; 0 when all are dropped

  static constexpr Dropout make(const uint64_t* seed, double probability) {
    const uint32_t dropped = (static_cast<uint32_t>(probability * (2 * kDrawValues)) + 1) / 2;
    if (dropped == 0) return {};
    const uint32_t kept = kDrawValues - dropped;
    return {seed, dropped * kDrawValues - 1, Real(kept == 0 ? 0.0 : double{kDrawValues} / kept)};
  }
};

// The draws of N consecutive elements, starting at a position that is a multiple of N.
template <int N>
class Draws {
  static_assert(kDrawsPerBlock % N == 0);

 public:
  // The seed is in the counter and the key is fixed, so the round keys compile to constants.
  WARPMAX_INLINE constexpr Draws(uint64_t seed, uint64_t position)
      : bits_(philox(counter(position / kDrawsPerBlock, seed), 0xA4093822, 0x299F31D0)) {
    if constexpr (N <= 4) {
      if ((position & 4) != 0) bits_ = {{bits_.word[2], bits_.word[3]}};
    }
    if constexpr (N <= 2) {
      if ((position & 2) != 0) bits_.word[0] = bits_.word[1];
    }
    if constexpr (N == 1) {
      if ((position & 1) != 0) bits_.word[0] >>= 16;
    }
  }

  WARPMAX_INLINE constexpr bool keeps(int k, const Dropout& dropout) const {
    return bits_.word[k / 2] << (k % 2 == 0 ? 16 : 0) > dropout.limit;
  }

 private:
  static WARPMAX_INLINE constexpr PhiloxBlock counter(uint64_t block, uint64_t seed) {
    return {{static_cast<uint32_t>(block), static_cast<uint32_t>(block >> 32),
             static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)}};
  }

  PhiloxBlock bits_;
};

}  // namespace warpmax
