// How the bias gradient is summed over the bias's broadcast axes. Every sum has one owner and a
// fixed order, so the result is repeatable without atomics or a temporary of the scores' size.
#pragma once

#include "warpmax/softmax/plan/params.h"

namespace warpmax::softmax {

struct BiasGradParams {
  View sums;                 // Acc, added to; stride 0 on the row axes to sum over; adjacent keys
  int64_t splits = 1;        // independent partial sums, which the caller adds up
  int64_t split_stride = 0;  // bytes between them
};

// Partial sums give a small bias enough parallel work; together they hold at most this many values.
inline constexpr int64_t kMaxPartialSums = int64_t{1} << 20;

constexpr int64_t bias_grad_splits(int64_t bias_elements, int64_t score_elements) {
  constexpr int64_t kMinRowsPerSplit = 16;
  const int64_t summed_rows = score_elements / bias_elements;
  return larger<int64_t>(1,
                         smaller(kMaxPartialSums / bias_elements, summed_rows / kMinRowsPerSplit));
}

// One task: a split's share of the score rows that add into one row of the bias.
class BiasGradTask {
 public:
  static constexpr int64_t count(const Params& params, const BiasGradParams& grad) {
    int64_t tasks = grad.splits;
    for (const Axis axis : {kBatch, kHead, kQuery}) {
      if (grad.sums.strides.along[axis] != 0) tasks *= params.size[axis];
    }
    return tasks;
  }

  WARPMAX_INLINE BiasGradTask(const Params& params, const BiasGradParams& grad, int64_t task) {
    int64_t summed_rows = 1;
    WARPMAX_UNROLL
    for (int axis = kQuery; axis >= kBatch; --axis) {
      const bool summed = grad.sums.strides.along[axis] == 0;
      const int64_t kept = summed ? 1 : params.size[axis];
      extent_[axis] = summed ? params.size[axis] : 1;
      origin_[axis] = task % kept;
      task /= kept;
      summed_rows *= extent_[axis];
    }
    sums_ = grad.sums.row(row()) + task * grad.split_stride;

    const int64_t share = ceil_div(summed_rows, grad.splits);
    int64_t first = task * share;
    remaining_ = smaller(share, summed_rows - first);
    WARPMAX_UNROLL
    for (int axis = kQuery; axis >= kBatch; --axis) {
      step_[axis] = first % extent_[axis];
      first /= extent_[axis];
    }
  }

  WARPMAX_INLINE char* sums() const { return sums_; }
  WARPMAX_INLINE bool done() const { return remaining_ <= 0; }

  template <class Index = int64_t>
  WARPMAX_INLINE RowIndex<Index> row() const {
    const auto along = [&](Axis axis) { return static_cast<Index>(origin_[axis] + step_[axis]); };
    return {along(kBatch), along(kHead), along(kQuery)};
  }

  WARPMAX_INLINE void advance() {
    --remaining_;
    if (++step_[kQuery] < extent_[kQuery]) return;
    step_[kQuery] = 0;
    if (++step_[kHead] < extent_[kHead]) return;
    step_[kHead] = 0;
    ++step_[kBatch];
  }

 private:
  int64_t origin_[3] = {};
  int64_t extent_[3] = {};
  int64_t step_[3] = {};
  int64_t remaining_ = 0;
  char* sums_ = nullptr;
};

}  // namespace warpmax::softmax
