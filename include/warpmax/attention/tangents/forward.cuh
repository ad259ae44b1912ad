// Attention's result and its tangent in one pass. A dot marks a tangent.
#pragma once

#include "warpmax/attention/tangents/key_steps.cuh"
#include "warpmax/attention/tangents/row_results.cuh"
#include "warpmax/attention/tile/rules.cuh"

namespace warpmax::attention::tangents {

template <class Traits>
using ForwardBlock = QueryBlock<Traits, Queries<Traits>>;

template <class Traits, class Products>
__global__ void __launch_bounds__(ForwardBlock<Traits>::kThreads, 1)
    forward_kernel(const __grid_constant__ TangentArgs args) {
  using T = typename Traits::T;
  using Block = ForwardBlock<Traits>;
  constexpr int kKeys = Traits::kKeys;
  extern __shared__ __align__(1024) char memory[];
  Block& block = *reinterpret_cast<Block*>(memory);

  if (Traits::kGeneral && blockIdx.x == 0 && threadIdx.x == 0) args.dropout.copy_seed();
  Work found;
  if (!find_work(args, blockIdx.x, found)) return;
  KeySteps<Traits, Products, Block> steps(args, block, found);
  const int first_row = warp_index() * kWarpRows;
  OnlineSoftmax<T> softmax;
  TangentSums<T> sums;
  Fragment<float, Traits::kValueSize> out = {};
  Fragment<float, Traits::kValueSize> tangent_out = {};

  for (KeyTile tile; steps.advance(tile);) {
    // S = Q·Kᵀ and Ṡ = Q̇·Kᵀ + Q·K̇ᵀ
    Fragment<float, kKeys> scores;
    Fragment<float, kKeys> tangents;
    start_scores<Products>(block.rows, first_row, steps.keys(), 0, scores, tangents);
    steps.load_next();
    const TileRules<T, kKeys, kOptionsOf<Traits>, 16> rules(args, block.work, first_row, tile);

    // S = options(S), whose derivative multiplies Ṡ. Only a transform needs Ṡ so soon.
    Products::template await<2>(scores);
    if (Traits::kGeneral) Products::template await<0>(tangents);
    rules.apply(scores, NoStagedBias{}, [&](int e, float even, float odd) {
      tangents[e] *= even;
      tangents[e + 1] *= odd;
    });

    // m = max(m, max S), P = exp(S − m) and l += sum P
    softmax.update_maxima(args, scores, [&](const RowFactors<float>& factors) {
      factors.apply(out);
      factors.apply(tangent_out);
      sums.rescale(factors);
    });
    softmax.add_weights(args, scores);
    uint32_t weights[kKeys / 4];
    pack_weights<T>(scores, weights);
    rules.drop(weights);

    // O += P·V and Ȯ += P·V̇
    Products::template await<0>(tangents, out, tangent_out);
    Products::start_sum(weights, steps.keys().v, out);
    Products::start_sum(weights, steps.keys().tangent_v, tangent_out);

    // μ += sum(P ∘ Ṡ) and Ȯ += (P ∘ Ṡ)·V
    uint32_t tangent_weights[kKeys / 4];
    const float scale = args.scale.as<float>();
    Traits::kGeneral || tile.is(KeyTile::kCutByBand)
        ? sums.template add_weights<true>(scores, tangents, scale, tangent_weights)
        : sums.template add_weights<false>(scores, tangents, scale, tangent_weights);
    rules.drop(tangent_weights);
    Products::start_sum(tangent_weights, steps.keys().v, tangent_out);
    Products::template await<0>(out, tangent_out);
  }
  finish_and_store(args, block.work, first_row, softmax, sums, out, tangent_out);
}

}  // namespace warpmax::attention::tangents
