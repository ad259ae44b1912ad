// How a warp holds 16 rows of a matrix: the accumulator layout that mma.sync and wgmma share.
// A lane has rows lane / 4 and lane / 4 + 8, and of every 8 columns the pair at 2 * (lane % 4).
#pragma once

#include <cstdint>

#include "warpmax/core/integers.h"
#include "warpmax/score/band.h"

namespace warpmax {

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

  // The elements in the order of their bits, of which ptxas then tests seven at once.
  static WARPMAX_INLINE constexpr int nth_element(int n) {
    constexpr int kRowBits = smaller(kColumns, kWordKeys) / 4;
    return n / 32 * 32 + n % kRowBits / 2 * 4 + n / kRowBits % 2 * 2 + n % 2;
  }

  WARPMAX_INLINE constexpr bool operator[](int element) const {
    return (word[element / 32] & 1U << bit_of(element)) != 0;
  }

  // Sets the bits whose columns lie outside their row's range.
  WARPMAX_INLINE constexpr void set_outside(int lane, KeyRange<int> upper, KeyRange<int> lower) {
    set_rows(outside(lane, upper), outside(lane, lower));
  }

  // A bit for each of a row's elements.
  static WARPMAX_INLINE constexpr uint32_t outside(int lane, KeyRange<int> range) {
    return before(range.begin - lane_column(lane)) | ~before(range.end - lane_column(lane));
  }

  // Sets those of both rows, as outside() gives them.
  WARPMAX_INLINE constexpr void set_rows(uint32_t upper, uint32_t lower) {
    static_assert(kWords <= 2);
    word[0] |= (upper & 0xFFFF) | lower << 16;
    if constexpr (kWords == 2) word[1] |= upper >> 16 | (lower & 0xFFFF0000);
  }

 private:
  static WARPMAX_INLINE constexpr uint32_t before(int column) {
    const int elements = (column >> 3) * 2 + smaller(column & 7, 2);
    return ~static_cast<uint32_t>(~uint64_t{0} << clamped(elements, 0, 32));
  }
};

}  // namespace warpmax
