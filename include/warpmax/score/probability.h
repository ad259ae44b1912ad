// From a row's scores to its probabilities, and back from their gradient.
#pragma once

#include "warpmax/score/rules.h"

namespace warpmax {

// probability = exp(score - max) * inverse_sum. Two numbers, because a log-sum-exp loses the sum
// beside a huge maximum.
template <class V>
struct RowStats {
  V max;
  V inverse_sum;
};

// Where a row's maximum starts. It is finite, so hidden scores give exp(-inf) and never
// exp(-inf + inf), and it is the lowest number, so no visible score lies below it.
template <class V>
WARPMAX_INLINE V initial_max() {
  return Math<V>::lowest();
}

// The subtraction comes first: the lowest float times log2(e) is -inf.
template <class V>
WARPMAX_INLINE V weight_of(V score, V max) {
  return Math<V>::exp(score - max);
}

// The sum of weight_of(score, max) over some scores. It is NaN if one of them is NaN or +inf.
template <class Acc>
struct WeightSum {
  Acc max = initial_max<Acc>();
  Acc sum = 0;

  WARPMAX_INLINE Acc sum_relative_to(Acc larger_max) const {
    return sum * weight_of(max, larger_max);
  }

  WARPMAX_INLINE WeightSum with_score(Acc score) const {
    const Acc new_max = Math<Acc>::max(max, score);
    return {new_max, sum_relative_to(new_max) + weight_of(score, new_max)};
  }
};

// 0 for a row with nothing visible, whose probabilities are then all 0.
template <class Acc>
WARPMAX_INLINE Acc inverse_of_sum(Acc sum) {
  return sum == 0 ? Acc(0) : Math<Acc>::reciprocal(sum);
}

// Exactly 0 at a hidden position, even when the row's statistics are NaN.
template <class V>
WARPMAX_INLINE V probability_of(V score, RowStats<V> stats) {
  return Math<V>::where(is_hidden(score), V(0), weight_of(score, stats.max) * stats.inverse_sum);
}

// probability * value, but exactly 0 where the probability is, whatever the value holds.
template <class V>
WARPMAX_INLINE V weighted(V probability, V value) {
  return Math<V>::where(probability == V(0), V(0), probability * value);
}

// `dot` is the row's sum of weighted(probability, grad). A sink is a score whose `grad` is 0.
template <class V>
WARPMAX_INLINE V score_gradient(V probability, V grad, V dot) {
  return weighted(probability, grad - dot);
}

}  // namespace warpmax
