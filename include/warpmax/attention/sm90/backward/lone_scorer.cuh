// The one warpgroup that works out every step's scores, and all that follows from them row by row.
// Nobody fills its pauses, so it leaves a step's gradient of q until the next step's scores have
// been started.
#pragma once

#include "warpmax/attention/sm90/backward/query_gradient.cuh"

namespace warpmax::attention::sm90::backward {

// When a step's gradient of q leaves the registers: in that step, or at some point of the next.
enum class SumsLeave : uint8_t { kInOwnStep, kBeforeScores, kAfterProbabilities, kAfterWeights };

// As late as the registers allow. With a single stage, there is time while that is loaded.
WARPMAX_DEVICE constexpr SumsLeave sums_leave(int stages, int keys, bool changes_scores) {
  if (stages == 1) return SumsLeave::kInOwnStep;
  if (changes_scores) return SumsLeave::kBeforeScores;
  return keys > 64 ? SumsLeave::kAfterProbabilities : SumsLeave::kAfterWeights;
}

template <class Traits>
class LoneScorer {
  using Shared = Pipeline<Traits>;
  using Tiles = StepTiles<Traits>;
  using Sums = typename QueryGradient<Traits>::Sums;

 public:
  WARPMAX_DEVICE LoneScorer(const BackwardArgs& args, int bias_rows, Shared& shared, int warp)
      : args_(args),
        bias_rows_(bias_rows),
        shared_(shared),
        warp_(warp),
        grad_q_(args, shared, warp) {}

  template <Options kOptions>
  WARPMAX_DEVICE void run() {
    for (uint32_t flags = shared_.await_step(0); (flags & kEndsStream) == 0; ++step_)
      flags = take_step<kOptions>(flags);
    grad_q_.await_taken(step_ - 1);
  }

 private:
  // Returns the next step's flags.
  template <Options kOptions>
  WARPMAX_DEVICE uint32_t take_step(uint32_t flags) {
    testing::note_loop<LoneScorer, kOptions>();
    using enum SumsLeave;
    constexpr bool kGeneral = kOptions == kAnyOptions;
    constexpr bool kHasBias = (kOptions & kStagedBias) != 0;
    constexpr int kBiasKeys = kGeneral ? 16 : Shared::kKeys / 2;
    constexpr int kStages = Shared::stages(kHasBias || kGeneral);
    constexpr SumsLeave kSumsLeave = sums_leave(kStages, Shared::kKeys, kHasBias || kGeneral);
    constexpr bool kDefers = kSumsLeave != kInOwnStep;
    // With a stage to spare, the next step is loaded early, and this one's summer may start late.
    constexpr bool kHasSlack = kStages > 2;
    const Tiles tiles(shared_, step_, flags, warp_ * kWarpRows);
    const bool follows = (flags & kStartsItem) == 0;
    typename Tiles::Scores scores;
    typename Tiles::Scores grads;
    Sums last_sums;
    const auto finish_last_sums = [&](SumsLeave now) {
      if (now != kSumsLeave) return;
      await_product<0>(last_sums);
      if (now == kAfterWeights) tiles.start_grads(grads);
      if (follows) grad_q_.hand_over(step_ - 1, last_sums, tiles.lane());
      if (now == kAfterProbabilities) tiles.start_grads(grads);
    };

    if (!follows) shared_.await_keys(flags);
    tiles.start_scores(scores);
    auto rules = tiles.template rules<kOptions | kGivenDraws, kBiasKeys>(args_);
    if constexpr (kDefers)
      grad_q_.template start<!kHasSlack>(step_ - 1, shared_.keys(flags), follows, last_sums);
    await_product<kDefers>(scores);
    // Only now, or the summer's product would hold up the scores.
    if (kHasSlack && follows) shared_.score_grads_written.arrive(step_ - 1);
    finish_last_sums(kBeforeScores);

    if constexpr (kGeneral) await_results_free();  // for the slopes
    rules.find_scores(scores, tiles.slopes(), tiles.template bias<kOptions, kBiasKeys>(bias_rows_));
    if constexpr (kHasBias) tiles.start_grads(grads);
    rules.find_probabilities(scores, tiles.terms());
    finish_last_sums(kAfterProbabilities);

    if constexpr (!kGeneral) await_results_free();
    if (rules.drops()) rules.keep(tiles.await_draws());
    tiles.write_weights(rules, scores);
    shared_.weights_written.arrive(step_);
    finish_last_sums(kAfterWeights);
    if constexpr (kGeneral) tiles.start_grads(grads);

    const auto terms = tiles.terms();
    const uint32_t next_flags = kHasSlack ? shared_.await_step(step_ + 1) : 0;
    await_product<0>(grads);
    rules.find_score_gradients(scores, grads, terms);
    rules.pass_through_options(grads, tiles.slopes());
    typename Tiles::Pairs pairs;
    if constexpr (kHasBias) tiles.await_bias_added(args_);
    tiles.write_score_grads(grads, pairs);
    if (!kHasSlack || (flags & kEndsItem) != 0) shared_.score_grads_written.arrive(step_);
    grad_q_.offer(step_);
    finish_step<kDefers>(flags, tiles.lane());
    return kHasSlack ? next_flags : shared_.await_step(step_ + 1);
  }

  // An item's last gradient of q cannot wait, as the next step brings other keys.
  template <bool kDefers>
  WARPMAX_DEVICE void finish_step(uint32_t flags, int lane) const {
    const bool keys_change = (flags & kEndsItem) != 0;
    if (!keys_change) shared_.finished.arrive(step_);
    if (kDefers && !keys_change) return;
    Sums sums;
    grad_q_.template start<true>(step_, shared_.keys(flags), true, sums);
    await_product<0>(sums);
    if (keys_change) shared_.finished.arrive(step_);
    grad_q_.hand_over(step_, sums, lane);
  }

  WARPMAX_DEVICE void await_results_free() const {
    shared_.finished.await(step_ - 1);
    grad_q_.await_taken(step_ - 1);
  }

  const BackwardArgs& args_;
  int bias_rows_;
  Shared& shared_;
  int warp_;
  QueryGradient<Traits> grad_q_;
  uint32_t step_ = 0;
};

}  // namespace warpmax::attention::sm90::backward
