// From an input value to a score, one rule a function, in the order they apply. V is float, double
// or a CPU vector of them. A hidden position has the score -inf, and every rule keeps it so.
#pragma once

#include "warpmax/core/math.h"
#include "warpmax/score/options.h"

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

template <class V>
WARPMAX_INLINE V zero_if_hidden(V score, V value) {
  return Math<V>::where(is_hidden(score), V(0), value);
}

// A positive scale keeps -inf by itself, which saves the tuned kernels two instructions.
template <bool kKnownPositive = false, class V>
WARPMAX_INLINE V apply_scale(V x, V scale) {
  const V score = Math<V>::product(x, scale);
  return kKnownPositive ? score : unless_hidden(x, score);
}

template <class V>
struct Transformed {
  V score;
  V derivative;  // by the score before; finite at hidden positions only if their input was
};

// Whether transform_score() has a shorter way to the same bits for scores of up to this size.
WARPMAX_INLINE bool is_small_score(const ScoreParams& params, float score) {
  return std::fabs(score * params.inverse_softcap.as<float>()) < kSmallTanhArgument;
}

// The rules that depend on the scaled score alone, if params.active().transform. kSmall says that
// is_small_score() holds.
template <class Acc, bool kSmall = false, class V>
WARPMAX_INLINE Transformed<V> transform_score(const ScoreParams& params, V score) {
  V unit = Math<V>::product(score, V(params.inverse_softcap.as<Acc>()));
  if constexpr (kSmall) {
    unit = small_tanh(unit);
  } else {
    unit = Math<V>::tanh(unit);
  }
  const V capped = Math<V>::product(unit, V(params.softcap.as<Acc>()));
  return {kSmall ? capped : unless_hidden(score, capped), V(1) - unit * unit};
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

// What a row adds to a score for its position alone, if params.active().position_term.
template <class Acc>
class PositionTerm {
 public:
  PositionTerm() = default;

  template <class Index>
  WARPMAX_INLINE PositionTerm(const ScoreParams& params, RowIndex<Index> row)
      : alibi_slope_(*params.alibi_slopes.row<Acc>(row)) {}

  // `offset` is the key's signed distance from the query's diagonal.
  template <class V>
  WARPMAX_INLINE V at(V offset) const {
    return Math<V>::product(V(-alibi_slope_), Math<V>::abs(offset));
  }

  template <class V>
  WARPMAX_INLINE V added_to(V score, V offset) const {
    return unless_hidden(score, score + at(offset));
  }

 private:
  Acc alibi_slope_ = 0;
};

}  // namespace warpmax
