// One of two dS warpgroups that take every other step, so that each one's pauses are the other's
// chance.
#pragma once

#include "warpmax/attention/sm90/backward/step_tiles.cuh"

namespace warpmax::attention::sm90::backward {

template <class Traits>
class PingPongDs {
  using Shared = Pipeline<Traits>;
  using Tiles = StepTiles<Traits>;
  using Dq = Fragment<float, Shared::kSize>;
  enum DpStart : uint8_t { kAtOnce, kAfterRules, kAfterS, kAfterP };

 public:
  // `warp` counts the warps of both warpgroups.
  WARPMAX_DEVICE PingPongDs(const BackwardArgs& args, int bias_rows, Shared& shared, int warp)
      : args_(args), bias_rows_(bias_rows), shared_(shared), warp_(warp % 4), step_(warp / 4) {}

  template <Options kOptions>
  WARPMAX_DEVICE void run() {
    for (uint32_t flags; ((flags = shared_.await_step(step_)) & kEndsStream) == 0; step_ += 2)
      take_step<kOptions>(flags);
    hand_over_last_dq(fresh_lane_index());
  }

 private:
  template <Options kOptions>
  WARPMAX_DEVICE void take_step(uint32_t flags) {
    testing::note_loop<PingPongDs, kOptions>();
    // dP = dO·Vᵀ starts as soon as the options leave registers for it.
    constexpr DpStart kDpStart = kOptions == kNoOptions             ? kAtOnce
                                 : kOptions == kAnyOptions          ? kAfterP
                                 : (kOptions & kChangesScores) != 0 ? kAfterS
                                                                    : kAfterRules;
    constexpr int kBiasKeys = kOptions == kAnyOptions ? 32 : Shared::kKeys;
    constexpr bool kBothRun = kDpStart <= kAfterRules;
    const Tiles tiles(shared_, step_, flags, first_row());
    typename Tiles::Scores p;   // S, and then P
    typename Tiles::Scores ds;  // dP, and then dS
    const auto start_dp = [&](DpStart now) {
      if (now == kDpStart) tiles.start_dp(ds);
    };

    // S = Q·Kᵀ. Meanwhile, all that needs no product.
    shared_.await_keys(flags);
    tiles.start_s(p);
    hand_over_last_dq(tiles.lane());
    start_dp(kAtOnce);
    auto rules = tiles.template rules<kOptions, kBiasKeys>(args_);
    start_dp(kAfterRules);
    const auto bias = tiles.template bias<kOptions, kBiasKeys>(bias_rows_);
    auto terms = tiles.terms();
    shared_.finished.await(step_ - 2);  // this warpgroup's last P and dS may be overwritten

    // P = exp(options(S) − lse), which goes through dropout to the dKV warpgroup.
    await_product<kBothRun>(p);
    rules.find_scores(p, tiles.derivatives(), bias);
    start_dp(kAfterS);
    rules.find_probabilities(p, terms, [&] { rules.template draw<2>(); });
    tiles.write_p(rules, p);
    shared_.p_written.arrive(step_);
    start_dp(kAfterP);

    // dS = P ∘ (dP − Δ)
    terms = tiles.terms();  // again, to spare two registers
    await_product<0>(ds);
    rules.find_ds(p, ds, terms);
    rules.pass_through_options(ds, tiles.derivatives());
    typename Tiles::Pairs rounded_ds;
    if constexpr ((kOptions & (kStagedBias | kAnyOptions)) != 0) tiles.await_dbias_added(args_);
    tiles.write_ds(ds, rounded_ds);

    // dQ = dS·K
    Dq dq;
    const ptx::SharedMatrix keys(ptx::shared_address(shared_.keys(flags).k), Shared::kKeys);
    ptx::pin(rounded_ds);
    start_weighted_sum<typename Traits::T>(rounded_ds, keys, 0, false, dq);
    shared_.ds_written.arrive(step_);
    await_product<0>(dq);
    last_dq_ = dq;
    shared_.finished.arrive(step_);
  }

  WARPMAX_DEVICE int first_row() const { return warp_ * kWarpRows; }

  // Once the next step's first product runs.
  WARPMAX_DEVICE void hand_over_last_dq(int lane) {
    if (step_ >= 2) stage_dq(shared_, step_ - 2, first_row(), lane, last_dq_);
  }

  const BackwardArgs& args_;
  int bias_rows_;
  Shared& shared_;
  int warp_;
  uint32_t step_;
  Dq last_dq_{};
};

}  // namespace warpmax::attention::sm90::backward
