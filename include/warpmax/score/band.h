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
template <class Index>
struct BandOf {
  Index diagonal = 0;
  Index begin = 0;
  Index end = 0;

  // `left` and `right` are a Window's. Index holds one and a half times queries + keys.
  static WARPMAX_INLINE constexpr BandOf make(Index queries, Index keys, Index left, Index right,
                                              bool top_left) {
    const Index diagonal = top_left ? 0 : keys - queries;
    const Index everything = queries + keys;
    const BandOf band{diagonal, diagonal - smaller(left, everything),
                      diagonal + smaller(right, everything) + 1};
    return band.for_queries(0, queries, keys);
  }

  // The band of queries [first, first + count), renumbered from 0. Its bounds are clamped, so they
  // fit any index type that holds count + keys.
  WARPMAX_INLINE constexpr BandOf for_queries(Index first, Index count, Index keys) const {
    return {diagonal + first, clamped(begin + first, -count, keys),
            clamped(end + first, -count, keys)};
  }

  // An empty range is always [0, 0) or [keys, keys), which overlaps nothing inside the row.
  template <class Key>
  WARPMAX_INLINE constexpr KeyRange<Key> visible(Key query, Key keys) const {
    return {clamped<Key>(query + static_cast<Key>(begin), 0, keys),
            clamped<Key>(query + static_cast<Key>(end), 0, keys)};
  }
};

// The band of a whole call, whose rows may be of any length.
struct Band : BandOf<int64_t> {
  bool bounded = true;  // false: it hides nothing

  static constexpr Band make(int64_t queries, int64_t keys, Window window) {
    return {BandOf::make(queries, keys, window.left, window.right, window.top_left),
            window.bounded()};
  }

  constexpr Band for_queries(int64_t first, int64_t count, int64_t keys) const {
    return {BandOf::for_queries(first, count, keys), bounded};
  }
};

}  // namespace warpmax
