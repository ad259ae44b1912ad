// Attention forward for sequences whose keys are one tile. It is bound by memory, whose latency the
// many blocks of a multiprocessor hide for each other.
#pragma once

#include "warpmax/attention/short/seat.cuh"
#include "warpmax/attention/tile/rules.cuh"

namespace warpmax::attention::short_sequences {

template <class T, int kSize>
struct ForwardTiles {
  Tile<T, kSize> q;
  Tile<T, kSize> k;
  Tile<T, kSize> v;
};

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, kSize <= 64 ? 6 : 4)
    forward_kernel(const __grid_constant__ KernelArgs args) {
  extern __shared__ __align__(128) char memory[];
  auto& tiles = *reinterpret_cast<ForwardTiles<T, kSize>*>(memory);
  if (blockIdx.x == 0 && threadIdx.x == 0) args.dropout.copy_seed();
  const Seat seat(args);
  Work work;
  const bool exists = seat.item < args.order.items();
  if (exists) {
    const TileIndex index =
        args.order.has_one_tile() ? args.order.plane(seat.item) : args.order[seat.item];
    start_sequence(args, index.batch, work);
    set_query_tile(args, index.head, index.tile, work);
    seat.load(seat.queries(work, args.q), args.head_size, tiles.q);
    seat.load(seat.keys(work, args.k), args.head_size, tiles.k);
    seat.load(seat.keys(work, args.v), args.value_size, tiles.v);
  }
  ptx::await_copies();
  ptx::sync_threads();  // every warp's keys are here
  if (!exists || work.first_query + seat.first_row > work.last_query) return;

  // S = options(Q·Kᵀ)
  auto scores = seat.dot<kShortTokens>(work, tiles.q, tiles.k, 0);
  const TileRules<T, kShortTokens, kAnyOptions, 32> rules(args, work, seat.first_row,
                                                          KeyTile::of(args, work, 0, kShortTokens));
  rules.apply(scores);

  // m = max S, P = exp(S − m) and l = sum P
  OnlineSoftmax<T> softmax;
  softmax.update_maxima(args, scores, [](const auto&) {});
  softmax.add_weights(args, scores);
  uint32_t weights[kShortTokens / 4];
  pack_weights<T>(scores, weights);
  rules.drop(weights);

  // O = P·V / l
  Fragment<float, kSize> out[1] = {};
  WARPMAX_UNROLL
  for (int key = 0; key < kShortTokens; key += 16) {
    const uint32_t* own = weights + key / 4;
    const uint32_t run[1][4] = {{own[0], own[1], own[2], own[3]}};
    if (key < work.keys.length)
      mma::multiply_values(run, tiles.v, out, seat.item_row + key, lane_index());
  }
  const RowFactors<float> final = finish_rows(args, work, seat.first_row, softmax);
  seat.queries(work, args.out).store<T>(out[0], final, args.value_size);
}

}  // namespace warpmax::attention::short_sequences
