// The scores of one span: its inputs in flight, then the rules of score/rules.h in order.
#pragma once

#include "warpmax/softmax/rows/row.cuh"

namespace warpmax::softmax {

// Each option's test begins with a constant, so that nvcc drops its code before inlining it.
template <class Traits, class Span>
class Scores {
  using X = typename Traits::X;
  using Acc = typename Traits::Acc;
  static constexpr int N = Span::kKeys;

 public:
  Acc value[N];
  Acc derivative[N];  // of transform_score(), if that is active

  template <class Row>
  WARPMAX_DEVICE void load(const Row& row, const Span& span) {
    x_.load(row.x, span);
    if (Traits::kHide && row.has_hide()) hide_.load(row.hide, span);
    if (!Traits::kBias || !row.has_bias()) return;
    if (Traits::kGeneral && row.has_fp32_bias()) {
      bias_.template load<float>(row.bias, span);
    } else {
      bias_.template load<X>(row.bias, span);
    }
  }

  // For a row with a positive scale and no other option.
  template <class Row>
  WARPMAX_DEVICE void compute_plain(const Row& row, const Span& span) {
    x_.unpack(row.x, span, value);
    for_each_key(value, [&](int k) {
      value[k] = apply_scale<true>(value[k], row.params.scale.template as<Acc>());
    });
  }

  template <class Row>
  WARPMAX_DEVICE void compute(const Row& row, const Span& span) {
    const Params& params = row.params;
    x_.unpack(row.x, span, value);
    for_each_key(value, [&](int k) {
      value[k] = apply_scale<!Traits::kAnyScale>(value[k], params.scale.as<Acc>());
    });
    if (Traits::kTransform && row.has_transform()) {
      for_each_key(value, [&](int k) {
        const auto transformed = transform_score<Acc>(params, value[k]);
        value[k] = transformed.score;
        derivative[k] = transformed.derivative;
      });
    }
    if (Traits::kBias && row.has_bias()) {
      Acc bias[N];
      if (Traits::kGeneral && row.has_fp32_bias()) {
        bias_.template unpack<float>(row.bias, span, bias);
      } else {
        bias_.template unpack<X>(row.bias, span, bias);
      }
      add_bias(bias);
    }
    if (Traits::kPositionTerm && row.has_position_term()) {
      const auto offset = static_cast<Acc>(span.key() - params.band.diagonal - row.index.query);
      for_each_key(value,
                   [&](int k) { value[k] = row.position_term.added_to(value[k], offset + k); });
    }
    if (Traits::kHide && row.has_hide()) {
      uint32_t hide[N];
      hide_.unpack(row.hide, span, hide);
      for_each_key(value, [&](int k) {
        if (hide[k] != 0) value[k] = hidden_score<Acc>();
      });
    }
  }

 private:
  // A plain sum differs from apply_bias() only where it is NaN, and one test finds that for all
  // keys.
  WARPMAX_DEVICE void add_bias(const Acc (&bias)[N]) {
    Acc sum[N];
    Acc probe = 0;
    for_each_key(sum, [&](int k) { probe += sum[k] = value[k] + bias[k]; });
    if (N <= 2 || __builtin_expect(isnan(probe), false)) {
      for_each_key(sum, [&](int k) { sum[k] = apply_bias(value[k], bias[k]); });
    }
    for_each_key(sum, [&](int k) { value[k] = sum[k]; });
  }

  Chunk<X, Span, Fill::kHidden> x_;
  Chunk<uint8_t, Span> hide_;
  Chunk<std::conditional_t<Traits::kGeneral, Acc, X>, Span> bias_;
};

// `parts` has a for_each() over Scores and their spans.
template <class Row, class Parts>
WARPMAX_DEVICE void compute_scores(const Row& row, Parts& parts) {
  parts.for_each([&](auto& scores, auto span) { scores.compute(row, span); });
  if (!row.params.band.bounded) return;
  parts.for_each([&](auto& scores, auto span) {
    if (!span.is_cut_by_band()) return;
    const uint32_t shown = span.shown_keys();
    for_each_key(scores.value, [&](int k) {
      if ((shown >> k & 1) == 0) scores.value[k] = hidden_score<typename Row::Acc>();
    });
  });
}

template <class Parts, class Acc>
WARPMAX_DEVICE Acc largest_score(Parts& parts, Acc max) {
  parts.for_each([&](auto& scores, auto) {
    for_each_key(scores.value, [&](int k) { max = fmax(max, scores.value[k]); });
  });
  return max;
}

template <class Parts, class Acc>
WARPMAX_DEVICE Acc sum_of_weights(Parts& parts, Acc max) {
  Acc sum = 0;
  parts.for_each([&](auto& scores, auto) {
    for_each_key(scores.value, [&](int k) { sum += weight_of(scores.value[k], max); });
  });
  return sum;
}

}  // namespace warpmax::softmax
