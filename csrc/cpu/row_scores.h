// The rules of score/rules.h, in order, for one row and a vector at a time.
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
        active_(params.active()),
        bias_(active_.bias ? params.bias.row(index) : nullptr),
        hide_(active_.hide ? params.hide.row(index) : nullptr),
        scale_(params.scale.as<Acc>()) {
    if (active_.position_term) position_term_ = {params, index};
  }

  // `x` holds the inputs of `count` keys from `key` on. Lanes past those come out hidden.
  WARPMAX_INLINE Transformed<V> of(V x, int64_t key, int64_t count) const {
    x = fill_from(count, x, hidden_score<Acc>());
    Transformed<V> result{scale_ > 0 ? apply_scale<true>(x, V(scale_)) : apply_scale(x, V(scale_)),
                          V(1)};
    V& score = result.score;
    if (active_.transform) result = transform_score<Acc>(params_, score);
    if (active_.bias) {
      const int64_t stride = params_.bias.strides.along[kKey];
      const char* bias = bias_ + key * stride;
      score = apply_bias(score, params_.bias_type == DType::kFloat32
                                    ? load<Acc, float>(bias, count, stride)
                                    : load<Acc, X>(bias, count, stride));
    }
    if (active_.position_term) {
      const auto offset = static_cast<Acc>(key - diagonal_key_);
      score = position_term_.added_to(score, V::arange(offset, Acc(1)));
    }
    if (active_.hide) {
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
    if (scale_ > 0 && !active_.transform && !active_.bias && !active_.position_term) {
      if (!active_.hide) return use(scaled);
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
  ActiveOptions active_;
  const char* bias_;
  const char* hide_;
  Acc scale_;
  PositionTerm<Acc> position_term_;
};

}  // namespace CPU_CAPABILITY
}  // namespace warpmax
