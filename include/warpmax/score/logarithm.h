// From a row's scores to the logarithms of its probabilities, and back from their gradient.
#pragma once

#include "warpmax/score/probability.h"

namespace warpmax {

// The maximum comes off first, so that a huge one does not swallow the sum.
template <class V>
WARPMAX_INLINE V log_probability_of(V score, V max, V log_sum) {
  return unless_hidden(score, score - max - log_sum);
}

// `total` is the row's sum of zero_if_hidden(logarithm, grad).
template <class V>
WARPMAX_INLINE V log_score_gradient(V logarithm, V grad, V total) {
  return zero_if_hidden(logarithm, grad - Math<V>::exp(logarithm) * total);
}

}  // namespace warpmax
