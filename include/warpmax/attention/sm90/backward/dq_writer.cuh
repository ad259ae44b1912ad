// A warp that has TMA add every other step's dQ to its accumulator in global memory. A dS warpgroup
// that did so itself would stand still for as long as that takes.
#pragma once

#include "warpmax/attention/sm90/backward/pipeline.cuh"
#include "warpmax/attention/tile/gradient_results.cuh"

namespace warpmax::attention::sm90::backward {

// dQ's accumulator is not zeroed: the first block to reach a tile stores instead of adding. Outside
// deterministic mode, the tile's first flag says how far that has got.
inline constexpr int kBeingStored = 1;
inline constexpr int kStored = 2;

// Returns false to the first block. The others' wait ends, because that block is running, and has
// its dQ staged before it calls this, so that it waits for nothing more.
WARPMAX_DEVICE bool await_first_store(int* state) {
  const int seen = ptx::raise_to(state, kBeingStored);
  if (seen == kBeingStored) ptx::await_value(state, kStored);
  return seen != 0;
}

// Counts a writer's additions for the dQ converters. That needs a slow fence, so several share one:
// each waits in a lane.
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

// The whole runs of 16 rows. A block that has only half their columns sends them run by run.
template <class Shared>
WARPMAX_DEVICE void send_whole_rows(float* target, const float* source, int rows, bool adds) {
  constexpr int kRun = kWarpRows * Shared::kDqColumns;
  ptx::order_copies();
  if constexpr (!Shared::kHasPartner) {
    ptx::send_floats(target, source, rows / kWarpRows * kRun * sizeof(float), adds);
  } else {
    WARPMAX_NO_UNROLL
    for (int run = 0; run < rows / kWarpRows; ++run) {
      ptx::send_floats(target + (2 * run + Shared::part()) * kRun, source + run * kRun,
                       kRun * sizeof(float), adds);
    }
  }
}

// A sequence's last rows have another layout in global memory, so the lanes send them.
template <class Shared>
WARPMAX_DEVICE void send_last_rows(float* target, float* source, int rows, bool adds) {
  constexpr int kColumns = 16;
  const int first_row = rows / kWarpRows * kWarpRows;
  __syncwarp();  // the other lanes come after the one that waited for the first store
  WARPMAX_NO_UNROLL
  for (int column = 0; column < Shared::kDqColumns; column += kColumns) {
    const auto values =
        DqRows(source, Shared::kDqColumns, first_row, column).read<kColumns, true>();
    const PlainDqRows last_rows(target, Shared::kSize, first_row,
                                Shared::part() * Shared::kDqColumns + column, rows);
    adds ? last_rows.add(values) : last_rows.write(values);
  }
  __syncwarp();  // and before the one that tells others
}

template <class Traits>
WARPMAX_DEVICE void run_dq_writer(const BackwardArgs& args, Pipeline<Traits>& shared, int writer) {
  using Shared = Pipeline<Traits>;
  const bool ordered = args.orders_dq;
  const int flag = Shared::part() * kDqFlagsPerTile / 2;  // each partner's columns have their own
  AdditionCounts counts;
  for (uint32_t step = writer; (shared.await_step(step) & kEndsStream) == 0;
       step += Shared::kDqWriters) {
    const DqOrder order(args, shared.queries(step), Traits::kKeys);
    const TileRows rows = shared.queries(step).rows;
    shared.finished.arrive(step);
    counts.publish_if_due();

    order.await(args, flag);
    shared.dq_writers.staged.await_stores(step);
    int* state = args.dq_flags_of(order.slot()) + flag;
    const bool adds = ordered ? !order.is_first()
                              : __any_sync(kAllLanes, ptx::elected() && await_first_store(state));
    float* target = args.dq_of(rows, Shared::kSize);
    if (rows.count >= kWarpRows && ptx::elected())
      send_whole_rows<Shared>(target, shared.dq(step), rows.count, adds);
    if (rows.count % kWarpRows != 0)
      send_last_rows<Shared>(target, shared.dq(step), rows.count, adds);
    if (ptx::elected()) {
      ptx::await_sources_read();
      shared.dq_writers.sent.of(step).arrive();
      if (ordered || !adds) ptx::await_targets_written();
      if (!ordered && !adds) ptx::publish_value(state, kStored);
    }
    order.pass(args, flag);
    if (args.converts_dq_early) counts.note(args.dq_flags_of(order.slot()) + kAdditionsWord);
  }
  if (ptx::elected()) ptx::await_targets_written();
}

}  // namespace warpmax::attention::sm90::backward
