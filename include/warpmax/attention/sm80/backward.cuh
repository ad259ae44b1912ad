// Attention backward with mma.sync. A block keeps dK and dV of a tile of keys in registers. Its
// warps trade a step's P and dS through shared memory, to multiply them transposed.
#pragma once

#include "warpmax/attention/tile/gradient_results.cuh"
#include "warpmax/attention/tile/gradients.cuh"
#include "warpmax/mma/shared_tile.cuh"

namespace warpmax::attention::sm80 {

using mma::kThreads;
using mma::kWarps;
using mma::SharedTile;

template <class Traits>
struct BackwardTiles {
  using T = typename Traits::T;
  static constexpr int kTokens = Traits::kRows;
  static_assert(Traits::kKeys == kTokens,
                "a warp has the same part of the queries and of the keys");
  using Tokens = SharedTile<T, kTokens, Traits::kHeadSize>;
  using Scores = SharedTile<T, kTokens, kTokens>;

  Tokens q;
  Tokens grad_out;
  Tokens k;
  Tokens v;
  Scores p;
  Scores ds;
  KeyWork item;
  QueryStep step;
  uint32_t claimed;

  // CUDA promises no order in which blocks start. So where they wait for each other, they take
  // their numbers from a counter, and any lower number is with a block that is running.
  WARPMAX_DEVICE uint32_t claim_item(const BackwardArgs& args) {
    if (args.counter == nullptr) return blockIdx.x;
    testing::delay();
    if (threadIdx.x == 0) claimed = atomicAdd(args.counter, 1);
    ptx::sync_threads();  // it is written
    return claimed;
  }

  WARPMAX_DEVICE void load_keys(const BackwardArgs& args) {
    const RowIndex<int> first = item.work.key_token(item.key);
    const int count = item.work.keys.length - item.key;
    k.load(args.k.row(first), args.k.strides.along[kQuery], count, args.head_size);
    v.load(args.v.row(first), args.v.strides.along[kQuery], count, args.value_size);
  }

  WARPMAX_DEVICE void load_rows(Tokens& tile, const View& view, int features, QueryPlace at) {
    const int query = at.tile * kTokens;
    tile.load(view.row(item.work.token({item.work.batch, at.head, query})),
              view.strides.along[kQuery], item.work.queries.length - query, features);
  }
};

template <class T, int kParts>
struct Parts {
  T part[kParts];

