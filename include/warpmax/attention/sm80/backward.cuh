// Attention backward with mma.sync. A block keeps dK and dV of a tile of keys in registers. Its
// warps trade a step's P and dS through shared memory, to multiply them transposed.
#pragma once

#include "warpmax/attention/sm80/partner.cuh"
#include "warpmax/attention/tile/gradient_results.cuh"
#include "warpmax/attention/tile/gradients.cuh"
#include "warpmax/attention/tile/long_sums.cuh"
#include "warpmax/mma/products.cuh"

namespace warpmax::attention::sm80 {

using mma::SharedTile;

template <class Traits>
struct BackwardTiles {
  using T = typename Traits::T;
  static constexpr int kTokens = Traits::kRows;
  static_assert(Traits::kKeys == kTokens,
                "a warp has the same part of the queries and of the keys");
  static constexpr int kBlocks = blocks_sharing_features(Traits::kHeadSize, kTokens);
  static constexpr bool kHasPartner = kBlocks > 1;
  static constexpr int kSize = Traits::kHeadSize / kBlocks;  // this block's features
  using Tokens = SharedTile<T, kTokens, kSize>;
  using Scores = SharedTile<T, kTokens, kTokens>;

  static constexpr BackwardBlock kBlock =
      backward_block(sizeof(T) == 4, Traits::kHeadSize, kTokens);
  static constexpr int kWarps = kBlock.warps;
  static constexpr int kThreads = kWarps * kLanes;
  // A small tile has too few squares of 16 scores for all warps. Several then share each square,
  // and sum a part of its features each.
  static constexpr int kScoreWarps = smaller(kWarps, kTokens / kWarpRows * kTokens / kWarpRows);
  static constexpr int kFeatureSharing = kWarps / kScoreWarps;
  using OtherBlock = Partner<kWarps, kTokens * kTokens / (kWarps * kWarpRows)>;

  // Splitting fp32 takes more instructions than all else. So where there is room, K and V are split
  // once for all steps.
  static constexpr bool kSplitsKeys = sizeof(T) == 4 && (kSize == 32 || kBlock.resident == 1);
  using Keys = std::conditional_t<kSplitsKeys, mma::SplitTile<kTokens, kSize>, Tokens>;

  Tokens q;
  Tokens grad_out;
  Keys k;
  Keys v;
  Scores p;
  Scores ds;
  [[no_unique_address]] std::conditional_t<kHasPartner, OtherBlock, NoPartner> partner;
  KeyWork item;
  QueryStep step;
  uint32_t claimed;
  float handover[kFeatureSharing > 1 ? (kWarps - kScoreWarps) * 2 * 8 * kLanes : 1];

  static WARPMAX_DEVICE int rank() { return blockIdx.x % kBlocks; }
  static WARPMAX_DEVICE int first_feature() { return rank() * kSize; }

  // Which of a query tile's flags orders this warp's additions. Partners have more warps than there
  // are flags, so each block has one.
  static WARPMAX_DEVICE int dq_part() {
    return kHasPartner ? rank() : fresh_thread_index() / kLanes;
  }

  // This block's share of a head's features.
  static WARPMAX_DEVICE int own(int features) {
    return kHasPartner ? smaller(features - first_feature(), kSize) : features;
  }

  // CUDA promises no order in which blocks start. So where they wait for each other, they take
  // their numbers from a counter, and any lower number is with a block that is running.
  WARPMAX_DEVICE uint32_t claim_item(const BackwardArgs& args) {
    if constexpr (kHasPartner) partner.meet();
    if (args.counter == nullptr) return blockIdx.x / kBlocks;
    testing::delay();
    if constexpr (kHasPartner) {
      if (threadIdx.x == 0) claimed = partner.claim(args.counter);
    } else {
      if (threadIdx.x == 0) claimed = atomicAdd(args.counter, 1);
    }
    ptx::sync_threads();  // it is written
    return claimed;
  }

  static WARPMAX_DEVICE void load(Tokens& tile, const View& view, RowIndex<int> first, int count,
                                  int features) {
    tile.template load<kThreads>(view.row(first) + first_feature() * sizeof(T),
                                 view.strides.along[kQuery], count, own(features));
  }

  WARPMAX_DEVICE void load_keys(const BackwardArgs& args) {
    const RowIndex<int> first = item.work.key_token(item.key);
    const int count = item.work.keys.length - item.key;
    load(k, args.k, first, count, args.head_size);
    load(v, args.v, first, count, args.value_size);
  }

  // The first step's barrier comes before any use of them.
  WARPMAX_DEVICE void split_keys() {
    ptx::await_copies();
    ptx::sync_threads();  // they are here
    k.template split<kThreads>();
    v.template split<kThreads>();
  }

  WARPMAX_DEVICE void load_rows(Tokens& tile, const View& view, int features, QueryPlace at) {
    const int query = at.tile * kTokens;
    load(tile, view, item.work.token({item.work.batch, at.head, query}),
         item.work.queries.length - query, features);
  }

