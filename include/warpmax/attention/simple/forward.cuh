// Attention forward in fp32 and fp64. A block does kSimpleValueColumns of one item's output.
#pragma once

#include "warpmax/attention/results.cuh"
#include "warpmax/attention/simple/products.cuh"
#include "warpmax/attention/tile_rules.cuh"

namespace warpmax::attention::simple {

template <class T>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ KernelArgs args) {
  extern __shared__ __align__(16) char memory[];
  Products<T>& products = *reinterpret_cast<Products<T>*>(memory);
  Work work;
  if (!find_work(args, blockIdx.x, work)) return;
  const int first_row = warp_index() * kWarpRows;
  const int first_column = blockIdx.y * kSimpleValueColumns;

  OnlineSoftmax<T> softmax;
  Fragment<T, kSimpleValueColumns> out{};
  KeyTiles<kKeys, true> key_tiles(args, work);
  for (KeyTile tile; key_tiles.next(args, tile);) {
    Fragment<T, kKeys> scores = products.with_keys(args, work, tile.key);
    const TileRules<T, kKeys, true> rules(args, work, first_row, tile);
    rules.apply(scores);
    softmax.add(args, scores).apply(out);
    rules.drop(scores);
    // Summed apart from the other tiles, which keeps the rounding error small.
    Fragment<T, kSimpleValueColumns> sums{};
    products.with_values(args, work, tile.key, first_column, scores, sums);
    WARPMAX_UNROLL
    for (int e = 0; e < out.kSize; ++e) out[e] += sums[e];
  }

  // Each block along y writes the same `lse`.
  const auto final = finish_rows(args, work, first_row, softmax);
  WARPMAX_UNROLL
  for (int e = 0; e < out.kSize; ++e) {
    const TileRow row = work.row(args, first_row + lane_row(lane_index(), row_of(e)));
    const int column = first_column + lane_column(lane_index()) + column_of(e);
    if (row.exists && column < args.value_size) {
      args.out.row<T>(work.token(row.index))[column] = weighted(final.factor[row_of(e)], out[e]);
    }
  }
}

}  // namespace warpmax::attention::simple
