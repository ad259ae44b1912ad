// A warpgroup that works out a step's scores, and all that follows from them row by row.
#pragma once

#include "warpmax/attention/backward/results.cuh"
#include "warpmax/attention/backward/tile_gradients.cuh"
#include "warpmax/attention/sm90/backward/pipeline.cuh"
#include "warpmax/attention/sm90/staged_bias.cuh"

namespace warpmax::attention::sm90::backward {

template <class Traits>
class Scorer {
  using T = typename Traits::T;
  using Shared = Pipeline<Traits>;
  static constexpr int kRows = Traits::kRows;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kSize = Traits::kHeadSize;
  // Of the gradient of q, at once.
  static constexpr int kColumns = Shared::kAdders > 0 ? kSize : kPanelColumns;
  using Scores = Fragment<float, kKeys>;
  using Sums = Fragment<float, kColumns>;
  using Own = OwnElements<T, typename Shared::Scores>;
  enum GradsStart : uint8_t { kAtOnce, kAfterRules, kAfterScores, kAfterWeights };

 public:
  // `warp` counts the scorers' warps.
  WARPMAX_DEVICE Scorer(const BackwardArgs& args, int bias_rows, Shared& shared, int warp)
      : args_(args), bias_rows_(bias_rows), shared_(shared), warp_(warp % 4), step_(warp / 4) {}

  WARPMAX_DEVICE void run() {
    if constexpr (Traits::kGeneral) {
      switch (options_of(args_, bias_rows_ != 0)) {
        case kMask: return take_steps<kMask>();
        case kMask | kDropout: return take_steps<kMask | kDropout>();
        case kMask | kStagedBias: return take_steps<kMask | kStagedBias>();
        case kMask | kDropout | kStagedBias: return take_steps<kMask | kDropout | kStagedBias>();
        default: break;
      }
    }
    take_steps<kOptionsOf<Traits>>();
  }

 private:
  template <Options kOptions>
  WARPMAX_DEVICE void take_steps() {
    for (uint32_t flags = shared_.await_step(step_); (flags & kEndsStream) == 0;
         step_ += Shared::kScorers)
      flags = take_step<kOptions>(flags);
    hand_over_last_sums(fresh_lane_index());
  }

  // Returns the flags of this scorer's next step.
  template <Options kOptions>
  WARPMAX_DEVICE uint32_t take_step(uint32_t flags) {
    // The second product starts as soon as the options leave registers for it.
    constexpr GradsStart kGradsStart = kOptions == kNoOptions                        ? kAtOnce
                                       : kOptions == kAnyOptions                     ? kAfterWeights
                                       : (kOptions & kStagedBias) != 0 && kKeys > 64 ? kAfterScores
                                                                                     : kAfterRules;
    constexpr int kBiasKeys = kOptions == kAnyOptions ? 16 : kKeys;
    constexpr bool kBothRun = kGradsStart <= kAfterRules;
    const int lane = fresh_lane_index();
    const QueryStep& step = shared_.queries(step_);
    typename Shared::Stage& stage = shared_.stage(flags);
    const typename Shared::Keys& keys = shared_.keys(flags);
    typename Shared::Results& results = shared_.results(step_);
    const auto slopes = [&] { return Own{results.score_grads, first_row(), 0}; };
    const auto read_terms = [&] { return LaneTerms(shared_.terms(step_) + first_row(), lane); };
    const KeyTile tile{step.tile.key, flags};
    Scores scores;
    Scores grads;
    const auto start_grads = [&](GradsStart now) {
      if (now == kGradsStart) dot(stage.grad_out, keys.v, grads);
    };

    if (Shared::kScorers > 1 || (flags & kStartsItem) != 0) shared_.await_keys(flags);
    dot(stage.q, keys.k, scores);
    hand_over_last_sums(lane);
    start_grads(kAtOnce);
    const TileGradients<T, kKeys, kOptions, kBiasKeys> rules(args_, step.work, step.slot,
                                                             first_row(), tile);
    start_grads(kAfterRules);
    const auto bias = StagedBias<T, kRows, true>{stage.bias(), bias_rows_, first_row()}
                          .template prepare<kOptions, kBiasKeys>();
    auto terms = read_terms();
    shared_.finished.await(step_ - Shared::kScorers);  // with this scorer's last results

    await_product<kBothRun>(scores);
    rules.find_scores(scores, slopes(), bias);
    start_grads(kAfterScores);
    rules.find_probabilities(scores, terms);
    uint32_t pairs[kKeys / 4];
    pack_weights<T>(scores, pairs);
    rules.drop(pairs);
    results.weights.write(lane, first_row(), pairs);
    shared_.weights_written.arrive(step_);
    start_grads(kAfterWeights);

    terms = read_terms();  // again, to spare two registers
    await_product<0>(grads);
    rules.find_score_gradients(scores, grads, terms);
    rules.pass_through_options(grads, slopes());
    pack_weights<T>(grads, pairs);
    results.score_grads.write(lane, first_row(), pairs);
    Sums sums;
    start_query_gradient(step, pairs, keys.k, sums);

    // A lone scorer has nobody to fill its pauses, so it looks ahead while it waits.
    if (Shared::kScorers == 1) flags = shared_.await_step(step_ + 1);
    await_product<0>(sums);
    last_sums_ = sums;
    shared_.finished.arrive(step_);
    return Shared::kScorers == 1 ? flags : shared_.await_step(step_ + Shared::kScorers);
  }

