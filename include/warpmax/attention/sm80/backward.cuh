// Attention backward with mma.sync. A block keeps the gradients of a tile of keys and values in
// registers. Its warps trade a step's scores through shared memory, to multiply them transposed.
#pragma once

#include "warpmax/attention/backward/results.cuh"
#include "warpmax/attention/backward/tile_gradients.cuh"
#include "warpmax/attention/sm80/shared_tile.cuh"

namespace warpmax::attention::sm80 {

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
  Scores weights;
  Scores score_grads;
  KeyWork item;
  QueryStep steps[2];

  WARPMAX_DEVICE void load_keys(const BackwardArgs& args) {
    const RowIndex<int> first = item.work.key_token(item.key);
    const int count = item.work.keys.length - item.key;
    k.load(args.k.row(first), args.k.strides.along[kQuery], count, args.head_size);
    v.load(args.v.row(first), args.v.strides.along[kQuery], count, args.value_size);
  }

  WARPMAX_DEVICE void load_rows(Tokens& tile, const View& view, int features, int head, int query) {
    tile.load(view.row(item.work.token({item.work.batch, head, query})), view.strides.along[kQuery],
              item.work.queries.length - query, features);
  }
};

template <class Traits>
__global__ void __launch_bounds__(kThreads, 2)
    backward_kernel(const __grid_constant__ BackwardArgs args) {
  using T = typename Traits::T;
  using Tiles = BackwardTiles<Traits>;
  using Own = OwnElements<T, typename Tiles::Scores>;
  constexpr int kTokens = Tiles::kTokens;
  // Warps that share 16 tokens split their scores' keys, and their gradients' columns.
  constexpr int kSharing = kWarps * kWarpRows / kTokens;
  constexpr int kOwnKeys = kTokens / kSharing;
  constexpr int kOwnColumns = Traits::kHeadSize / kSharing;
  static_assert(sizeof(Tiles) <= 99 * 1024, "consumer GPUs give a block no more");
  extern __shared__ __align__(128) char memory[];
  Tiles& tiles = *reinterpret_cast<Tiles*>(memory);

  KeyWork found;
  if (!find_key_work(args, blockIdx.x, found)) return;
  if (threadIdx.x == 0) {
    tiles.item = found;
    tiles.steps[0].work = tiles.steps[1].work = found.work;
  }
  __syncthreads();  // they are written
  const KeyWork& item = tiles.item;
  const int warp = warp_index();
  const int first_token = warp / kSharing * kWarpRows;
  const int own_key = warp % kSharing * kOwnKeys;
  const int own_column = warp % kSharing * kOwnColumns;

  QuerySteps<kTokens, kTokens, Traits::kGeneral> queries(args, item);
  const auto load_queries = [&](QueryStep& step) {
    tiles.load_rows(tiles.q, args.q, args.head_size, queries.head(), queries.first_query());
    if (threadIdx.x == 0) queries.describe(args, item, step);
  };
  const auto load_grad_out = [&] {
    tiles.load_rows(tiles.grad_out, args.grad.out, args.value_size, queries.head(),
                    queries.first_query());
  };
  bool has_next = queries.advance(args, item);
  if (has_next) {
    tiles.load_keys(args);
    load_grad_out();
    load_queries(tiles.steps[0]);
  }

  Fragment<float, kOwnColumns> grad_k{};
  Fragment<float, kOwnColumns> grad_v{};
  for (int parity = 0; has_next; parity ^= 1) {
    ptx::await_copies();
    __syncthreads();  // the step and its rows are here, and the last scores have been read
    const QueryStep& step = tiles.steps[parity];
    const TileGradients<T, kOwnKeys, Traits::kGeneral> rules(
        args, step.work, step.slot, first_token, {item.key + own_key, step.flags});
    const auto own_grads = [&] { return Own{tiles.score_grads, first_token, own_key}; };
    Fragment<float, kOwnKeys> scores[1] = {};
    multiply_keys(tiles.q, first_token, tiles.k, scores, own_key);
    rules.find_scores(scores[0], own_grads());
    rules.find_probabilities(scores[0]);
    rules.store_kept(scores[0], Own{tiles.weights, first_token, own_key});

    Fragment<float, kOwnKeys> grads[1] = {};
    multiply_keys(tiles.grad_out, first_token, tiles.v, grads, own_key);
    rules.find_score_gradients(scores[0], grads[0]);
    rules.pass_through_options(grads[0], own_grads());
    own_grads().store(grads[0]);
    __syncthreads();  // all the scores are written

    multiply_scores<true>(tiles.weights, first_token, tiles.grad_out, own_column, grad_v);
    multiply_scores<true>(tiles.score_grads, first_token, tiles.q, own_column, grad_k);
    has_next = queries.advance(args, item);
    __syncthreads();  // the rows have been read
    if (has_next) {
      load_grad_out();
      load_queries(tiles.steps[parity ^ 1]);
    }

    const Turn turn(args, step, warp);
    turn.await();
    WARPMAX_NO_UNROLL
    for (int column = own_column; column < own_column + kOwnColumns; column += 64) {
      Fragment<float, 64> grad_q{};
      multiply_scores<false>(tiles.score_grads, first_token, tiles.k, column, grad_q);
      QuerySums(args, step.slot, Traits::kHeadSize, first_token, column).add(grad_q);
    }
    turn.pass(item.key / kTokens);
  }
  store_key_gradients<T>(args, item, first_token, own_column, grad_k, grad_v);
}

}  // namespace warpmax::attention::sm80
