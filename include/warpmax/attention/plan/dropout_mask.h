// Dropout's rule score by score, for code that does not hold its scores as fragments.
#pragma once

#include "warpmax/attention/plan/dropout.h"
#include "warpmax/core/view.h"

namespace warpmax::attention {

// Calls visit(query, key, is_kept) for the scores of one word: those that `lane` holds of the block
// that starts at `first_query` and `first_key`.
template <class Visit>
WARPMAX_INLINE void for_each_in_word(const Dropout& dropout, uint64_t stream, int first_query,
                                     int first_key, int lane, const Visit& visit) {
  FragmentBits<kWordKeys> kept{};
  dropout.draw(stream, first_query, first_key, lane, kept.word);
  for (int e = 0; e < kWordKeys / 2; ++e) {
    visit(first_query + lane_row(lane, row_of(e)), first_key + lane_column(lane) + column_of(e),
          kept[e]);
  }
}

// Which scores dropout keeps in a part of a call, written out a word at a time.
struct DropoutMask {
  Dropout dropout;
  int64_t first[kAxes] = {};
  int64_t size[kAxes] = {};
  bool* kept = nullptr;  // contiguous, of that size

  // The part need not start or end where a block does.
  WARPMAX_INLINE int64_t blocks(Axis axis, int64_t length) const {
    return ceil_div(first[axis] + size[axis], length) - first[axis] / length;
  }

  WARPMAX_INLINE int64_t words() const {
    return size[kBatch] * size[kHead] * blocks(kQuery, kWarpRows) * blocks(kKey, kWordKeys) *
           kLanes;
  }

  WARPMAX_INLINE void write_word(int64_t word) const {
    const auto next_digit = [&word](int64_t base) {
      const int64_t digit = word % base;
      word /= base;
      return digit;
    };
    const auto next_block = [&](Axis axis, int64_t length) {
      return static_cast<int>((first[axis] / length + next_digit(blocks(axis, length))) * length);
    };
    const int lane = static_cast<int>(next_digit(kLanes));
    const int first_key = next_block(kKey, kWordKeys);
    const int first_query = next_block(kQuery, kWarpRows);
    const int64_t plane = word;
    const uint64_t stream =
        dropout.stream(first[kBatch] + plane / size[kHead], first[kHead] + plane % size[kHead]);
    const auto write = [&](int query, int key, bool is_kept) {
      const int64_t row = query - first[kQuery];
      const int64_t column = key - first[kKey];
      if (row >= 0 && row < size[kQuery] && column >= 0 && column < size[kKey])
        kept[(plane * size[kQuery] + row) * size[kKey] + column] = is_kept;
    };
    for_each_in_word(dropout, stream, first_query, first_key, lane, write);
  }
};

}  // namespace warpmax::attention
