// Attention forward in fp32 and fp64. A block does kGenericValueColumns of one item's output.
#pragma once

#include "warpmax/attention/generic/products.cuh"
#include "warpmax/attention/tile/results.cuh"
#include "warpmax/attention/tile/rules.cuh"

namespace warpmax::attention::generic {

template <class T, class Args = KernelArgs>
__global__ void __launch_bounds__(kThreads) forward_kernel(const __grid_constant__ Args args) {
  extern __shared__ __align__(128) char memory[];
  Products<T>& products = *reinterpret_cast<Products<T>*>(memory);
  if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) args.dropout.copy_seed();
  Work work;
  if (!find_work(args, blockIdx.x, work)) return;
  const int first_row = warp_index() * kWarpRows;
  const int first_column = blockIdx.y * kGenericValueColumns;

  OnlineSoftmax<T> softmax;
  Fragment<double, kGenericValueColumns> out{};
  KeyTiles<kKeys, true> key_tiles(args, work);
  for (KeyTile tile; key_tiles.next(args, work, tile);) {
    // S = options(Q·Kᵀ)
    Fragment<T, kKeys> scores = products.with_keys(args, work, tile.key);
    const TileRules<T, kKeys, kAnyOptions> rules(args, work, first_row, tile);
    rules.apply(scores);
    // m = max(m, max S), P = exp(S − m) and l += sum P
    softmax.update_maxima(args, scores, [&](const auto& factors) { factors.apply(out); });
    softmax.add_weights(args, scores);
    // O += P·V
    rules.drop(scores);
    products.add_weighted(scores, key_tokens(args, args.v, args.value_size, work, tile.key),
                          first_column, out);
  }

  // Each block along y writes the same `lse`.
  const auto final = finish_rows(args, work, first_row, softmax);
  Tokens::queries(args.out, args.value_size, work).store<T>(first_column, out, final);
}

}  // namespace warpmax::attention::generic
