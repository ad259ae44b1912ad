// A span's probabilities and their gradient, from a saved y or recomputed from x. Both kinds are
// used alike: load(), prepare_terms(), then terms() as often as needed.
#pragma once

#include "warpmax/softmax/scores.cuh"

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
  WARPMAX_DEVICE void terms(const Row& row, const Span& span, Acc (&probability)[N], Acc (&grad)[N]) {
    y_.unpack(row.y, span, probability);
    grad_.unpack(row.grad_y, span, grad);
    span.replace_outside_band(probability, Acc(0));
    y_.forget_unpacked();
    grad_.forget_unpacked();
  }

 private:
  Chunk<typename Traits::Y, Span> y_, grad_;
};

template <class Traits, class Span>
class RecomputedTerms {
  using Acc = typename Traits::Acc;
  static constexpr int N = Span::kKeys;

 public:
  template <class Row>
  WARPMAX_DEVICE void load(const Row& row, const Span& span) {
    scores_.load(row, span);
    packed_grad_.load(row.grad_y, span);
  }

  template <class Row>
  WARPMAX_DEVICE void recompute(const Row& row, const Span& span) {
    Acc(&value)[N] = scores_.value;
    scores_.compute(row, span);
    for_each_key(value, [&](int k) { value[k] = probability_of(value[k], row.stats); });
    packed_grad_.unpack(row.grad_y, span, grad_);
  }

  template <class DrawsOf>
  WARPMAX_DEVICE void drop(const Span& span, const Dropout& dropout, DrawsOf draws_of) {
    if (!span.shows()) return;
    const auto draws = draws_of(span);
    for_each_key(grad_, [&](int k) {
      grad_[k] = draws.keeps(k, dropout) ? grad_[k] * dropout.keep_scale.as<Acc>() : 0;
    });
  }

  template <class Row>
  WARPMAX_DEVICE void terms(const Row&, const Span&, Acc (&probability)[N], Acc (&grad)[N]) {
    for_each_key(grad, [&](int k) {
      probability[k] = scores_.value[k];
      grad[k] = grad_[k];
    });
  }

  // From here on, terms() gives probabilities times the softcap's derivative.
  template <class Row>
  WARPMAX_DEVICE void chain_through_softcap(const Row& row) {
    if (!row.has_softcap()) return;
    Acc(&value)[N] = scores_.value;
    for_each_key(value, [&](int k) { value[k] = weighted(value[k], scores_.cap_derivative[k]); });
  }

 private:
  Scores<Traits, Span> scores_;
  Chunk<typename Traits::Y, Span> packed_grad_;
  Acc grad_[N];
};

template <class Traits, class Span>
using GradientTerms = std::conditional_t<Traits::kPass == Pass::kBackwardFromY,
                                         SavedTerms<Traits, Span>, RecomputedTerms<Traits, Span>>;

// `parts` has a for_each() over parts and their spans.
template <class Traits, class RowNumber, class Parts>
WARPMAX_DEVICE void prepare_terms(const Row<Traits, RowNumber>& row, Parts& parts) {
  if constexpr (Traits::kPass == Pass::kBackwardFromX) {
    parts.for_each([&](auto& part, auto span) { part.recompute(row, span); });
    if (!row.has_dropout()) return;
    const auto draws_of = row.dropout_draws();
    parts.for_each([&](auto& part, auto span) { part.drop(span, row.params.dropout, draws_of); });
  }
}

}  // namespace warpmax::softmax