  WARPMAX_DEVICE int first_row() const { return warp_ * kWarpRows; }

  // result = rows * keys, transposed
  static WARPMAX_DEVICE void dot(const char* rows, const char* keys, Scores& result) {
    const ptx::SharedMatrix a(ptx::shared_address(rows), kRows);
    const ptx::SharedMatrix b(ptx::shared_address(keys), kKeys);
    start_dot<T, kSize>(a, b, result);
  }

  // result = scores * the keys' columns from `column` on
  static WARPMAX_DEVICE void multiply_keys(uint32_t (&scores)[kKeys / 4], const char* keys,
                                           int column, Sums& result) {
    const ptx::SharedMatrix b(ptx::shared_address(keys), kKeys);
    if (column == 0) ptx::pin(scores);
    start_weighted_sum<T>(scores, b, column, false, result);
  }

  // Its last columns go to `last`, and are handed over once the next step's first product runs.
  WARPMAX_DEVICE void start_query_gradient(const QueryStep& step,
                                           uint32_t (&score_grads)[kKeys / 4], const char* keys,
                                           Sums& last) {
    constexpr int kParts = kSize / kColumns;
    Sums earlier[kParts];
    const auto part = [&](int p) -> Sums& { return p == kParts - 1 ? last : earlier[p]; };
    multiply_keys(score_grads, keys, 0, part(0));
    shared_.score_grads_written.arrive(step_);
    if constexpr (Shared::kAdders == 0) {
      turn_ = Turn(step, kKeys);
      turn_.await(args_, warp_);
      WARPMAX_UNROLL
      for (int p = 0; p < kParts - 1; ++p) {
        await_product<0>(part(p));
        multiply_keys(score_grads, keys, (p + 1) * kColumns, part(p + 1));
        QuerySums(args_.sums_of(turn_.slot(), kSize), kSize, first_row(), p * kColumns)
            .add(part(p));
      }
    }
  }

  WARPMAX_DEVICE void hand_over_last_sums(int lane) {
    if (step_ < Shared::kScorers) return;
    if constexpr (Shared::kAdders > 0) {
      shared_.sums_read.await(step_ - 2 * Shared::kScorers);
      QuerySums(shared_.sums(step_), kSize, first_row(), 0, lane).write(last_sums_);
      shared_.sums_written.arrive(step_ - Shared::kScorers);
    } else {
      QuerySums(args_.sums_of(turn_.slot(), kSize), kSize, first_row(), kSize - kColumns)
          .add(last_sums_);
      turn_.pass(args_, warp_);
    }
  }

  const BackwardArgs& args_;
  int bias_rows_;
  Shared& shared_;
  int warp_;
  uint32_t step_;
  Sums last_sums_{};
  Turn turn_;  // for them, if there are no adders
};

}  // namespace warpmax::attention::sm90::backward
