// The causal and window rules: which keys a query sees.
#pragma once

#include <cstdint>

#include "warpmax/core/integers.h"

namespace warpmax {

inline constexpr int64_t kUnbounded = INT64_MAX;

// Keys [begin, end).
template <class Index>
struct KeyRange {
  Index begin = 0;
  Index end = 0;

  WARPMAX_INLINE constexpr bool contains(Index key) const { return key >= begin && key < end; }
  WARPMAX_INLINE constexpr bool contains(Index key, int count) const {
    return key >= begin && key + count <= end;
  }
  WARPMAX_INLINE constexpr bool overlaps(Index key, int count) const {
    return key + count > begin && key < end;
  }
};

// The keys shown on each side of the diagonal. Causal is `right == 0`.
struct Window {
  int64_t left = kUnbounded;
  int64_t right = kUnbounded;
  bool top_left = false;

  WARPMAX_INLINE constexpr bool bounded() const {
    return left != kUnbounded || right != kUnbounded;
  }
};

// Query i is aligned with key i + diagonal and sees keys [i + begin, i + end).
struct Band {
  int64_t diagonal = 0;
  int64_t begin = 0;
  int64_t end = 0;
  bool bounded = true;  // false: it hides nothing

  static WARPMAX_INLINE constexpr Band make(int64_t queries, int64_t keys, Window window) {
    const int64_t diagonal = window.top_left ? 0 : keys - queries;
    const int64_t everything = queries + keys;
    const Band band{diagonal, diagonal - smaller(window.left, everything),
                    diagonal + smaller(window.right, everything) + 1, window.bounded()};
    return band.for_queries(0, queries, keys);
  }

  // The band of queries [first, first + count), renumbered from 0. Its bounds are clamped, so they
  // fit any index type that holds count + keys.
  WARPMAX_INLINE constexpr Band for_queries(int64_t first, int64_t count, int64_t keys) const {
    return {diagonal + first, clamped(begin + first, -count, keys),
            clamped(end + first, -count, keys), bounded};
  }

  // An empty range is always [0, 0) or [keys, keys), which overlaps nothing inside the row.
  template <class Index>
  WARPMAX_INLINE constexpr KeyRange<Index> visible(Index query, Index keys) const {
    return {clamped<Index>(query + static_cast<Index>(begin), 0, keys),
            clamped<Index>(query + static_cast<Index>(end), 0, keys)};
  }
};

}  // namespace warpmax
