// The rows of log_softmax, which has no band, sink or dropout. A hidden position is -inf.
#pragma once

#include "cpu/softmax/weights.h"
#include "warpmax/score/logarithm.h"

namespace warpmax::softmax::cpu_backend {
inline namespace CPU_CAPABILITY {

template <class X, class Y>
void write_logarithms(const Params& params, const RowWeights<X>& weights) {
  using Acc = Accumulator<X>;
  using V = Vectorized<Acc>;
  const V max(weights.max);
  const V log_sum(std::log(static_cast<Acc>(weights.sum)));
  Y* y = params.y.row<Y>(weights.index);
  weights.row.with_scores([=, keys = params.size[kKey]](const auto& scores) {
    for_each_vector<Acc>(keys, [&](int64_t key, auto count) {
      store(y + key, count, log_probability_of(scores(key, count), max, log_sum));
    });
  });
}

// grad_x = scale * (grad - exp(y) * sum(grad)), over the visible positions.
template <class X, class Y>
void logarithms_backward_row(const Params& params, RowIndex<int64_t> index) {
  using Acc = Accumulator<X>;
  using V = Vectorized<Acc>;
  const int64_t keys = params.size[kKey];
  const Y* y = params.y.row<Y>(index);
  const Y* grad = params.grad_y.row<Y>(index);
  X* grad_x = params.grad_x.row<X>(index);

  const V total(static_cast<Acc>(sum_over_keys<Acc>(keys, [=](int64_t key, auto count) {
    return zero_if_hidden(load_adjacent<Acc>(y + key, count),
                          load_adjacent<Acc>(grad + key, count));
  })));
  const V scale(params.scale.as<Acc>());
  for_each_vector<Acc>(keys, [=](int64_t key, auto count) {
    const V logarithm = load_adjacent<Acc>(y + key, count);
    const V of_score =
        load_adjacent<Acc>(grad + key, count) - quick_weight_of(logarithm, V(0)) * total;
    store(grad_x + key, count, zero_if_hidden(logarithm, scale * of_score));
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace warpmax::softmax::cpu_backend
