// The sums of TokenParams over some of a row's keys.
#pragma once

#include "warpmax/softmax/rows/groups.cuh"

namespace warpmax::softmax {

// They are relative to `max`, which need not be the largest score.
template <class Acc, class Sum = Acc>
struct TokenSums {
  Acc max = initial_max<Acc>();
  Sum weight_sum = 0;
  Sum moment = 0;
  Sum score_sum = 0;
  Sum class_weight_sum = 0;  // what score_sum falls by when `max` rises by 1

  template <class NewSum = Sum>
  WARPMAX_DEVICE TokenSums<Acc, NewSum> relative_to(Acc larger_max) const {
    const Sum shift = max - larger_max;
    const Sum factor = weight_of(max, larger_max);
    return {larger_max, static_cast<NewSum>(factor * weight_sum),
            static_cast<NewSum>(factor * moment + weighted(factor * weight_sum, shift)),
            static_cast<NewSum>(score_sum + weighted(class_weight_sum, shift)),
            static_cast<NewSum>(class_weight_sum)};
  }
};

template <int kLanes, int kApart = 1, class Acc>
WARPMAX_DEVICE TokenSums<Acc> lane_sum(TokenSums<Acc> own) {
  const TokenSums<Acc> sums = own.relative_to(lane_max<kLanes, kApart>(own.max));
  const auto total = [](Acc sum) { return lane_sum<kLanes, kApart>(sum); };
  return {sums.max, total(sums.weight_sum), total(sums.moment), total(sums.score_sum),
          total(sums.class_weight_sum)};
}

}  // namespace warpmax::softmax
