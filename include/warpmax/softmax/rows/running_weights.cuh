// A thread's sum of weights over a row that passes by in tiles.
#pragma once

#include "warpmax/score/probability.h"

namespace warpmax::softmax {

// In fp64, so that its error does not grow with the number of tiles.
template <class Acc>
class RunningWeights {
 public:
  WARPMAX_DEVICE Acc max() const { return max_; }
  WARPMAX_DEVICE WeightSum<Acc> total() const { return {max_, static_cast<Acc>(sum_)}; }

  // The tile's maximum is at least max().
  WARPMAX_DEVICE void add(WeightSum<Acc> tile) {
    if (tile.max != max_ && sum_ != 0) sum_ *= weight_of<double>(max_, tile.max);
    sum_ += tile.sum;
    max_ = tile.max;
  }

 private:
  Acc max_ = initial_max<Acc>();
  double sum_ = 0;
};

}  // namespace warpmax::softmax
