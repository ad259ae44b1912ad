// The one dS warpgroup of a block, which takes every step. Nobody fills its pauses, so it leaves a
// step's dQ = dS·K until it has started the next step's S = Q·Kᵀ.
#pragma once

#include "warpmax/attention/sm90/backward/dq_product.cuh"

namespace warpmax::attention::sm90::backward {

// When a step's dQ leaves the registers: in that step, or at some point of the next.
enum class DqLeaves : uint8_t { kInOwnStep, kAfterS, kAfterP, kAfterPIsWritten, kAfterDs };

// As late as the registers allow. With a single stage, there is time while that is loaded.
WARPMAX_DEVICE constexpr DqLeaves dq_leaves(int stages, int keys, int dq_columns,
                                            bool changes_scores) {
  if (stages == 1) return DqLeaves::kInOwnStep;
  if (changes_scores) return DqLeaves::kAfterS;
  if (keys > 64) return DqLeaves::kAfterP;
  return dq_columns > 96 ? DqLeaves::kAfterPIsWritten : DqLeaves::kAfterDs;
}

template <class Traits>
class PipelinedDs {
  using Shared = Pipeline<Traits>;
  using Tiles = StepTiles<Traits>;
  using Dq = typename DqProduct<Traits>::Dq;

 public:
  WARPMAX_DEVICE PipelinedDs(const BackwardArgs& args, int bias_rows, Shared& shared, int warp)
      : args_(args), bias_rows_(bias_rows), shared_(shared), warp_(warp), dq_(args, shared, warp) {}

  template <Options kOptions>
  WARPMAX_DEVICE void run() {
    for (uint32_t flags = shared_.await_step(0); (flags & kEndsStream) == 0; ++step_)
      flags = take_step<kOptions>(flags);
    dq_.await_taken(step_ - 1);
  }

 private:
  // Returns the next step's flags.
  template <Options kOptions>
  WARPMAX_DEVICE uint32_t take_step(uint32_t flags) {
    testing::note_loop<PipelinedDs, kOptions>();
    using enum DqLeaves;
    constexpr bool kGeneral = kOptions == kAnyOptions;
    constexpr bool kHasBias = (kOptions & kStagedBias) != 0;
    constexpr int kBiasKeys = kGeneral ? 16 : Shared::kKeys / 2;
    constexpr int kStages = Shared::stages(kHasBias || kGeneral);
    constexpr bool kChanges = (kOptions & kChangesScores) != 0;
    constexpr bool kKeepsDerivatives = (kOptions & (kAnyOptions | kTransform)) != 0;
    constexpr DqLeaves kDqLeaves =
        dq_leaves(kStages, Shared::kKeys, Shared::kDqColumns, kChanges || kGeneral);
    constexpr bool kDefers = kDqLeaves != kInOwnStep;
    constexpr bool kDpRunsFirst = kDqLeaves == kAfterDs;
    // With a stage to spare, the next step is loaded early, and this one's dK may start late. Not
    // so where the next step's derivatives wait for it to end, or a partner for its dS.
    constexpr bool kHasSlack = kStages > 2 && !kKeepsDerivatives && !Shared::kHasPartner;
    const Tiles tiles(shared_, step_, flags, warp_ * kWarpRows);
    const bool follows = (flags & kStartsItem) == 0;
    typename Tiles::Scores p;   // S, and then P
    typename Tiles::Scores ds;  // dP, and then dS
    Dq last_dq;
    // dP = dO·Vᵀ starts at once, or when the last dQ has left it the registers.
    const auto finish_last_dq = [&](DqLeaves now) {
      if (now != kDqLeaves) return;
      await_product<0>(last_dq);
      if (now == kAfterPIsWritten) tiles.start_dp(ds);
      if (follows) dq_.hand_over(step_ - 1, last_dq, tiles.lane());
      if (now == kAfterP) tiles.start_dp(ds);
    };

    // S = Q·Kᵀ, and behind it the last step's dQ = dS·K.
    if (!follows) shared_.await_keys(flags);
    tiles.start_s(p);
    if constexpr (kDpRunsFirst) tiles.start_dp(ds);
    auto rules = tiles.template rules<kOptions | kGivenDraws, kBiasKeys>(args_);
    if constexpr (kDefers)
      dq_.template start<!kHasSlack>(step_ - 1, shared_.keys(flags), follows, last_dq);
    await_product<kDefers + kDpRunsFirst>(p);
    // Only now, or the product for dK would hold up S.
    if (kHasSlack && follows) shared_.ds_written.arrive(step_ - 1);
    finish_last_dq(kAfterS);

    // P = exp(options(S) − lse)
    if constexpr (kKeepsDerivatives) await_results_free();
    rules.find_scores(p, tiles.derivatives(), tiles.template bias<kOptions, kBiasKeys>(bias_rows_));
    if constexpr (kChanges) tiles.start_dp(ds);
    rules.find_probabilities(p, tiles.terms());
    finish_last_dq(kAfterP);

    // P goes through dropout to the warpgroup of dV.
    if constexpr (!kKeepsDerivatives) await_results_free();
    if (rules.drops()) rules.keep(tiles.await_draws());
    tiles.write_p(rules, p);
    shared_.p_written.arrive(step_);
    finish_last_dq(kAfterPIsWritten);
    if constexpr (kGeneral) tiles.start_dp(ds);

    // dS = P ∘ (dP − Δ). With slack, loading the next step needs only the one before this to
    // finish.
    const auto terms = tiles.terms();
    const uint32_t next_flags = kHasSlack ? shared_.await_step(step_ + 1) : 0;
    await_product<kDpRunsFirst>(ds);
    rules.find_ds(p, ds, terms);
    rules.pass_through_options(ds, tiles.derivatives());
    if constexpr (kDpRunsFirst) await_product<0>(last_dq);  // it reads the last dS
    typename Tiles::Pairs rounded_ds;
    if constexpr (kHasBias || kGeneral) tiles.await_dbias_added(args_);
    tiles.write_ds(ds, rounded_ds);
    if (!kHasSlack || (flags & kEndsItem) != 0) shared_.ds_written.arrive(step_);
    dq_.offer(step_);
    finish_last_dq(kAfterDs);
    finish_step<kDefers>(flags, tiles.lane());
    return kHasSlack ? next_flags : shared_.await_step(step_ + 1);
  }

  // dQ = dS·K, unless it is left to the next step. An item's last cannot be, as K then changes.
  template <bool kDefers>
  WARPMAX_DEVICE void finish_step(uint32_t flags, int lane) const {
    const bool keys_change = (flags & kEndsItem) != 0;
    if (!keys_change) shared_.finished.arrive(step_);
    if (kDefers && !keys_change) return;
    Dq dq;
    dq_.template start<true>(step_, shared_.keys(flags), true, dq);
    await_product<0>(dq);
    if (keys_change) shared_.finished.arrive(step_);
    dq_.hand_over(step_, dq, lane);
  }

  // Until the last P and dS may be overwritten.
  WARPMAX_DEVICE void await_results_free() const {
    shared_.finished.await(step_ - 1);
    dq_.await_taken(step_ - 1);
  }

  const BackwardArgs& args_;
  int bias_rows_;
  Shared& shared_;
  int warp_;
  DqProduct<Traits> dq_;
  uint32_t step_ = 0;
};

}  // namespace warpmax::attention::sm90::backward
