// Attention's dropout rule: a pure function of a seed and a score's position.
//
// Scores are grouped in blocks of 16 queries by 64 keys, and a block in 32 words of 32 scores: what
// one lane holds of a matrix product (fragment.h). Each Philox word gives one binary digit of all
// 32 draws, so a single instruction compares it with the rate, and no more digits are drawn than
// the rate needs.
#pragma once

#include "warpmax/core/dtype.h"
#include "warpmax/core/philox.h"
#include "warpmax/mma/fragment.h"

namespace warpmax::attention {

struct Dropout {
  const uint64_t* seed = nullptr;  // on the tensors' device; null: no dropout
  uint32_t dropped = 0;            // of the 16^blocks values of a draw
  int blocks = 0;                  // Philox blocks per word, 1 to 4
  Real keep_scale{1.0};            // 1 / the keep rate actually used; 0 when all are dropped
  uint64_t* seed_copy = nullptr;   // optional: a result of the forward pass

  // The fewest digits that give both the drop rate and the keep rate within 2%, and at most 16.
  static constexpr Dropout make(const uint64_t* seed, double probability) {
    for (int blocks = 1;; ++blocks) {
      const uint32_t values = 1U << (4 * blocks);
      const uint32_t dropped = (static_cast<uint32_t>(probability * (2 * values)) + 1) / 2;
      const double error = static_cast<double>(dropped) / values - probability;
      const double allowed = 0.0199 * smaller(probability, 1 - probability);
      if (blocks < 4 && larger(error, -error) > allowed) continue;
      if (dropped == 0) return {};
      const uint32_t kept = values - dropped;
      return {seed, dropped, blocks, Real(kept == 0 ? 0.0 : static_cast<double>(values) / kept)};
    }
  }

  // One thread of the forward pass calls this. A copy of its own would cost a launch.
  WARPMAX_INLINE void copy_seed() const {
    if (seed_copy != nullptr) *seed_copy = *seed;
  }

  // The seed of one head of one sequence.
  WARPMAX_INLINE uint64_t stream(int64_t batch, int64_t head) const {
    return *seed + static_cast<uint64_t>(batch << 32 | head) * 0x9E3779B97F4A7C15;
  }

  // Sets the bits of the scores that `lane` keeps in kWords blocks, from `first_key` on. The last
  // kUnrolled Philox blocks come after the loop, where they can mingle with the caller's next work.
  template <int kUnrolled = 0, int kWords>
  WARPMAX_INLINE constexpr void draw(uint64_t stream, uint32_t query, uint32_t first_key, int lane,
                                     uint32_t (&kept)[kWords]) const {
    static_assert(kUnrolled <= 2);
    // draw >= dropped, from the lowest digit up. Block -1 changes nothing.
    const auto compare = [&](int block) {
      const uint32_t rate = dropped << 4 >> (4 * block + 4);
      WARPMAX_UNROLL
      for (int w = 0; w < kWords; ++w) {
        const uint32_t place = ((first_key / kWordKeys + w) * kLanes + lane) * 4 + block;
        const PhiloxBlock digits =
            philox({{static_cast<uint32_t>(stream), place, static_cast<uint32_t>(stream >> 32),
                     query / kWarpRows}},
                   0xA4093822, 0x299F31D0);
        WARPMAX_UNROLL
        for (int d = 0; d < 4; ++d) {
          const uint32_t rate_digit = 0 - (rate >> d & 1);
          kept[w] = (digits.word[d] & kept[w]) | (~rate_digit & (digits.word[d] | kept[w]));
        }
      }
    };
    WARPMAX_UNROLL
    for (int w = 0; w < kWords; ++w) kept[w] = ~0U;
    WARPMAX_NO_UNROLL
    for (int block = 0; block < blocks - kUnrolled; ++block) compare(block);
    WARPMAX_UNROLL
    for (int left = kUnrolled; left > 0; --left) compare(blocks - left);
  }
};

}  // namespace warpmax::attention
