// A step as a warp of a dS warpgroup sees it: its tiles in shared memory, and its first two
// products.
#pragma once

#include "warpmax/attention/sm90/backward/pipeline.cuh"
#include "warpmax/attention/sm90/staged_bias.cuh"
#include "warpmax/attention/tile/gradient_results.cuh"
#include "warpmax/attention/tile/gradients.cuh"

namespace warpmax::attention::sm90::backward {

template <class Traits>
class StepTiles {
  using T = typename Traits::T;
  using Shared = Pipeline<Traits>;
  static constexpr int kKeys = Shared::kKeys;

 public:
  using Scores = Fragment<float, kKeys>;
  using Pairs = uint32_t[kKeys / 4];

  WARPMAX_DEVICE StepTiles(Shared& shared, uint32_t step, uint32_t flags, int first_row)
      : shared_(shared), step_(step), flags_(flags), first_row_(first_row) {}

  WARPMAX_DEVICE int lane() const { return lane_; }

  // S = Q·Kᵀ
  WARPMAX_DEVICE void start_s(Scores& s) const {
    dot<Traits::kHeadSize, Shared::kDqColumns>(stage().q, shared_.keys(flags_).k, s);
  }

  // dP = dO·Vᵀ
  WARPMAX_DEVICE void start_dp(Scores& dp) const {
    dot<Traits::kValueSize>(stage().grad_out, shared_.keys(flags_).v, dp);
  }

  template <Options kOptions, int kBiasKeys>
  WARPMAX_DEVICE auto rules(const BackwardArgs& args) const {
    const QueryStep& queries = shared_.queries(step_);
    return TileGradients<T, kKeys, kOptions, kBiasKeys>(args, queries.work, first_row_,
                                                        {queries.tile.key, flags_});
  }

  template <Options kOptions, int kBiasKeys>
  WARPMAX_DEVICE auto bias(int rows) const {
    return StagedBias<T, Traits::kRows, true>{stage().bias(), rows, first_row_}
        .template prepare<kOptions, kBiasKeys>();
  }

  WARPMAX_DEVICE auto terms() const { return LaneTerms(shared_.terms(step_) + first_row_, lane_); }

  // The derivatives of transform_score() wait where dS will go.
  WARPMAX_DEVICE auto derivatives() const {
    return OwnElements<T, typename Shared::Scores>{shared_.results(step_).ds, first_row_, 0};
  }

  // From the warpgroup of dV.
  WARPMAX_DEVICE FragmentBits<kKeys> await_draws() const {
    shared_.drawn.await(step_);
    return shared_.results(step_).kept(first_row_, lane_);
  }

  template <class Rules>
  WARPMAX_DEVICE void write_p(const Rules& rules, const Scores& p) const {
    Pairs pairs;
    pack_weights<T>(p, pairs);
    rules.drop(pairs);
    shared_.results(step_).p.write(lane_, first_row_, pairs);
  }

  // From this warpgroup's last dS.
  WARPMAX_DEVICE void await_dbias_added(const BackwardArgs& args) const {
    if (args.has_dbias_writer) shared_.dbias_added.await(step_ - Shared::kDsWarpgroups);
  }

  WARPMAX_DEVICE void write_ds(const Scores& ds, Pairs& pairs) const {
    pack_weights<T>(ds, pairs);
    shared_.results(step_).ds.write(lane_, first_row_, pairs);
  }

 private:
  WARPMAX_DEVICE typename Shared::Stage& stage() const { return shared_.stage(flags_); }

  // result = rows * keys, transposed
  template <int kSize, int kRun = kSize>
  static WARPMAX_DEVICE void dot(const char* rows, const char* keys, Scores& result) {
    const ptx::SharedMatrix a(ptx::shared_address(rows), Traits::kRows);
    const ptx::SharedMatrix b(ptx::shared_address(keys), kKeys);
    start_dot<T, kSize, kRun>(a, b, result);
  }

  Shared& shared_;
  uint32_t step_;
  uint32_t flags_;
  int first_row_;
  int lane_ = fresh_lane_index();
};

// Leaves a step's dQ for its writer.
template <class Traits>
WARPMAX_DEVICE void stage_dq(Pipeline<Traits>& shared, uint32_t step, int first_row, int lane,
                             const Fragment<float, Pipeline<Traits>::kDqColumns>& dq) {
  shared.dq_writers.sent.await(step - shared.kDsWarpgroups);
  DqRows(shared.dq(step), shared.kDqColumns, first_row, 0, lane).write(dq);
  shared.dq_writers.staged.arrive(step);
}

}  // namespace warpmax::attention::sm90::backward
