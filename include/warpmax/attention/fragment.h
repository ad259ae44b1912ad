// How a warp holds 16 rows of a matrix: the accumulator layout that mma.sync and wgmma share.
// A lane has rows lane / 4 and lane / 4 + 8, and of every 8 columns the pair at 2 * (lane % 4).
#pragma once

#include <cstdint>

#include "warpmax/core/integers.h"

namespace warpmax::attention {

inline constexpr int kLanes = 32;
inline constexpr int kWarpRows = 16;
inline constexpr int kWordKeys = 64;  // a lane has 32 scores of these, so a word has a bit for each

// A lane's share of 16 rows by kColumns.
template <class Acc, int kColumns>
struct Fragment {
  static_assert(kColumns % 16 == 0);
  static constexpr int kSize = kColumns / 2;
  Acc value[kSize];

  WARPMAX_INLINE constexpr Acc& operator[](int element) { return value[element]; }
  WARPMAX_INLINE constexpr Acc operator[](int element) const { return value[element]; }

  WARPMAX_INLINE constexpr void clear() {
    WARPMAX_UNROLL
    for (int e = 0; e < kSize; ++e) value[e] = 0;
  }
};

// Which of its lane's two rows an element is in, and its column counted from the lane's first.
WARPMAX_INLINE constexpr int row_of(int element) { return element / 2 % 2; }
WARPMAX_INLINE constexpr int column_of(int element) { return element / 4 * 8 + element % 2; }

WARPMAX_INLINE constexpr int lane_row(int lane, int row) { return lane / 4 + 8 * row; }
WARPMAX_INLINE constexpr int lane_column(int lane) { return lane % 4 * 2; }

// A bit for each element of a fragment. Each row has half a word, in the order of its columns.
template <int kColumns>
struct FragmentBits {
  static constexpr int kWords = ceil_div(kColumns, kWordKeys);
  uint32_t word[kWords];

  static WARPMAX_INLINE constexpr int bit_of(int element) {
    return row_of(element) * 16 + element % 32 / 4 * 2 + element % 2;
  }

  WARPMAX_INLINE constexpr bool operator[](int element) const {
    return (word[element / 32] & 1U << bit_of(element)) != 0;
  }

  // Sets the bits of `row` whose columns lie outside [begin, end).
  WARPMAX_INLINE constexpr void set_outside(int lane, int row, int begin, int end) {
    const int first = elements_before(lane, begin);
    const int last = elements_before(lane, end);
    WARPMAX_UNROLL
    for (int w = 0; w < kWords; ++w) {
      const uint32_t inside = low_bits(last - 16 * w) & ~low_bits(first - 16 * w);
      word[w] |= (~inside & 0xFFFF) << (16 * row);
    }
  }

 private:
  static WARPMAX_INLINE constexpr int elements_before(int lane, int column) {
    column = clamped(column, 0, kColumns);
    return (column >> 3) * 2 + clamped((column & 7) - lane_column(lane), 0, 2);
  }

  static WARPMAX_INLINE constexpr uint32_t low_bits(int count) {
    return (1U << clamped(count, 0, 16)) - 1;
  }
};

}  // namespace warpmax::attention
