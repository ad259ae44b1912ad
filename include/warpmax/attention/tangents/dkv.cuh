// The tangents of dK and dV. A block keeps those of a tile of keys in registers, and its warps
// trade a step's Ṗ, dS and dṠ through shared memory, to multiply them transposed.
#pragma once

#include "warpmax/attention/tangents/tile_gradients.cuh"
#include "warpmax/attention/tile/gradient_results.cuh"

namespace warpmax::attention::tangents {

template <class Traits, class Products>
struct DkvBlock {
  static constexpr int kTokens = Traits::kRows;
  static_assert(Traits::kKeys == kTokens,
                "a warp has the same part of the queries and of the keys");
  static constexpr int kRowWarps = kTokens / kWarpRows;
  static constexpr int kSharing = Products::sharing(Traits::kHeadSize);
  static constexpr int kThreads = kRowWarps * kSharing * kLanes;
  using Scores = mma::SharedTile<typename Traits::T, kTokens, kTokens>;

  Keys<Traits> keys;
  QueriesAndGrads<Traits> rows[2];
  Scores tangent_p;
  Scores ds;
  Scores tangent_ds;
  KeyWork item;
  QueryStep steps[2];

  // Starts to fill a slot with the next step, if there is one.
  template <class Steps>
  WARPMAX_DEVICE bool load_next(const TangentArgs& args, Steps& queries, int slot) {
    if (!queries.advance(args, item)) return false;
    const QueryPlace at = queries.place(args, item);
    const int query = at.tile * kTokens;
    rows[slot].template load<kThreads>(args, item.work.token({item.work.batch, at.head, query}),
                                       item.work.queries.length - query);
    if (fresh_thread_index() == 0) queries.describe(args, item, steps[slot]);
    return true;
  }
};

template <class Traits, class Products>
__global__ void __launch_bounds__(DkvBlock<Traits, Products>::kThreads, 1)
    dkv_kernel(const __grid_constant__ TangentArgs args) {
  using T = typename Traits::T;
  using Block = DkvBlock<Traits, Products>;
  using Own = OwnElements<T, typename Block::Scores>;
  constexpr int kOwnKeys = Block::kTokens / Block::kSharing;
  constexpr int kOwnColumns = Traits::kHeadSize / Block::kSharing;
  using Step = StepGradients<Traits, Products, kOwnKeys>;
  extern __shared__ __align__(1024) char memory[];
  Block& block = *reinterpret_cast<Block*>(memory);

  KeyWork found;
  if (!find_key_work(args, blockIdx.x, found)) return;
  if (threadIdx.x == 0) {
    block.item = found;
    for (QueryStep& step : block.steps) step.work = found.work;
  }
  ptx::sync_threads();  // they are written
  const KeyWork& item = block.item;
  const uint32_t warp = warp_index();
  const int first_token = warp % Block::kRowWarps * kWarpRows;
  const int own_key = warp / Block::kRowWarps % Block::kSharing * kOwnKeys;
  const int own_column = warp / Block::kRowWarps % Block::kSharing * kOwnColumns;

  QuerySteps<Block::kTokens, Block::kTokens, Traits::kGeneral> queries(args, item);
  bool has_next = block.load_next(args, queries, 0);
  if (has_next) block.keys.template load<Block::kThreads>(args, item.work, item.key);
  Fragment<float, kOwnColumns> tangent_dk = {};
  Fragment<float, kOwnColumns> tangent_dv = {};

  for (int slot = 0; has_next; slot ^= 1) {
    ptx::await_copies();
    Products::publish();
    ptx::sync_threads();  // this step is here, and the last one and its scores have been read
    const QueriesAndGrads<Traits>& rows = block.rows[slot];
    const QueryStep& place = block.steps[slot];
    Step step;
    step.start(rows, first_token, block.keys, own_key);
    const SavedRows saved(args, place.rows, first_token);
    has_next = block.load_next(args, queries, slot ^ 1);
    const typename Step::Rules rules(args, place.work, first_token,
                                     {item.key + own_key, place.tile.flags});
    step.finish(args, rules, saved);

    rules.drop(step.tangent_p);
    Own{block.tangent_p, first_token, own_key}.store(step.tangent_p);
    Own{block.ds, first_token, own_key}.store(step.ds);
    Own{block.tangent_ds, first_token, own_key}.store(step.tangent_ds);
    Products::publish();
    ptx::sync_threads();  // they are written

    // dV̇ += Ṗᵀ·dO and dK̇ += dSᵀ·Q̇ + dṠᵀ·Q
    const auto add = [&](const auto& scores, const auto& tokens, auto& sums) {
      Products::start_transposed_sum(scores, first_token, tokens, own_column, sums);
    };
    add(block.tangent_p, rows.grad_out, tangent_dv);
    add(block.ds, rows.tangent_q, tangent_dk);
    add(block.tangent_ds, rows.q, tangent_dk);
    Products::template await<0>(tangent_dk, tangent_dv);
  }
  const DkvRows keys = DkvRows::of(args, item.work, item.key + first_token);
  store_dkv<T>(args, true, keys, own_column, tangent_dk);
  store_dkv<T>(args, false, keys, own_column, tangent_dv);
}

}  // namespace warpmax::attention::tangents
