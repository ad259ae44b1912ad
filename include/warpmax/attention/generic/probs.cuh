// Writes the probabilities. It makes its own pass for each row's maximum and sum: another kernel's
// scores are rounded otherwise, which huge scores would show.
#pragma once

#include "warpmax/attention/generic/products.cuh"
#include "warpmax/attention/tile/online_softmax.cuh"
#include "warpmax/attention/tile/row_result.h"
#include "warpmax/attention/tile/rules.cuh"

namespace warpmax::attention::generic {

template <class T>
__global__ void __launch_bounds__(kThreads) probs_kernel(const __grid_constant__ KernelArgs args) {
  using Acc = Accumulator<T>;
  extern __shared__ __align__(128) char memory[];
  Products<T>& products = *reinterpret_cast<Products<T>*>(memory);
  Work work;
  find_work(args, blockIdx.x, work);
  const int first_row = warp_index() * kWarpRows;
  const int lane = lane_index();
  const KeyRange<int> seen = work.seen_by_any();
  const uint32_t flags = KeyTile::kCutByBand | (args.is_masked ? KeyTile::kCutByMask : 0);

  OnlineSoftmax<Acc> softmax;
  RowStats<Acc> stats[2] = {};
  WARPMAX_NO_UNROLL
  for (int pass = 0; pass < 2; ++pass) {
    for (int key = 0; key < work.keys.length; key += kKeys) {
      Fragment<Acc, kKeys> scores{};
      if (seen.overlaps(key, kKeys)) scores = products.with_keys(args, work, key);
      const TileRules<T, kKeys, kAnyOptions> rules(args, work, first_row, {key, flags});
      rules.apply(scores);
      if (pass == 0) {
        softmax.update_maxima(args, scores, [](const auto&) {});
        softmax.add_weights(args, scores);
        continue;
      }
      WARPMAX_UNROLL
      for (int e = 0; e < scores.kSize; ++e)
        scores[e] = probability_of(scores[e], stats[row_of(e)]);
      rules.drop(scores);
      WARPMAX_UNROLL
      for (int e = 0; e < scores.kSize; ++e) {
        const TileRow row = work.row(args, first_row + lane_row(lane, row_of(e)));
        const int column = key + lane_column(lane) + column_of(e);
        if (row.exists && column < work.keys.length) {
          args.probs.row<T>(row.index)[column] = static_cast<T>(scores[e]);
        }
      }
    }
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) {
      const WeightSum<Acc> total = softmax.total(args, r);
      stats[r] = {total.max, finish_row(args, work.head, total).factor};
    }
  }
}

}  // namespace warpmax::attention::generic
