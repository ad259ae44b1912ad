// From a step's five products to dS and the tangents of P and dS, for one warp's 16 rows.
#pragma once

#include "warpmax/attention/tangents/tiles.cuh"
#include "warpmax/attention/tile/gradients.cuh"

namespace warpmax::attention::tangents {

// What the forward kernel has left for a lane's two rows.
struct SavedRows {
  LaneTerms<ShortTerms<float>> terms;
  LaneTerms<RowTangents> tangents;

  WARPMAX_DEVICE SavedRows(const TangentArgs& args, TileRows rows, int first_row)
      : tangents(args.row_tangents_of(rows), rows, first_row, fresh_lane_index()) {
    const LaneTerms whole(args.terms_of<float>(rows), rows, first_row, fresh_lane_index());
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) terms.row[r] = ShortTerms<float>::of(whole.row[r]);
  }

  WARPMAX_DEVICE LaneTerms<ShortTerms<float>> with_tangent_dots() const {
    LaneTerms<ShortTerms<float>> changed = terms;
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) changed.row[r].dot = tangents.row[r].dot;
    return changed;
  }
};

template <class Traits, class Products, int kKeys>
struct StepGradients {
  using Rules = TileGradients<typename Traits::T, kKeys, kOptionsOf<Traits>>;

  Fragment<float, kKeys> p;           // at first S
  Fragment<float, kKeys> tangent_p;   // at first Ṡ
  Fragment<float, kKeys> ds;          // at first dP
  Fragment<float, kKeys> tangent_ds;  // at first dṖ

  // S and Ṡ, dP = dO·Vᵀ and dṖ = dO·V̇ᵀ
  WARPMAX_DEVICE void start(const QueriesAndGrads<Traits>& rows, int first_row,
                            const Keys<Traits>& keys, int first_key) {
    start_scores<Products>(rows, first_row, keys, first_key, p, tangent_p);
    Products::start_dot(rows.grad_out, first_row, keys.v, first_key, ds);
    Products::start_dot(rows.grad_out, first_row, keys.tangent_v, first_key, tangent_ds);
  }

  WARPMAX_DEVICE void finish(const TangentArgs& args, const Rules& rules, const SavedRows& saved) {
    // P = exp(options(S) − lse)
    Products::template await<4>(p);
    rules.find_scores(p, IgnoreDerivatives{});
    rules.find_probabilities(p, saved.terms);

    // dS = P ∘ (dP − Δ)
    Products::template await<1>(tangent_p, ds);
    rules.find_ds(p, ds, saved.terms);

    // dṠ = P ∘ (dṖ − Δ̇) + (Ṡ − μ) ∘ dS and Ṗ = (Ṡ − μ) ∘ P
    Products::template await<0>(tangent_ds);
    rules.find_ds(p, tangent_ds, saved.with_tangent_dots());
    WARPMAX_UNROLL
    for (int e = 0; e < p.kSize; ++e) {
      const float centred =
          fmaf(tangent_p[e], args.scale.as<float>(), -saved.tangents.row[row_of(e)].lse);
      tangent_ds[e] = fmaf(centred, ds[e], tangent_ds[e]);
      tangent_p[e] = centred * p[e];
    }
  }
};

}  // namespace warpmax::attention::tangents
