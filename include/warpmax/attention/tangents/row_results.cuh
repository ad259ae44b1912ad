// Writing one warp's 16 rows of the results and their tangents, and what the later kernels need.
#pragma once

#include "warpmax/attention/plan/tangents.h"
#include "warpmax/attention/tangents/tile_weights.cuh"
#include "warpmax/attention/tile/results.cuh"

namespace warpmax::attention::tangents {

// Δ and its tangent come from the unrounded O and Ȯ. The whole quad calls this for its row `r`.
template <class T, int kSize>
WARPMAX_DEVICE float2 dots_with_grad_out(const TangentArgs& args, RowIndex<int> token, int r,
                                         const Fragment<float, kSize>& out,
                                         const Fragment<float, kSize>& tangent_out) {
  const T* grads = args.grad.out.row<T>(token) + lane_column(fresh_lane_index());
  float2 dots{};
  WARPMAX_UNROLL
  for (int e = 2 * r; e < out.kSize; e += 4) {
    const uint32_t pair = ptx::load_or_zero(
        column_of(e) < args.value_size, reinterpret_cast<const uint32_t*>(grads + column_of(e)));
    WARPMAX_UNROLL
    for (int i = 0; i < 2; ++i) {
      dots.x = fmaf(out[e + i], ptx::unpack<T>(pair, i), dots.x);
      dots.y = fmaf(tangent_out[e + i], ptx::unpack<T>(pair, i), dots.y);
    }
  }
  return {quad_sum(dots.x), quad_sum(dots.y)};
}

WARPMAX_DEVICE void write_terms(const TangentArgs& args, const Work& work, RowIndex<int> row,
                                WeightSum<float> total, float dot, RowTangents tangents) {
  const RowIndex<int> token = work.token(row);
  if (args.grad.lse) dot -= *args.grad.lse.row<float>(token);
  const auto terms =
      total.sum == 0 ? RowTerms<float>{} : RowTerms<float>{total.max, logf(total.sum), dot};
  const TileRows rows = args.rows_of(work);
  args.terms_of<float>(rows)[row.query - work.first_query] = terms;
  args.row_tangents_of(rows)[row.query - work.first_query] = tangents;
  if (!args.grad.sink) return;
  // A sink is a score whose dP and tangents are 0.
  *args.grad.sink.row<float>(token) =
      weighted(terms.probability(args.sink_of<float>(row.head)), tangents.lse * dot - tangents.dot);
}

// O = O / l and Ȯ = Ȯ / l − μ·O
template <class T, int kSize>
WARPMAX_DEVICE void finish_and_store(const TangentArgs& args, const Work& work, int first_row,
                                     const OnlineSoftmax<T>& softmax, const TangentSums<T>& sums,
                                     Fragment<float, kSize>& out,
                                     Fragment<float, kSize>& tangent_out) {
  const int lane = fresh_lane_index();
  WARPMAX_UNROLL
  for (int r = 0; r < 2; ++r) {
    const TileRow row = work.row(args, first_row + lane_row(lane, r));
    const RowIndex<int> token = work.token(row.index);
    const WeightSum<float> keys = softmax.total(args, r);
    const RowResult<float> result = finish_row(args, row.index.head, keys);
    const WeightSum<float> total = result.with_sink;
    const float inverse_sum = probability_of(keys.max, {total.max, inverse_of_sum(total.sum)});
    const float tangent_lse = weighted(inverse_sum, quad_sum(sums.exact[r]));
    const float shift = weighted(inverse_sum, quad_sum(sums.rounded[r]));
    WARPMAX_UNROLL
    for (int e = 0; e < out.kSize; ++e) {
      if (row_of(e) != r) continue;
      tangent_out[e] = weighted(result.factor, fmaf(-shift, out[e], tangent_out[e]));
      out[e] = weighted(result.factor, out[e]);
    }

    float2 dots{};
    if (args.grad.out) dots = dots_with_grad_out<T>(args, token, r, out, tangent_out);
    if (!row.exists || lane % 4 != 0) continue;
    result.write_lse(args, token);
    if (args.tangent.lse) *args.tangent.lse.row<float>(token) = tangent_lse;
    if (args.grad.out) write_terms(args, work, row.index, total, dots.x, {tangent_lse, dots.y});
  }
  store_fragment<T>(out, {}, args.value_size, query_rows<T>(args, args.out, work, first_row));
  store_fragment<T>(tangent_out, {}, args.value_size,
                    query_rows<T>(args, args.tangent.out, work, first_row));
}

}  // namespace warpmax::attention::tangents
