// A few consecutive keys of a row, which one thread owns.
#pragma once

#include "warpmax/score/band.h"

namespace warpmax::softmax {

template <class Value, int N, class Step>
WARPMAX_DEVICE void for_each_key(Value (&)[N], Step step) {
  WARPMAX_UNROLL
  for (int k = 0; k < N; ++k) step(k);
}

// A whole span is a vector: inside the row entirely or not at all. Any other is part of an edge.
// Keys are counted from `base`, which a thread's vectors share, so that `offset` compiles into the
// addresses and comparisons as a constant.
template <int N, bool kIsWhole, class Index>
struct Span {
  static constexpr int kKeys = N;
  static constexpr bool kWhole = kIsWhole;

  Index base;
  int offset;
  KeyRange<Index> inside;   // the keys to write
  KeyRange<Index> visible;  // the keys to read

  WARPMAX_DEVICE Index key() const { return base + offset; }
  WARPMAX_DEVICE bool shows() const { return visible.overlaps(offset, N); }
  WARPMAX_DEVICE bool shows(int k) const { return visible.contains(offset + k); }

  // A vector that the band cuts through is read whole; only it pays for a test per key.
  WARPMAX_DEVICE bool is_cut_by_band() const {
    return kWhole && shows() && !visible.contains(offset, N);
  }

  // Bit k: key k is inside the band.
  WARPMAX_DEVICE uint32_t shown_keys() const {
    const int begin = larger<Index>(visible.begin - offset, 0);
    const int end = smaller<Index>(visible.end - offset, N);
    return (1U << end) - (1U << begin);
  }
};

}  // namespace warpmax::softmax
