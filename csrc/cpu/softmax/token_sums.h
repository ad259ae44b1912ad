// The rows of the losses: the sums of TokenParams, and from their gradients that of the logits.
#pragma once

#include "cpu/softmax/weights.h"
#include "warpmax/softmax/plan/token_params.h"

namespace warpmax::softmax::cpu_backend {
inline namespace CPU_CAPABILITY {

template <class Acc>
WARPMAX_INLINE Vectorized<Acc> class_weights(const Acc* weights, int64_t key, int64_t count) {
  return weights != nullptr ? load_adjacent<Acc>(weights + key, count) : Vectorized<Acc>(1);
}

// The optional sums take a second look at the row, which is still in the cache.
template <class X>
void write_token_sums(const Params& params, const TokenParams& tokens,
                      const RowWeights<X>& weights) {
  using Acc = Accumulator<X>;
  using V = Vectorized<Acc>;
  const Row<X>& row = weights.row;
  const int64_t keys = params.size[kKey];
  const auto write = [&](const View& view, double value) {
    *view.row<Acc>(weights.index) = static_cast<Acc>(value);
  };
  write(tokens.max, weights.max);
  write(tokens.weight_sum, weights.sum);
  if (const int64_t key = tokens.target_key(weights.index, keys); key >= 0)
    row.scores(key, 1).score.store(tokens.target_score.row<Acc>(weights.index), 1);
  if (tokens.loss) {
    const Acc target_score = *tokens.target_score.row<Acc>(weights.index);
    write(tokens.loss, cross_entropy_of(weights.max, static_cast<Acc>(weights.sum), target_score));
  }
  if (tokens.counted) write(tokens.counted, 1);

  const V max(weights.max);
  if (tokens.score_sum) {
    const auto* by_class = reinterpret_cast<const Acc*>(tokens.class_weight.data);
    write(tokens.score_sum, sum_over_keys<Acc>(keys, [&](int64_t key, auto count) {
            const V term =
                (row.scores(key, count).score - max) * class_weights(by_class, key, count);
            return fill_from(count, term, Acc(0));
          }));
  }
  if (tokens.moment) {
    write(tokens.moment, sum_over_keys<Acc>(keys, [&](int64_t key, auto count) {
            const V score = row.scores(key, count).score;
            return weighted(quick_weight_of(score, max), score - max);
          }));
  }
}

// grad_x may be x itself. With u = score - max, and each sum's name for its gradient, a score's
// gradient is exp(u) * (weight_sum + moment * (1 + u)) + score_sum * class_weight, and the
// target's has target_score added.
template <class X>
void token_sums_backward_row(const Params& params, const TokenParams& tokens,
                             RowIndex<int64_t> index) {
  using Acc = Accumulator<X>;
  using V = Vectorized<Acc>;
  const int64_t keys = params.size[kKey];
  X* grad_x = params.grad_x.row<X>(index);
  if (tokens.ignores(index)) {
    std::memset(static_cast<void*>(grad_x), 0, keys * sizeof(X));
    return;
  }

  const Row<X> row(params, index);
  const auto read = [&](const View& view) { return V(view ? *view.row<Acc>(index) : 0); };
  const auto gradient = [
    max = read(tokens.max), by_weight = read(tokens.weight_sum), by_score = read(tokens.score_sum),
    by_moment = read(tokens.moment), has_score_sum = bool(tokens.score_sum),
    has_moment = bool(tokens.moment), scale = V(params.scale.as<Acc>()),
    by_class = reinterpret_cast<const Acc*>(tokens.class_weight.data)
  ](Transformed<V> scores, V by_target, int64_t key, int64_t count) __attribute__((always_inline)) {
    const V weight = quick_weight_of(scores.score, max);
    // This term and the target's first, so that a lone class gets exactly 0.
    if (has_score_sum) by_target += by_score * class_weights(by_class, key, count);
    V of_score = weight * by_weight + by_target;
    if (has_moment) of_score += by_moment * weighted(weight, V(1) + (scores.score - max));
    return zero_if_hidden(scores.score, of_score * scores.derivative * scale);
  };

  const int64_t target = tokens.target_key(index, keys);
  const V of_target =  // before its logit is written over
      target < 0 ? V(0) : gradient(row.scores(target, 1), read(tokens.target_score), target, 1);
  for_each_vector<Acc>(keys, [&](int64_t key, auto count) {
    store(grad_x + key, count, gradient(row.scores(key, count), V(0), key, count));
  });
  if (target >= 0) store(grad_x + target, 1, of_target);
}

}  // namespace CPU_CAPABILITY
}  // namespace warpmax::softmax::cpu_backend
