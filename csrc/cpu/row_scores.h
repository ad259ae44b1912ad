// The rules of core/score_rules.h, in order, for one row and a vector at a time.
#pragma once

#include "cpu/vectors.h"
#include "warpmax/score/options.h"
#include "warpmax/score/rules.h"

namespace warpmax {
inline namespace CPU_CAPABILITY {

// X is the input's type.
template <class X>
class RowScores {
 public:
  using Acc = Accumulator<X>;
  using V = Vectorized<Acc>;

  template <class Index>
  RowScores(const ScoreParams& params, RowIndex<Index> index, int64_t diagonal)
      : params_(params),
        diagonal_key_(diagonal + index.query),
        bias_(params.bias ? params.bias.row(index) : nullptr),
        hide_(params.hide ? params.hide.row(index) : nullptr),
        slope_(params.alibi_slopes ? params.alibi_slopes.row<Acc>(index) : nullptr),
        scale_(params.scale.as<Acc>()),
        softcap_(params.softcap.as<Acc>()) {}

  // `x` holds the inputs of `count` keys from `key` on. Lanes past those come out hidden.
  WARPMAX_INLINE CappedScore<V> of(V x, int64_t key, int64_t count) const {
    x = fill_from(count, x, hidden_score<Acc>());
    CappedScore<V> result{scale_ > 0 ? apply_scale<true>(x, V(scale_)) : apply_scale(x, V(scale_)),
                          V(1)};
    V& score = result.score;
    if (softcap_ != 0) {
      result = apply_softcap(score, V(softcap_), V(params_.inverse_softcap.as<Acc>()));
    }
    if (bias_ != nullptr) {
      const int64_t stride = params_.bias.strides.along[kKey];
      const char* bias = bias_ + key * stride;
      score = apply_bias(score, params_.bias_type == DType::kFloat32
                                    ? load<Acc, float>(bias, count, stride)
                                    : load<Acc, X>(bias, count, stride));
    }
    if (slope_ != nullptr) {
      const auto offset = static_cast<Acc>(key - diagonal_key_);
      score = apply_alibi(score, V(*slope_), V::arange(offset, Acc(1)));
    }
    if (hide_ != nullptr) {
      const int64_t stride = params_.hide.strides.along[kKey];
      score = unless_masked(load<Acc, uint8_t>(hide_ + key * stride, count, stride), score);
    }
    return result;
  }

  // Calls use(score), where score(x, key, count) is of()'s. The commonest options get functions
  // with no branches.
  template <class Use>
  WARPMAX_INLINE void with_scores(Use use) const {
    const auto scaled = [scale = V(scale_)](V x, int64_t, int64_t count) {
      return apply_scale<true>(fill_from(count, x, hidden_score<Acc>()), scale);
    };
    if (scale_ > 0 && softcap_ == 0 && bias_ == nullptr && slope_ == nullptr) {
      if (hide_ == nullptr) return use(scaled);
      if (params_.hide.strides.along[kKey] == 1) {
        return use([scaled, hide = hide_](V x, int64_t key, int64_t count) {
          return unless_masked(load<Acc, uint8_t>(hide + key, count), scaled(x, key, count));
        });
      }
    }
    use([this](V x, int64_t key, int64_t count) { return of(x, key, count).score; });
  }

 private:
  static WARPMAX_INLINE V unless_masked(V hide, V score) {
    return Math<V>::where(hide == V(0), score, hidden_score<V>());
  }

  const ScoreParams& params_;
  int64_t diagonal_key_;
  const char* bias_;
  const char* hide_;
  const Acc* slope_;
  Acc scale_;
  Acc softcap_;
};

}  // namespace CPU_CAPABILITY
}  // namespace warpmax
