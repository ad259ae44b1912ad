// Attention backward for sequences that are one tile, in one kernel. An item has all the terms of
// its gradients, so nothing is added up in global memory but a bias's gradient.
//
// An item is one key head of a run of sequences. A run is longer than one where the batch shares
// that gradient, which the item then sums before it adds to it.
#pragma once

#include "warpmax/attention/short/seat.cuh"
#include "warpmax/attention/tile/gradients.cuh"
#include "warpmax/attention/tile/row_terms.cuh"

namespace warpmax::attention::short_sequences {

inline constexpr int kKeysAtOnce = 32;  // registers hold no more beside dK and dV

template <class T, int kSize>
struct BackwardTiles {
  Tile<T, kSize> q;
  Tile<T, kSize> grad_out;
  Tile<T, kSize> k;
  Tile<T, kSize> v;
  Tile<T, kShortTokens> p;  // a row for each of the block's, and a column for each key of its item
  Tile<T, kShortTokens> ds;
  float dbias[kShortTokens / 2][kThreads];  // each thread's elements of a fragment

  // P and dS of the warp's rows.
  WARPMAX_DEVICE void find_weights(const BackwardArgs& args, const Seat& seat, const Work& work,
                                   const LaneTerms<ShortTerms<float>>& terms) {
    using Own = OwnElements<T, Tile<T, kShortTokens>>;
    WARPMAX_NO_UNROLL
    for (int key = 0; key < work.keys.length; key += kKeysAtOnce) {
      const TileGradients<T, kKeysAtOnce, kAnyOptions, kKeysAtOnce> rules(
          args, work, seat.first_row, KeyTile::of(args, work, key, kKeysAtOnce));
      const Own own_ds{ds, seat.row(), key, lane_index()};
      // P = exp(options(Q·Kᵀ) − lse)
      auto scores = seat.dot<kKeysAtOnce>(work, q, k, key);
      rules.find_scores(scores, own_ds);
      rules.find_probabilities(scores, terms);
      uint32_t weights[kKeysAtOnce / 4];
      pack_weights<T>(scores, weights);
      rules.drop(weights);
      Own{p, seat.row(), key, lane_index()}.store(weights);

      // dS = P ∘ (dO·Vᵀ − Δ)
      auto grads = seat.dot<kKeysAtOnce>(work, grad_out, v, key);
      rules.find_ds(scores, grads, terms);
      if (args.run_sequences > 1) {
        WARPMAX_UNROLL
        for (int e = 0; e < grads.kSize; ++e) dbias[key / 2 + e][threadIdx.x] += grads[e];
        rules.pass_through_transform(grads, own_ds);
      } else {
        rules.pass_through_options(grads, own_ds);
      }
      own_ds.store(grads);
    }
  }

  // dQ = dS·K
  WARPMAX_DEVICE void store_dq(const BackwardArgs& args, const Seat& seat, const Work& work) const {
    Fragment<float, kSize> dq[1] = {};
    WARPMAX_NO_UNROLL
    for (int key = 0; key < work.keys.length; key += 16) {
      uint32_t weights[1][4];
      ds.read_down(lane_index(), seat.row(), key, weights[0]);
      mma::multiply_values(weights, k, dq, seat.item_row + key, lane_index());
    }
    const float scale = args.dq_dk_scale.as<float>();
    seat.queries(work, args.grad.q).store<T>(dq[0], {{scale, scale}}, args.head_size);
  }

  // dV += Pᵀ·dO and dK += dSᵀ·Q, for the warp's keys.
  WARPMAX_DEVICE void add_dkv(const Seat& seat, const Work& work, Fragment<float, kSize> (&dk)[1],
                              Fragment<float, kSize> (&dv)[1]) const {
    WARPMAX_NO_UNROLL
    for (int row = seat.item_row; row < seat.item_row + work.queries.length; row += 16) {
      uint32_t weights[1][4];
      p.template read_across<true>(lane_index(), row, seat.first_row, weights[0]);
      mma::multiply_values(weights, grad_out, dv, row, lane_index());
      ds.template read_across<true>(lane_index(), row, seat.first_row, weights[0]);
      mma::multiply_values(weights, q, dk, row, lane_index());
    }
  }

