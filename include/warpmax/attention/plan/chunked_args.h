// KernelArgs, with what a pass that reads a cache, or is batch-invariant, adds.
#pragma once

#include "warpmax/attention/plan/chunked.h"
#include "warpmax/attention/plan/kernel_args.h"

namespace warpmax::attention {

struct ChunkedArgs : KernelArgs {
  Cache cache;
  bool batch_invariant = false;
  bool finishes_unsplit = false;  // the main kernel writes the results of sequences in one split
  uint8_t* refused = nullptr;     // with a cache: whether each sequence does not fit it

  int head_groups = 1;  // of heads that share a tile
  int item_rows = 0;
  int resident_blocks = 1;
  uint32_t most_extra_items = 0;
  // Both are written on the device. Null: no keys are split.
  uint32_t* first_split_chunks = nullptr;
  uint32_t* first_extra_item = nullptr;  // of each sequence, and then their number

  float* parked_sums = nullptr;  // see parks_sums_in_workspace()

  // Whether an item that goes on from one key's tile to another's starts its sums anew.
  WARPMAX_INLINE bool starts_chunk(uint32_t key, uint32_t next_key) const {
    return batch_invariant && key / kInvariantChunkKeys != next_key / kInvariantChunkKeys;
  }

  // A refused sequence has none, so nothing follows its table.
  WARPMAX_INLINE Sequence queries_of(int64_t batch) const {
    return cache && refused[batch] != 0 ? Sequence{} : Params::queries_of(batch);
  }

  WARPMAX_INLINE Sequence keys_of(int64_t batch) const {
    return cache ? Sequence{cache.keys_of(*this, batch)} : Params::keys_of(batch);
  }
};

inline ChunkedArgs make_chunked_args(const ChunkedParams& params, const ChunkedPlan& plan,
                                     char* workspace) {
  ChunkedArgs args{make_kernel_args(params, plan, workspace), params.cache, params.batch_invariant};
  args.finishes_unsplit = plan.kernel == Kernel::kSm90;
  args.head_groups = static_cast<int>(plan.order.heads);
  args.item_rows = static_cast<int>(plan.item_rows);
  args.resident_blocks = static_cast<int>(plan.resident_blocks);
  args.most_extra_items = static_cast<uint32_t>(plan.most_extra_items);

  Carver parts{workspace + plan.workspace.bytes()};
  args.refused = parts.take<uint8_t>(plan.refusal_bytes);
  args.first_split_chunks = parts.take<uint32_t>(plan.schedule_bytes);
  if (args.first_split_chunks != nullptr) args.first_extra_item = args.first_split_chunks + 1;
  args.parked_sums = parts.take<float>(plan.parked_bytes);
  return args;
}

}  // namespace warpmax::attention
