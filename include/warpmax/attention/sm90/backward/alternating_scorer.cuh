// One of two warpgroups that take steps in turn, so that each one's pauses are the other's chance.
// It works out a step's scores, and all that follows from them row by row.
#pragma once

#include "warpmax/attention/sm90/backward/step_tiles.cuh"

namespace warpmax::attention::sm90::backward {

template <class Traits>
class AlternatingScorer {
  using Shared = Pipeline<Traits>;
  using Tiles = StepTiles<Traits>;
  using Sums = Fragment<float, Shared::kSize>;
  enum GradsStart : uint8_t { kAtOnce, kAfterRules, kAfterScores, kAfterWeights };

 public:
  // `warp` counts the scorers' warps.
  WARPMAX_DEVICE AlternatingScorer(const BackwardArgs& args, int bias_rows, Shared& shared,
                                   int warp)
      : args_(args), bias_rows_(bias_rows), shared_(shared), warp_(warp % 4), step_(warp / 4) {}

  template <Options kOptions>
  WARPMAX_DEVICE void run() {
    for (uint32_t flags; ((flags = shared_.await_step(step_)) & kEndsStream) == 0; step_ += 2)
      take_step<kOptions>(flags);
    hand_over_last_sums(fresh_lane_index());
  }

 private:
  template <Options kOptions>
  WARPMAX_DEVICE void take_step(uint32_t flags) {
    testing::note_loop<AlternatingScorer, kOptions>();
    // The second product starts as soon as the options leave registers for it.
    constexpr GradsStart kGradsStart = kOptions == kNoOptions          ? kAtOnce
                                       : kOptions == kAnyOptions       ? kAfterWeights
                                       : (kOptions & kStagedBias) != 0 ? kAfterScores
                                                                       : kAfterRules;
    constexpr int kBiasKeys = kOptions == kAnyOptions ? 16 : Shared::kKeys;
    constexpr bool kBothRun = kGradsStart <= kAfterRules;
    const Tiles tiles(shared_, step_, flags, first_row());
    typename Tiles::Scores scores;
    typename Tiles::Scores grads;
    const auto start_grads = [&](GradsStart now) {
      if (now == kGradsStart) tiles.start_grads(grads);
    };

    shared_.await_keys(flags);
    tiles.start_scores(scores);
    hand_over_last_sums(tiles.lane());
    start_grads(kAtOnce);
    auto rules = tiles.template rules<kOptions, kBiasKeys>(args_);
    start_grads(kAfterRules);
    const auto bias = tiles.template bias<kOptions, kBiasKeys>(bias_rows_);
    auto terms = tiles.terms();
    shared_.finished.await(step_ - 2);  // with this scorer's last results

    await_product<kBothRun>(scores);
    rules.find_scores(scores, tiles.slopes(), bias);
    start_grads(kAfterScores);
    rules.find_probabilities(scores, terms, [&] { rules.template draw<2>(); });
    tiles.write_weights(rules, scores);
    shared_.weights_written.arrive(step_);
    start_grads(kAfterWeights);

    terms = tiles.terms();  // again, to spare two registers
    await_product<0>(grads);
    rules.find_score_gradients(scores, grads, terms);
    rules.pass_through_options(grads, tiles.slopes());
    typename Tiles::Pairs pairs;
    if constexpr ((kOptions & kStagedBias) != 0) tiles.await_bias_added(args_);
    tiles.write_score_grads(grads, pairs);

    Sums sums;
    const ptx::SharedMatrix keys(ptx::shared_address(shared_.keys(flags).k), Shared::kKeys);
    ptx::pin(pairs);
    start_weighted_sum<typename Traits::T>(pairs, keys, 0, false, sums);
    shared_.score_grads_written.arrive(step_);
    await_product<0>(sums);
    last_sums_ = sums;
    shared_.finished.arrive(step_);
  }

  WARPMAX_DEVICE int first_row() const { return warp_ * kWarpRows; }

  // Once the next step's first product runs.
  WARPMAX_DEVICE void hand_over_last_sums(int lane) {
    if (step_ >= 2) stage_sums(shared_, step_ - 2, first_row(), lane, last_sums_);
  }

  const BackwardArgs& args_;
  int bias_rows_;
  Shared& shared_;
  int warp_;
  uint32_t step_;
  Sums last_sums_{};
};

}  // namespace warpmax::attention::sm90::backward
