// The backward pass for a few keys, of softmax or of its logarithm: each key adds a term to the
// row's dot, and its score's gradient follows from that.
#pragma once

#include "warpmax/score/logarithm.h"
#include "warpmax/softmax/rows/span.cuh"

namespace warpmax::softmax {

template <class Acc, int N>
WARPMAX_DEVICE void add_to_dot(bool logarithm, const Acc (&y)[N], const Acc (&grad)[N], Acc& dot) {
  if (logarithm) {
    for_each_key(grad, [&](int k) { dot += zero_if_hidden(y[k], grad[k]); });
  } else {
    for_each_key(grad, [&](int k) {
      if (y[k] != 0) dot = fma(y[k], grad[k], dot);  // as weighted()
    });
  }
}

// Replaces the gradient of y by `scale` times that of the scores.
template <class Acc, int N>
WARPMAX_DEVICE void to_input_gradient(bool logarithm, const Acc (&y)[N], Acc (&grad)[N], Acc dot,
                                      Acc scale) {
  if (logarithm) {
    for_each_key(grad, [&](int k) { grad[k] = scale * log_score_gradient(y[k], grad[k], dot); });
  } else {
    for_each_key(grad, [&](int k) { grad[k] = scale * score_gradient(y[k], grad[k], dot); });
  }
}

}  // namespace warpmax::softmax
