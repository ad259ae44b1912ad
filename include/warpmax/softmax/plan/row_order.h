// The order in which a launch visits rows. A mask shared by heads or a bias shared by the batch
// would be read from memory once per sharer if whole planes went by in turn. So queries are cut
// into runs, and one run is finished in every head and batch while its mask and bias are in L2.
#pragma once

#include "warpmax/softmax/plan/params.h"

namespace warpmax::softmax {

// Slots, of which a launch has fewer than twice its rows, must stay below 2^31.
inline constexpr int64_t kMaxRowsPerLaunch = int64_t{1} << 29;

// Bytes of x between two uses of a shared row; with y, twice this must fit in L2.
inline constexpr int64_t kReuseDistance = int64_t{1} << 21;

// Shorter runs would scatter the accesses to x and y.
inline constexpr int64_t kMinRunBytes = int64_t{1} << 14;

// Queries in a run.
constexpr int64_t run_length(const Params& params) {
  const int64_t row_bytes = params.size[kKey] * size_of(params.x_type);
  int64_t longest = params.size[kQuery];
  for (const View& view : {params.hide, params.bias}) {
    if (!view || view.strides.along[kQuery] == 0) continue;
    if (view.strides.along[kBatch] == 0 && params.size[kBatch] > 1) {
      longest = smaller(longest, kReuseDistance / (row_bytes * params.size[kHead]));
    } else if (view.strides.along[kHead] == 0 && params.size[kHead] > 1) {
      longest = smaller(longest, kReuseDistance / row_bytes);
    }
  }
  const int64_t runs =
      ceil_div(params.size[kQuery], larger(longest, ceil_div(kMinRunBytes, row_bytes)));
  return ceil_div(params.size[kQuery], runs);
}

class RowOrder {
 public:
  constexpr RowOrder() = default;
  constexpr RowOrder(const Params& params, int64_t run)
      : run_(run),
        heads_(params.size[kHead]),
        batches_(params.size[kBatch]),
        slots_(ceil_div(params.size[kQuery], run) * run * params.size[kHead] *
               params.size[kBatch]) {}

  constexpr int64_t slots() const { return slots_; }

  // A slot is idle if its query lies past the last one.
  WARPMAX_INLINE constexpr RowIndex<uint32_t> row(uint32_t slot) const {
    const uint32_t query_in_run = run_.take_digit(slot);
    const uint32_t head = heads_.take_digit(slot);
    const uint32_t batch = batches_.take_digit(slot);
    return {batch, head, slot * run_.value() + query_in_run};
  }

 private:
  Divisor run_;
  Divisor heads_;
  Divisor batches_;
  int64_t slots_ = 0;
};

// Calls `launch` on parts of the call that have at most `max_rows` rows each.
template <class AnyParams, class Launch>
constexpr void for_each_launch(const AnyParams& params, int64_t max_rows, const Launch& launch) {
  if (params.rows() <= max_rows) {
    launch(params);
    return;
  }
  Axis axis = kQuery;
  if (params.size[kHead] > params.size[axis]) axis = kHead;
  if (params.size[kBatch] > params.size[axis]) axis = kBatch;
  const int64_t half = params.size[axis] / 2;
  for_each_launch(params.slice(axis, 0, half), max_rows, launch);
  for_each_launch(params.slice(axis, half, params.size[axis] - half), max_rows, launch);
}

}  // namespace warpmax::softmax
