// A step as a scorer's warp sees it: its tiles in shared memory, and its first two products.
#pragma once

#include "warpmax/attention/backward/results.cuh"
#include "warpmax/attention/backward/tile_gradients.cuh"
#include "warpmax/attention/sm90/backward/pipeline.cuh"
#include "warpmax/attention/sm90/staged_bias.cuh"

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

  WARPMAX_DEVICE void start_scores(Scores& scores) const {
    dot(stage().q, shared_.keys(flags_).k, scores);
  }

  WARPMAX_DEVICE void start_grads(Scores& grads) const {
    dot(stage().grad_out, shared_.keys(flags_).v, grads);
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

  // A softcap's derivatives wait where the gradients of the scores will go.
  WARPMAX_DEVICE auto slopes() const {
    return OwnElements<T, typename Shared::Scores>{shared_.results(step_).score_grads, first_row_,
                                                   0};
  }

  // From the summer of the values.
  WARPMAX_DEVICE FragmentBits<kKeys> await_draws() const {
    shared_.drawn.await(step_);
    return shared_.results(step_).kept(first_row_, lane_);
  }

  template <class Rules>
  WARPMAX_DEVICE void write_weights(const Rules& rules, const Scores& probabilities) const {
    Pairs pairs;
    pack_weights<T>(probabilities, pairs);
    rules.drop(pairs);
    shared_.results(step_).weights.write(lane_, first_row_, pairs);
  }

  // From this scorer's last gradients of the scores.
  WARPMAX_DEVICE void await_bias_added(const BackwardArgs& args) const {
    if (args.adds_bias_gradient) shared_.bias_added.await(step_ - Shared::kScorers);
  }

  WARPMAX_DEVICE void write_score_grads(const Scores& grads, Pairs& pairs) const {
    pack_weights<T>(grads, pairs);
    shared_.results(step_).score_grads.write(lane_, first_row_, pairs);
  }

 private:
  WARPMAX_DEVICE typename Shared::Stage& stage() const { return shared_.stage(flags_); }

  // result = rows * keys, transposed
  static WARPMAX_DEVICE void dot(const char* rows, const char* keys, Scores& result) {
    const ptx::SharedMatrix a(ptx::shared_address(rows), Traits::kRows);
    const ptx::SharedMatrix b(ptx::shared_address(keys), kKeys);
    start_dot<T, Shared::kSize>(a, b, result);
  }

  Shared& shared_;
  uint32_t step_;
  uint32_t flags_;
  int first_row_;
  int lane_ = fresh_lane_index();
};

// Leaves a step's gradient of q for its adder.
template <class Traits>
WARPMAX_DEVICE void stage_sums(Pipeline<Traits>& shared, uint32_t step, int first_row, int lane,
                               const Fragment<float, Traits::kHeadSize>& sums) {
  shared.adders.sums_read.await(step - shared.kScorers);
  QuerySums(shared.sums(step), Traits::kHeadSize, first_row, 0, lane).write(sums);
  shared.adders.sums_written.arrive(step);
}

}  // namespace warpmax::attention::sm90::backward
