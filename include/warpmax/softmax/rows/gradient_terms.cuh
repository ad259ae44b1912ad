// A span's probabilities and their gradient, from a saved y or recomputed from x. Both kinds are
// used alike: load(), prepare_terms(), then terms() as often as needed.
#pragma once

#include "warpmax/softmax/rows/scores.cuh"

namespace warpmax::softmax {

// Stays packed between the two uses, which halves the registers for half types.
template <class Traits, class Span>
class SavedTerms {
  using Acc = typename Traits::Acc;
  static constexpr int N = Span::kKeys;

 public:
  template <class Row>
  WARPMAX_DEVICE void load(const Row& row, const Span& span) {
    y_.load(row.y, span);
    grad_.load(row.grad_y, span);
  }

  template <class Row>
  WARPMAX_DEVICE void terms(const Row& row, const Span& span, Acc (&probability)[N],
                            Acc (&grad)[N]) {
    y_.unpack(row.y, span, probability);
    grad_.unpack(row.grad_y, span, grad);
    if constexpr (Span::kWhole) {
      y_.forget_unpacked();
      grad_.forget_unpacked();
    }
  }

  template <class Row>
  WARPMAX_DEVICE void zero_outside_band(const Row& row, const Span& span) {
    if constexpr (Span::kWhole) {
      if (span.is_cut_by_band()) y_.keep_only(row.y, span, span.shown_keys());
    }
  }

 private:
  Chunk<typename Traits::Y, Span> y_, grad_;
};

// `value` holds the scores, then the probabilities.
template <class Traits, class Span>
class RecomputedTerms : public Scores<Traits, Span> {
  using Acc = typename Traits::Acc;
  static constexpr int N = Span::kKeys;

 public:
  using Scores<Traits, Span>::value;

  template <class Row>
  WARPMAX_DEVICE void load(const Row& row, const Span& span) {
    Scores<Traits, Span>::load(row, span);
    packed_grad_.load(row.grad_y, span);
  }

  template <class Row>
  WARPMAX_DEVICE void unpack_grad(const Row& row, const Span& span) {
    packed_grad_.unpack(row.grad_y, span, grad_);
  }

  template <class DrawsOf>
  WARPMAX_DEVICE void draw(const Span& span, const Dropout& dropout, DrawsOf draws_of) {
    if (!span.shows()) return;
    const auto draws = draws_of(span);
    for_each_key(grad_, [&](int k) {
      if (draws.keeps(k, dropout)) kept_ |= 1U << k;
    });
  }

  WARPMAX_DEVICE void drop(const Dropout& dropout) {
    for_each_key(grad_, [&](int k) {
      grad_[k] = (kept_ >> k & 1) != 0 ? grad_[k] * dropout.keep_scale.as<Acc>() : 0;
    });
  }

  template <class Row>
  WARPMAX_DEVICE void terms(const Row&, const Span&, Acc (&probability)[N], Acc (&grad)[N]) {
    for_each_key(grad, [&](int k) {
      probability[k] = value[k];
      grad[k] = grad_[k];
    });
  }

  // From here on, terms() gives probabilities times the derivative of transform_score().
  template <class Row>
  WARPMAX_DEVICE void chain_through_transform(const Row& row) {
    if (!row.has_transform()) return;
    for_each_key(value, [&](int k) { value[k] = weighted(value[k], this->derivative[k]); });
  }

 private:
  Chunk<typename Traits::Y, Span> packed_grad_;
  uint32_t kept_ = 0;  // a bit per key
  Acc grad_[N];
};

template <class Traits, class Span>
using GradientTerms = std::conditional_t<Traits::kPass == Pass::kBackwardFromY,
                                         SavedTerms<Traits, Span>, RecomputedTerms<Traits, Span>>;

// `parts` has a for_each() over GradientTerms and their spans.
template <class Traits, class RowNumber, class Parts>
WARPMAX_DEVICE void prepare_terms(const Row<Traits, RowNumber>& row, Parts& parts) {
  if constexpr (Traits::kPass == Pass::kBackwardFromY) {
    if (!row.params.band.bounded) return;
    parts.for_each([&](auto& part, auto span) { part.zero_outside_band(row, span); });
  } else {
    if (row.has_dropout()) {  // first, while the loads are in flight
      const auto draws_of = row.dropout_draws();
      parts.for_each([&](auto& part, auto span) { part.draw(span, row.params.dropout, draws_of); });
    }
    compute_scores(row, parts);
    const auto transform = [&](auto function) {
      parts.for_each([&](auto& part, auto) {
        for_each_key(part.value, [&](int k) { part.value[k] = function(part.value[k]); });
      });
    };
    // Only in a NaN row does probability_of() need its test for hidden keys.
    const auto stats = row.stats;
    if (__builtin_expect(isnan(stats.inverse_sum), false)) {
      transform([&](auto score) { return probability_of(score, {0, stats.inverse_sum}); });
    } else {
      transform([&](auto score) { return weight_of(score, stats.max) * stats.inverse_sum; });
    }
    parts.for_each([&](auto& part, auto span) {
      part.unpack_grad(row, span);
      if (row.has_dropout()) part.drop(row.params.dropout);
    });
  }
}

}  // namespace warpmax::softmax