  WARPMAX_DEVICE void add_dbias(const BackwardArgs& args, const Seat& seat,
                                const Work& work) const {
    Fragment<float, kShortTokens> sums;
    WARPMAX_UNROLL
    for (int e = 0; e < sums.kSize; ++e) sums[e] = dbias[e][threadIdx.x];
    add_bias_gradient(args, work, seat.first_row, 0, sums);
  }
};

// Every warp of the block takes every barrier, whether or not it has work.
template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, kSize == 32   ? 4
                                            : kSize == 64 ? 3
                                                          : 2)
    backward_kernel(const __grid_constant__ BackwardArgs args) {
  static_assert(sizeof(BackwardTiles<T, kSize>) <= 99 * 1024, "consumer GPUs give a block no more");
  extern __shared__ __align__(128) char memory[];
  auto& tiles = *reinterpret_cast<BackwardTiles<T, kSize>*>(memory);
  const Seat seat(args);
  const bool has_item = seat.item < args.key_order.items();
  const TileIndex index = args.key_order.plane(has_item ? seat.item : 0);
  const int group = args.heads_per_key_head.value();
  if (args.run_sequences > 1) {
    for (auto& elements : tiles.dbias) elements[threadIdx.x] = 0;
  }

  Work work;
  for (int number = 0; number < args.run_sequences; ++number) {
    const int batch = index.batch * args.run_sequences + number;
    const bool exists = has_item && batch < args.size[kBatch];
    if (number == 0) start_sequence(args, batch, work);  // a run is dense
    work.batch = exists ? batch : 0;
    const bool has_queries = exists && seat.first_row < work.queries.length;
    const bool has_keys = exists && seat.first_row < work.keys.length;
    Fragment<float, kSize> dk[1] = {};
    Fragment<float, kSize> dv[1] = {};
    for (int member = 0; member < group; ++member) {
      set_query_tile(args, index.head * group + member, 0, work);
      if (number + member > 0) ptx::sync_threads();  // the last tiles have been read
      if (has_keys && member == 0) {
        seat.load(seat.keys(work, args.k), args.head_size, tiles.k);
        seat.load(seat.keys(work, args.v), args.value_size, tiles.v);
      }
      LaneTerms<ShortTerms<float>> terms;
      if (has_queries) {
        seat.load(seat.queries(work, args.q), args.head_size, tiles.q);
        seat.load(seat.queries(work, args.grad.out), args.value_size, tiles.grad_out);
        terms = share_terms(find_row_terms<T, smaller(kSize / 32, 2)>(args, work, seat.first_row));
      }
      ptx::await_copies();
      ptx::sync_threads();  // every warp's tokens are here, and the rows' terms are written
      if (has_queries) tiles.find_weights(args, seat, work, terms);
      ptx::sync_threads();  // P and dS are written
      if (has_queries) tiles.store_dq(args, seat, work);
      if (has_keys) tiles.add_dkv(seat, work, dk, dv);
    }
    if (!has_keys) continue;
    // The seat is found again, or the results' addresses would hold registers through the loops.
    const Seat again(args);
    const float scales[2] = {args.dkv_scale(true), args.dkv_scale(false)};
    again.keys(work, args.grad.k).store<T>(dk[0], {{scales[0], scales[0]}}, args.head_size);
    again.keys(work, args.grad.v).store<T>(dv[0], {{scales[1], scales[1]}}, args.value_size);
  }
  if (has_item && args.run_sequences > 1) tiles.add_dbias(args, Seat(args), work);
}

}  // namespace warpmax::attention::short_sequences
