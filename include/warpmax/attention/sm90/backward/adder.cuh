// A warp that has TMA add every other step's gradient of q to its sums in global memory. A scorer
// that added them itself would stand still for as long as that takes.
#pragma once

#include "warpmax/attention/backward/results.cuh"
#include "warpmax/attention/sm90/backward/pipeline.cuh"

namespace warpmax::attention::sm90::backward {

// Nobody has cleared the sums: the first to come replaces them. Outside deterministic mode, a
// tile's first turn says how far that has got.
inline constexpr int kBeingReplaced = 1;
inline constexpr int kReplaced = 2;

// Returns false to the first. It must have its floats at hand, or two blocks could wait for each
// other.
WARPMAX_DEVICE bool await_first_sums(int* state) {
  const int seen = ptx::raise_to(state, kBeingReplaced);
  if (seen == kBeingReplaced) ptx::await_value(state, kReplaced);
  return seen != 0;
}

// Counts an adder's additions for the rounders. That needs a slow fence, so several share one: each
// waits in a lane.
class AdditionCounts {
  static constexpr int kAtOnce = 8;

 public:
  WARPMAX_DEVICE void note(int* count) {
    if (fresh_lane_index() == waiting_++) count_ = count;
  }

  WARPMAX_DEVICE void publish_if_due() {
    if (waiting_ < kAtOnce) return;
    if (ptx::elected()) ptx::await_targets_written();
    __syncwarp();
    if (fresh_lane_index() < kAtOnce) ptx::publish_one_more(count_);
    waiting_ = 0;
  }

 private:
  int* count_ = nullptr;
  int waiting_ = 0;
};

template <class Traits>
WARPMAX_DEVICE void run_adder(const BackwardArgs& args, Pipeline<Traits>& shared, int adder) {
  using Shared = Pipeline<Traits>;
  const bool ordered = args.takes_turns;
  AdditionCounts counts;
  for (uint32_t step = adder; (shared.await_step(step) & kEndsStream) == 0;
       step += Shared::kAdders) {
    const Turn turn(shared.queries(step), Traits::kKeys);
    shared.finished.arrive(step);
    counts.publish_if_due();

    turn.await(args, 0);
    shared.sums_written.await_stores(step);
    if (ptx::elected()) {
      int* state = args.turns_of(turn.slot());
      const bool adds = ordered ? !turn.is_first() : await_first_sums(state);
      ptx::order_copies();
      ptx::send_floats(args.sums_of(turn.slot(), Traits::kHeadSize), shared.sums(step),
                       Shared::kSumBytes, adds);
      ptx::await_sources_read();
      shared.sums_read.of(step).arrive();
      if (ordered || !adds) ptx::await_targets_written();
      if (!ordered && !adds) ptx::publish_value(state, kReplaced);
    }
    turn.pass(args, 0);
    if (args.rounds_early) counts.note(args.turns_of(turn.slot()) + kAdditionsWord);
  }
  if (ptx::elected()) ptx::await_targets_written();
}

}  // namespace warpmax::attention::sm90::backward
