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
  using Sums = Fragment<float, kSize>[1];
  using Corrections = mma::Corrections<T, kSize, 1>;
  // In fp32, shared memory has no room for a run's sums.
  static constexpr bool kHasRuns = sizeof(T) == 2;

  Tile<T, kSize> q;
  Tile<T, kSize> grad_out;
  Tile<T, kSize> k;
  Tile<T, kSize> v;
  Tile<T, kShortTokens> p;  // a row for each of the block's, and a column for each key of its item
  Tile<T, kShortTokens> ds;
  float dbias[kHasRuns ? kShortTokens / 2 : 1][kThreads];  // each thread's elements of a fragment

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
      auto scores = seat.dot<kKeysAtOnce>(work, q, k, key, args.head_size);
      rules.find_scores(scores, own_ds);
      rules.find_probabilities(scores, terms);
      mma::Weights<T, kKeysAtOnce> weights;
      pack_weights<T>(scores, weights);
      rules.drop(weights);
      Own{p, seat.row(), key, lane_index()}.store(weights);

      // dS = P ∘ (dO·Vᵀ − Δ)
      auto grads = seat.dot<kKeysAtOnce>(work, grad_out, v, key, args.value_size);
      rules.find_ds(scores, grads, terms);
      if (kHasRuns && args.run_sequences > 1) {
        WARPMAX_UNROLL
        for (int e = 0; e < grads.kSize; ++e) dbias[key / 2 + e][threadIdx.x] += grads[e];
        rules.pass_through_transform(grads, own_ds);
      } else {
        rules.pass_through_options(grads, own_ds);
      }
      own_ds.store(grads);
    }
  }

  // sums += weights * the 16 tokens from `row` on.
  static WARPMAX_DEVICE void add_run(const mma::Operand<T>& weights, const Tile<T, kSize>& tokens,
                                     int row, Sums& sums, Corrections& corrections,
                                     mma::Extent extent) {
    mma::multiply_run(
        [&](int) { return weights; },
        [&](int d) { return mma::along_tokens<mma::Side::kRight>(tokens, lane_index(), row, d); },
        sums, corrections, extent);
  }

  // dQ = dS·K
  WARPMAX_DEVICE void store_dq(const BackwardArgs& args, const Seat& seat, const Work& work) const {
    Sums dq = {};
    Corrections corrections;
    WARPMAX_NO_UNROLL
    for (int key = 0; key < work.keys.length; key += 16) {
      add_run(mma::along_keys(ds, lane_index(), seat.row(), key), k, seat.item_row + key, dq,
              corrections, {.columns = args.head_size});
    }
    corrections.add_to(dq);
    const float scale = args.dq_dk_scale.as<float>();
    seat.queries(work, args.grad.q).store<T>(dq[0], {{scale, scale}}, args.head_size);
  }

  // dV += Pᵀ·dO and dK += dSᵀ·Q, for the warp's keys.
  WARPMAX_DEVICE void add_dkv(const BackwardArgs& args, const Seat& seat, const Work& work,
                              Sums& dk, Sums& dv) const {
    Corrections of_dk;
    Corrections of_dv;
    const int features = larger(args.head_size, args.value_size);
    WARPMAX_NO_UNROLL
    for (int row = seat.item_row; row < seat.item_row + work.queries.length; row += 16) {
      const auto transposed = [&](const Tile<T, kShortTokens>& scores) {
        return mma::along_tokens<mma::Side::kLeft>(scores, lane_index(), row, seat.first_row);
      };
      add_run(transposed(p), grad_out, row, dv, of_dv, {.columns = features});
      add_run(transposed(ds), q, row, dk, of_dk, {.columns = features});
    }
    of_dk.add_to(dk);
    of_dv.add_to(dv);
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
__global__ void __launch_bounds__(kThreads, kSize * sizeof(T) == 64    ? 4
                                            : kSize * sizeof(T) == 128 ? 3
                                                                       : 2)
    backward_kernel(const __grid_constant__ BackwardArgs args) {
  static_assert(sizeof(BackwardTiles<T, kSize>) <= 99 * 1024, "consumer GPUs give a block no more");
  extern __shared__ __align__(128) char memory[];
  auto& tiles = *reinterpret_cast<BackwardTiles<T, kSize>*>(memory);
  const Seat seat(args);
  const bool has_item = seat.item < args.key_order.items();
  const TileIndex index = args.key_order.plane(has_item ? seat.item : 0);
  const int group = args.heads_per_key_head.value();
  const int run_sequences = tiles.kHasRuns ? args.run_sequences : 1;
  if (run_sequences > 1) {
    for (auto& elements : tiles.dbias) elements[threadIdx.x] = 0;
  }

  Work work;
  for (int number = 0; number < run_sequences; ++number) {
    const int batch = index.batch * run_sequences + number;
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
        terms = share_terms(
            find_row_terms<T, smaller<int>(kSize * sizeof(T) / 64, 2)>(args, work, seat.first_row));
      }
      ptx::await_copies();
      ptx::sync_threads();  // every warp's tokens are here, and the rows' terms are written
      if (has_queries) tiles.find_weights(args, seat, work, terms);
      ptx::sync_threads();  // P and dS are written
      if (has_queries) tiles.store_dq(args, seat, work);
      if (has_keys) tiles.add_dkv(args, seat, work, dk, dv);
    }
    if (!has_keys) continue;
    // The seat is found again, or the results' addresses would hold registers through the loops.
    const Seat again(args);
    const float scales[2] = {args.dkv_scale(true), args.dkv_scale(false)};
    again.keys(work, args.grad.k).store<T>(dk[0], {{scales[0], scales[0]}}, args.head_size);
    again.keys(work, args.grad.v).store<T>(dv[0], {{scales[1], scales[1]}}, args.value_size);
  }
  if (has_item && run_sequences > 1) tiles.add_dbias(args, Seat(args), work);
}

}  // namespace warpmax::attention::short_sequences
