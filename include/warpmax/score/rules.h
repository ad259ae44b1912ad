// From an input value to a score, one rule a function, in the order they apply. V is float, double
// or a CPU vector of them. A hidden position has the score -inf, and every rule keeps it so.
#pragma once

#include "warpmax/core/math.h"

namespace warpmax {

template <class V>
WARPMAX_INLINE V hidden_score() {
  return V(-INFINITY);
}

template <class V>
WARPMAX_INLINE auto is_hidden(V score) {
  return score == hidden_score<V>();
}

template <class V>
WARPMAX_INLINE V unless_hidden(V before, V after) {
  return Math<V>::where(is_hidden(before), hidden_score<V>(), after);
}

// A positive scale keeps -inf by itself, which saves the tuned kernels two instructions.
template <bool kKnownPositive = false, class V>
WARPMAX_INLINE V apply_scale(V x, V scale) {
  const V score = Math<V>::product(x, scale);
  return kKnownPositive ? score : unless_hidden(x, score);
}

template <class V>
struct CappedScore {
  V score;
  V derivative;  // by the uncapped score; finite at hidden positions only if their input was
};

template <class V>
WARPMAX_INLINE CappedScore<V> apply_softcap(V score, V cap, V inverse_cap) {
  const V unit = Math<V>::tanh(Math<V>::product(score, inverse_cap));
  return {unless_hidden(score, Math<V>::product(unit, cap)), V(1) - unit * unit};
}

// -inf in the score or the bias hides the position, even against NaN or +inf in the other.
template <class V>
WARPMAX_INLINE V unless_either_hidden(V score, V bias, V sum) {
  return Math<V>::where(Math<V>::either(is_hidden(score), is_hidden(bias)), hidden_score<V>(), sum);
}

template <class V>
WARPMAX_INLINE V apply_bias(V score, V bias) {
  return unless_either_hidden(score, bias, score + bias);
}

// `offset` is the key's signed distance from the query's diagonal.
template <class V>
WARPMAX_INLINE V apply_alibi(V score, V slope, V offset) {
  return unless_hidden(score, score - Math<V>::product(slope, Math<V>::abs(offset)));
}

}  // namespace warpmax