  WARPMAX_DEVICE const T& operator[](int number) const { return part[number]; }
};

template <int kParts, class Make>
WARPMAX_DEVICE auto for_parts(Make make) {
  static_assert(kParts <= 2);
  if constexpr (kParts == 1) {
    return Parts<decltype(make(0)), 1>{{make(0)}};
  } else {
    return Parts<decltype(make(0)), 2>{{make(0), make(1)}};
  }
}

template <class Traits>
__global__ void __launch_bounds__(kThreads, Traits::kHeadSize <= 64 && !Traits::kGeneral ? 3 : 2)
    backward_kernel(const __grid_constant__ BackwardArgs args) {
  using T = typename Traits::T;
  using Tiles = BackwardTiles<Traits>;
  using Own = OwnElements<T, typename Tiles::Scores>;
  constexpr int kTokens = Tiles::kTokens;
  // Shared memory is the limit, and a squarer part of a product takes fewer reads. So a warp has
  // two runs of 16 rows of each gradient, and of the scores where no option needs their keys
  // together.
  constexpr int kParts = 2;
  constexpr int kScoreParts = Traits::kGeneral || kTokens < 64 ? 1 : 2;
  constexpr int kSumSharing = kWarps * kParts * kWarpRows / kTokens;
  constexpr int kScoreSharing = kWarps * kScoreParts * kWarpRows / kTokens;
  constexpr int kOwnKeys = kTokens / kScoreSharing;
  using Sums = Fragment<float, Traits::kHeadSize / kSumSharing>[kParts];
  static_assert(sizeof(Tiles) <= 99 * 1024, "consumer GPUs give a block no more");
  extern __shared__ __align__(128) char memory[];
  Tiles& tiles = *reinterpret_cast<Tiles*>(memory);

  KeyWork found;
  if (!find_key_work(args, tiles.claim_item(args), found)) return;
  if (threadIdx.x == 0) {
    if (Traits::kGeneral) narrow_to_masks(args, found);
    tiles.item = found;
    tiles.step.work = found.work;
  }
  ptx::sync_threads();  // they are written
  const KeyWork& item = tiles.item;
  const uint32_t warp = warp_index();
  const int first_row = warp / kScoreSharing * kScoreParts * kWarpRows;
  const int own_key = warp % kScoreSharing * kOwnKeys;
  const int first_token = warp / kSumSharing * kParts * kWarpRows;
  const int own_column = warp % kSumSharing * (Traits::kHeadSize / kSumSharing);

  QuerySteps<kTokens, kTokens, Traits::kGeneral> queries(args, item);
  const auto load_step = [&] {
    const QueryPlace at = queries.place(args, item);
    tiles.load_rows(tiles.grad_out, args.grad.out, args.value_size, at);
    tiles.load_rows(tiles.q, args.q, args.head_size, at);
    if (fresh_thread_index() == 0) queries.describe(args, item, tiles.step);
  };
  bool has_next = queries.advance(args, item);
  if (has_next) {
    tiles.load_keys(args);
    load_step();
  }

  Sums dk = {};
  Sums dv = {};
  while (has_next) {
    ptx::await_copies();
    ptx::sync_threads();  // the step and its rows are here, and the last dS has been read
    const QueryStep& step = tiles.step;
    const auto row = [&](int part) { return first_row + part * kWarpRows; };
    const auto rules = for_parts<kScoreParts>([&](int p) {
      return TileGradients<T, kOwnKeys, kOptionsOf<Traits>>(args, step.work, row(p),
                                                            {item.key + own_key, step.tile.flags});
    });
    const auto terms = for_parts<kScoreParts>([&](int p) {
      return LaneTerms(args.short_terms_of<float>(step.rows), step.rows, row(p),
                       fresh_lane_index());
    });

    // S = Q·Kᵀ and dP = dO·Vᵀ
    Fragment<float, kOwnKeys> scores[kScoreParts] = {};
    Fragment<float, kOwnKeys> grads[kScoreParts] = {};
    multiply_keys(tiles.q, first_row, tiles.k, scores, own_key);
    // The second product runs beside the exponentials, unless the options need its registers.
    if (!Traits::kGeneral) multiply_keys(tiles.grad_out, first_row, tiles.v, grads, own_key);
    WARPMAX_UNROLL
    for (int p = 0; p < kScoreParts; ++p) {
      const auto own_ds = [&] { return Own{tiles.ds, row(p), own_key}; };
      // P = exp(options(S) − lse)
      rules[p].find_scores(scores[p], own_ds());
      rules[p].find_probabilities(scores[p], terms[p]);
      uint32_t weights[kOwnKeys / 4];
      pack_weights<T>(scores[p], weights);
      rules[p].drop(weights);
      Own{tiles.p, row(p), own_key}.store(weights);

      // dS = P ∘ (dP − Δ)
      if (Traits::kGeneral) multiply_keys(tiles.grad_out, first_row, tiles.v, grads, own_key);
      rules[p].find_ds(scores[p], grads[p], terms[p]);
      rules[p].pass_through_options(grads[p], own_ds());
      own_ds().store(grads[p]);
    }
    ptx::sync_threads();  // P and dS are written

    // dV += Pᵀ·dO and dK += dSᵀ·Q
    multiply_scores<true>(tiles.p, first_token, tiles.grad_out, own_column, dv);
    multiply_scores<true>(tiles.ds, first_token, tiles.q, own_column, dk);
    has_next = queries.advance(args, item);
    const DqOrder order(args, step, kTokens);
    const TileRows own_rows{step.rows.first + first_token, step.rows.count - first_token};
    ptx::sync_threads();  // the step and its rows have been read
    if (has_next) load_step();

    // dQ += dS·K
    Sums dq = {};
    multiply_scores<false>(tiles.ds, first_token, tiles.k, own_column, dq);
    const auto add_dq = [&](int rows) {
      WARPMAX_UNROLL
      for (int p = 0; p < kParts; ++p) {
        with_dq_rows(args, {own_rows.first, rows}, Traits::kHeadSize, p * kWarpRows, own_column,
                     [&](auto target) { target.add(dq[p]); });
      }
    };
    order.await(args, fresh_thread_index() / kLanes);
    // The usual count as a constant, so that one branch serves both parts.
    own_rows.count >= kParts* kWarpRows ? add_dq(kParts * kWarpRows) : add_dq(own_rows.count);
    order.pass(args, fresh_thread_index() / kLanes);
  }
  WARPMAX_UNROLL
  for (int p = 0; p < kParts; ++p) {
    const DkvRows rows = DkvRows::of(args, item.work, item.key + first_token + p * kWarpRows);
    store_dkv<T>(args, true, rows, own_column, dk[p]);
    store_dkv<T>(args, false, rows, own_column, dv[p]);
  }
}

}  // namespace warpmax::attention::sm80
