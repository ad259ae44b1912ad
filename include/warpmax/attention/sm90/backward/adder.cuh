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

// A sequence's last rows have another layout in global memory, so the lanes send them.
template <int kSize>
WARPMAX_DEVICE void send_last_rows(float* target, float* source, int rows, bool adds) {
  constexpr int kColumns = 16;
  const int first_row = rows / kWarpRows * kWarpRows;
  __syncwarp();  // the other lanes come after the one that waited for the first sums
  WARPMAX_NO_UNROLL
  for (int column = 0; column < kSize; column += kColumns) {
    const auto values = QuerySums(source, kSize, first_row, column).read<kColumns, true>();
    const LastQuerySums sums(target, kSize, first_row, column, rows);
    adds ? sums.add(values) : sums.write(values);
  }
  __syncwarp();  // and before the one that tells others
}

template <class Traits>
WARPMAX_DEVICE void run_adder(const BackwardArgs& args, Pipeline<Traits>& shared, int adder) {
  using Shared = Pipeline<Traits>;
  const bool ordered = args.takes_turns;
  AdditionCounts counts;
  for (uint32_t step = adder; (shared.await_step(step) & kEndsStream) == 0;
       step += Shared::kAdders) {
    const Turn turn(args, shared.queries(step), Traits::kKeys);
    const TileRows rows = args.rows_of(shared.queries(step).work);
    shared.finished.arrive(step);
    counts.publish_if_due();

    turn.await(args, 0);
    shared.adders.sums_written.await_stores(step);
    int* state = args.turns_of(turn.slot());
    const bool adds = ordered ? !turn.is_first()
                              : __any_sync(kAllLanes, ptx::elected() && await_first_sums(state));
    float* target = args.sums_of(rows, Shared::kSize);
    if (rows.count >= kWarpRows && ptx::elected()) {
      ptx::order_copies();
      ptx::send_floats(target, shared.sums(step),
                       rows.count / kWarpRows * kWarpRows * Shared::kSize * sizeof(float), adds);
    }
    if (rows.count % kWarpRows != 0)
      send_last_rows<Shared::kSize>(target, shared.sums(step), rows.count, adds);
    if (ptx::elected()) {
      ptx::await_sources_read();
      shared.adders.sums_read.of(step).arrive();
      if (ordered || !adds) ptx::await_targets_written();
      if (!ordered && !adds) ptx::publish_value(state, kReplaced);
    }
    turn.pass(args, 0);
    if (args.rounds_early) counts.note(args.turns_of(turn.slot()) + kAdditionsWord);
  }
  if (ptx::elected()) ptx::await_targets_written();
}

}  // namespace warpmax::attention::sm90::backward
