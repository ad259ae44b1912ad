// The scores of one span: its inputs in flight, then the rules of core/score_rules.h in order.
#pragma once

#include "warpmax/softmax/row.cuh"

namespace warpmax::softmax {

template <class Traits, class Span>
class Scores {
  using X = typename Traits::X;
  using Acc = typename Traits::Acc;
  static constexpr int N = Span::kKeys;

 public:
  Acc value[N];
  Acc cap_derivative[N];  // set only with a softcap

  template <class Row>
  WARPMAX_DEVICE void load(const Row& row, const Span& span) {
    x_.load(row.x, span);
    if (row.has_hide()) hide_.load(row.hide, span);
    if (!row.has_bias()) return;
    if (row.has_fp32_bias()) {
      bias_.template load<float>(row.bias, span);
    } else {
      bias_.template load<X>(row.bias, span);
    }
  }

  template <class Row>
  WARPMAX_DEVICE void compute(const Row& row, const Span& span) {
    const Params& params = row.params;
    x_.unpack(row.x, span, value);
    for_each_key(value, [&](int k) {
      value[k] = apply_scale<!Traits::kGeneral>(value[k], params.scale.as<Acc>());
    });
    if (row.has_softcap()) {
      for_each_key(value, [&](int k) {
        const auto capped =
            apply_softcap(value[k], params.softcap.as<Acc>(), params.inverse_softcap.as<Acc>());
        value[k] = capped.score;
        cap_derivative[k] = capped.derivative;
      });
    }
    if (row.has_bias()) {
      Acc bias[N];
      if (row.has_fp32_bias()) {
        bias_.template unpack<float>(row.bias, span, bias);
      } else {
        bias_.template unpack<X>(row.bias, span, bias);
      }
      for_each_key(value, [&](int k) { value[k] = apply_bias(value[k], bias[k]); });
    }
    if (row.has_alibi()) {
      const auto offset = static_cast<Acc>(span.key() - params.band.diagonal - row.index.query);
      for_each_key(value,
                   [&](int k) { value[k] = apply_alibi(value[k], row.alibi_slope, offset + k); });
    }
    if (row.has_hide()) {
      uint32_t hide[N];
      hide_.unpack(row.hide, span, hide);
      for_each_key(value, [&](int k) {
        if (hide[k] != 0) value[k] = hidden_score<Acc>();
      });
    }
    span.replace_outside_band(value, hidden_score<Acc>());
  }

 private:
  Chunk<X, Span, Fill::kHidden> x_;
  Chunk<uint8_t, Span> hide_;
  Chunk<std::conditional_t<Traits::kGeneral, Acc, X>, Span> bias_;
};

}  // namespace warpmax::softmax