  // Afterwards the first kScoreWarps have the whole sums. They have read them by the step's next
  // barrier.
  WARPMAX_DEVICE void add_up_features(int warp, Fragment<float, 16>& scores,
                                      Fragment<float, 16>& grads) {
    const auto for_each_sum = [&](int giver, auto visit) {
      float* first = handover + (giver - kScoreWarps) * 2 * 8 * kLanes + fresh_lane_index();
      WARPMAX_UNROLL
      for (int e = 0; e < 8; ++e) {
        visit(scores[e], first[e * kLanes]);
        visit(grads[e], first[(8 + e) * kLanes]);
      }
    };
    if (warp >= kScoreWarps) for_each_sum(warp, [](float own, float& shared) { shared = own; });
    ptx::sync_threads();  // they are written
    WARPMAX_UNROLL
    for (int share = 1; warp < kScoreWarps && share < kFeatureSharing; ++share)
      for_each_sum(share * kScoreWarps + warp, [](float& own, float shared) { own += shared; });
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
inline constexpr int kResidentBlocks =
    Traits::kHeadSize <= 64 && !Traits::kGeneral ? 3 : BackwardTiles<Traits>::kBlock.resident;

template <class Traits>
__global__ void __launch_bounds__(BackwardTiles<Traits>::kThreads, kResidentBlocks<Traits>)
    backward_kernel(const __grid_constant__ BackwardArgs args) {
  using T = typename Traits::T;
  using Tiles = BackwardTiles<Traits>;
  using Own = OwnElements<T, typename Tiles::Scores>;
  constexpr int kTokens = Tiles::kTokens;
  // Shared memory is the limit, and a squarer part of a product takes fewer reads. So a warp has
  // two runs of 16 rows of each gradient, and of the scores where no option needs their keys
  // together. In fp32, 16 rows by 32 columns cost as much as 32 by 16, and skip more padding.
  constexpr bool kHasSmallSums =
      sizeof(T) == 4 && Tiles::kSize * kTokens <= Tiles::kWarps * 16 * 32;
  constexpr int kParts = kTokens == kWarpRows || kHasSmallSums ? 1 : 2;
  constexpr int kScoreParts = Traits::kGeneral || kTokens < 64 ? 1 : 2;
  constexpr int kSumSharing = Tiles::kWarps * kParts * kWarpRows / kTokens;
  constexpr int kFeatureSharing = Tiles::kFeatureSharing;
  constexpr int kScoreSharing = Tiles::kScoreWarps * kScoreParts * kWarpRows / kTokens;
  constexpr int kOwnKeys = kTokens / kScoreSharing;
  constexpr int kOwnFeatures = Tiles::kSize / kFeatureSharing;
  constexpr int kOwnColumns = Tiles::kSize / kSumSharing;
  // The second product runs beside the exponentials, unless the options need its registers.
  constexpr bool kFindsDpFirst = !Traits::kGeneral || kFeatureSharing > 1 || Tiles::kHasPartner;
  using Sums = Fragment<float, kOwnColumns>[kParts];
  using Long = LongSums<T, kOwnColumns, kParts, kTokens>;
  static_assert(sizeof(Tiles) <= 99 * 1024 || Tiles::kBlock.resident == 1,
                "consumer GPUs give a block no more");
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
  const uint32_t score_warp = kFeatureSharing > 1 ? warp % Tiles::kScoreWarps : warp;
  const int first_row = score_warp / kScoreSharing * kScoreParts * kWarpRows;
  // Warps that are four apart share a scheduler. In fp32 they have different keys, as the last of
  // those may be skipped.
  const int own_key =
      (score_warp + (sizeof(T) == 4 ? score_warp / 4 : 0)) % kScoreSharing * kOwnKeys;
  const int first_token = warp / kSumSharing * kParts * kWarpRows;
  const int own_column = warp % kSumSharing * kOwnColumns;
  const int own_feature = warp / Tiles::kScoreWarps % kFeatureSharing * kOwnFeatures;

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
    if constexpr (Tiles::kSplitsKeys) tiles.split_keys();
  }

  Sums dk = {};
  Sums dv = {};
  typename Long::Memory long_memory[2];
  Long long_dk(long_memory[0]);
  Long long_dv(long_memory[1]);
  uint32_t after_reads = 0;  // see Partner::take()
  for (uint32_t number = 0; has_next; ++number) {
    ptx::await_copies();
    ptx::sync_threads();  // the step and its rows are here, and the last dS has been read
    const QueryStep& step = tiles.step;
    const auto own_keys = [&](int first) { return item.work.keys.length - item.key - first; };
    const auto row = [&](int part) { return first_row + part * kWarpRows; };
    const auto rules = for_parts<kScoreParts>([&](int p) {
      return TileGradients<T, kOwnKeys, kOptionsOf<Traits>>(args, step.work, row(p),
                                                            {item.key + own_key, step.tile.flags});
    });
    const auto read_terms = [&](int p) {
      return LaneTerms(args.short_terms_of<float>(step.rows), step.rows, row(p),
                       fresh_lane_index());
    };
    const auto terms = for_parts<kScoreParts>(read_terms);

    // S = Q·Kᵀ and dP = dO·Vᵀ
    Fragment<float, kOwnKeys> scores[kScoreParts] = {};
    Fragment<float, kOwnKeys> grads[kScoreParts] = {};
    const auto multiply = [&](const auto& rows, const auto& keys, int features, auto& products) {
      multiply_keys(rows, first_row, keys, products, own_key, fresh_lane_index(),
                    {step.rows.count - first_row, own_keys(own_key), features},
                    mma::Features<kOwnFeatures>{own_feature});
    };
    multiply(tiles.q, tiles.k, args.head_size, scores);
    if constexpr (Tiles::kHasPartner)
      tiles.partner.send(Product::kScores, warp, scores[0], after_reads);
    if (kFindsDpFirst) multiply(tiles.grad_out, tiles.v, args.value_size, grads);
    if constexpr (Tiles::kHasPartner) {
      after_reads = tiles.partner.take(Product::kScores, warp, number, scores[0]);
      tiles.partner.send(Product::kGrads, warp, grads[0], after_reads);
    }
    if constexpr (kFeatureSharing > 1) tiles.add_up_features(warp, scores[0], grads[0]);
    // In fp32, no product sums over runs of rows or of keys that are all padding.
    const bool has_scores =
        own_feature == 0 &&
        (sizeof(T) == 2 || (first_row < step.rows.count && own_keys(own_key) > 0));
    WARPMAX_UNROLL
    for (int p = 0; p < kScoreParts && has_scores; ++p) {
      const auto own_ds = [&] { return Own{tiles.ds, row(p), own_key}; };
      // P = exp(options(S) − lse)
      rules[p].find_scores(scores[p], own_ds());
      rules[p].find_probabilities(scores[p], terms[p]);
      mma::Weights<T, kOwnKeys> weights;
      pack_weights<T>(scores[p], weights);
      rules[p].drop(weights);
      Own{tiles.p, row(p), own_key}.store(weights);

      // dS = P ∘ (dP − Δ)
      if (!kFindsDpFirst) multiply(tiles.grad_out, tiles.v, args.value_size, grads);
      if constexpr (Tiles::kHasPartner)
        after_reads = tiles.partner.take(Product::kGrads, warp, number, grads[0]);
      // fp32's products leave no registers to keep the terms in.
      rules[p].find_ds(scores[p], grads[p], sizeof(T) == 4 ? read_terms(p) : terms[p]);
      rules[p].pass_through_options(grads[p], own_ds(), Tiles::rank() == 0);
      own_ds().store(grads[p]);
    }
    ptx::sync_threads();  // P and dS are written

    // dV += Pᵀ·dO and dK += dSᵀ·Q
    multiply_scores<true>(tiles.p, first_token, tiles.grad_out, own_column, dv,
                          {own_keys(first_token), args.value_size - own_column, step.rows.count});
    multiply_scores<true>(tiles.ds, first_token, tiles.q, own_column, dk,
                          {own_keys(first_token), args.head_size - own_column, step.rows.count});
    has_next = queries.advance(args, item);
    const DqOrder order(args, step, kTokens);
    const TileRows own_rows{step.rows.first + first_token, step.rows.count - first_token};
    ptx::sync_threads();  // the step and its rows have been read
    if (has_next) {
      load_step();
      long_dk.end_step(dk);
      long_dv.end_step(dv);
    }

    // dQ += dS·K
    Sums dq = {};
    multiply_scores<false>(tiles.ds, first_token, tiles.k, own_column, dq,
                           {own_rows.count, args.head_size - own_column, own_keys(0)});
    const auto add_dq = [&](int rows) {
      WARPMAX_UNROLL
      for (int p = 0; p < kParts; ++p) {
        with_dq_rows<T>(args, {own_rows.first, rows}, Traits::kHeadSize, p * kWarpRows,
                        Tiles::first_feature() + own_column,
                        [&](auto target) { target.add(dq[p]); });
      }
    };
    order.await(args, Tiles::dq_part());
    // The usual count as a constant, so that one branch serves both parts.
    own_rows.count >= kParts* kWarpRows ? add_dq(kParts * kWarpRows) : add_dq(own_rows.count);
    if (Tiles::kHasPartner && args.orders_dq) ptx::sync_threads();  // every warp has added
    if (!Tiles::kHasPartner || warp == 0) order.pass(args, Tiles::dq_part());
  }
  WARPMAX_UNROLL
  for (int p = 0; p < kParts; ++p) {
    const DkvRows rows = DkvRows::of(args, item.work, item.key + first_token + p * kWarpRows);
    long_dk.finish(dk, p);
    long_dv.finish(dv, p);
    store_dkv<T>(args, true, rows, Tiles::first_feature() + own_column, dk[p]);
    store_dkv<T>(args, false, rows, Tiles::first_feature() + own_column, dv[p]);
  }
}

}  // namespace warpmax::attention::sm80
