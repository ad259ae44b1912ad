// The masks that need no matrix, `ranges` and `hide_blocks`, for either device.
#pragma once

#include "warpmax/core/view.h"
#include "warpmax/score/band.h"

namespace warpmax::attention {

inline constexpr int kMaxRuns = 8;
inline constexpr int kBlockUnit = 64;  // a block's sides are multiples of this
// No sequence is as long, so a larger side means the same.
inline constexpr int64_t kLargestBlockSide = int64_t{1} << 30;

// A query sees the union of its runs. Nobody has checked them.
struct Ranges {
  View view;  // a row's runs are adjacent pairs of int32; in a ragged batch, rows are as in q
  int runs = 0;

  WARPMAX_INLINE constexpr explicit operator bool() const { return runs != 0; }

  WARPMAX_INLINE const KeyRange<int>* of(RowIndex<int> token) const {
    return view.row<const KeyRange<int>>(token);
  }
};

// Empty if the two have no key in common.
WARPMAX_INLINE constexpr KeyRange<int> within(KeyRange<int> run, KeyRange<int> keys) {
  return {clamped(run.begin, keys.begin, keys.end), clamped(run.end, keys.begin, keys.end)};
}

// The shortest range that holds every run that it is given, the empty ones aside.
struct Hull {
  KeyRange<int> keys{INT32_MAX, 0};

  WARPMAX_INLINE constexpr void add(KeyRange<int> run) {
    if (run.begin < run.end) keys = {smaller(keys.begin, run.begin), larger(keys.end, run.end)};
  }
};

struct HiddenBlocks {
  View view;  // a byte for each block, nonzero = hidden
  Divisor rows;
  Divisor keys;

  WARPMAX_INLINE constexpr explicit operator bool() const { return static_cast<bool>(view); }

  static constexpr HiddenBlocks make(const View& view, int64_t rows, int64_t keys) {
    return {view, Divisor(smaller(rows, kLargestBlockSide)),
            Divisor(smaller(keys, kLargestBlockSide))};
  }

  WARPMAX_INLINE bool hides(RowIndex<int> row, int key) const {
    row.query = static_cast<int>(rows.quotient(row.query));
    return view.row(row)[keys.quotient(key) * view.strides.along[kKey]] != 0;
  }
};

}  // namespace warpmax::attention
