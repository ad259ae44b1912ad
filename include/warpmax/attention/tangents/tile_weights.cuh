// The weights P ∘ Ṡ of the forward pass's tangent, and their sums over a lane's two rows.
#pragma once

#include "warpmax/attention/tile/online_softmax.cuh"
#include "warpmax/ptx/half.cuh"

namespace warpmax::attention::tangents {

template <class T>
struct TangentSums {
  float exact[2] = {};  // gives μ, the tangent of lse
  // Of the weights as the values get them. Ȯ subtracts this times O, so that their roundings cancel
  // where the values are alike or one key has all the weight.
  float rounded[2] = {};

  WARPMAX_DEVICE void rescale(const RowFactors<float>& factors) {
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) {
      exact[r] *= factors.factor[r];
      rounded[r] *= factors.factor[r];
    }
  }

  // pairs = P ∘ Ṡ, where Ṡ is `tangents` times `scale`. A hidden key's tangent may hold anything.
  template <bool kMayHide, int kKeys>
  WARPMAX_DEVICE void add_weights(const Fragment<float, kKeys>& probabilities,
                                  const Fragment<float, kKeys>& tangents, float scale,
                                  uint32_t (&pairs)[kKeys / 4]) {
    const auto weight = [&](int e) {
      const float tangent = tangents[e] * scale;
      return kMayHide ? weighted(probabilities[e], tangent) : probabilities[e] * tangent;
    };
    WARPMAX_UNROLL
    for (int p = 0; p < kKeys / 4; ++p) {
      const float even = weight(2 * p);
      const float odd = weight(2 * p + 1);
      pairs[p] = ptx::pack<T>(even, odd);
      exact[row_of(2 * p)] += even + odd;
      rounded[row_of(2 * p)] += ptx::unpack<T>(pairs[p], 0) + ptx::unpack<T>(pairs[p], 1);
    }
  }
};

}  // namespace warpmax::attention::tangents
