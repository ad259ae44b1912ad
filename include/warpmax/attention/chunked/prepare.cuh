// The kernel before a chunked pass. Its first block decides how the keys are split, and the others
// check and append to a sequence of the cache each.
#pragma once

#include "warpmax/attention/schedule/cache_update.h"
#include "warpmax/mma/warp.cuh"
#include "warpmax/ptx/barrier.cuh"
#include "warpmax/ptx/early_start.cuh"

namespace warpmax::attention::chunked {

// Warp w tries a first split of 2^w chunks. The last one's holds any sequence.
inline constexpr int kPrepareWarps = ceil_log2(kAllChunks) + 1;
inline constexpr int kPrepareThreads = kPrepareWarps * kLanes;

WARPMAX_DEVICE SplitTally tally_call(const ChunkedArgs& args, int first_chunks) {
  SplitTally tally;
  for (int64_t batch = lane_index(); batch < args.size[kBatch]; batch += kLanes)
    tally.add(SplitTally::of(args, batch, first_chunks));
  for (int distance = 1; distance < kLanes; distance *= 2) {
    tally.add({__shfl_xor_sync(kAllLanes, tally.extra_items, distance),
               __shfl_xor_sync(kAllLanes, tally.extra_rows, distance),
               __shfl_xor_sync(kAllLanes, tally.longest_chunks, distance),
               __shfl_xor_sync(kAllLanes, tally.most_extra_splits, distance)});
  }
  return tally;
}

// A prefix sum, by one warp.
WARPMAX_DEVICE void number_extra_items(const ChunkedArgs& args, int first_chunks) {
  const int lane = lane_index();
  const int64_t batches = args.size[kBatch];
  if (lane == 0) {
    *args.first_split_chunks = first_chunks;
    args.first_extra_item[0] = 0;
  }
  uint32_t before = 0;
  for (int64_t batch = lane; batch - lane < batches; batch += kLanes) {
    uint32_t items = batch < batches ? SplitTally::of(args, batch, first_chunks).extra_items : 0;
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(kAllLanes, items, distance);
      if (lane >= distance) items += earlier;
    }
    if (batch < batches) args.first_extra_item[batch + 1] = before + items;
    before += __shfl_sync(kAllLanes, items, kLanes - 1);
  }
}

WARPMAX_DEVICE void write_schedule(const ChunkedArgs& args) {
  __shared__ float costs[kPrepareWarps];
  const int warp = warp_index();
  const float cost = tally_call(args, 1 << warp).cost(args);
  if (lane_index() == 0) costs[warp] = cost;
  ptx::sync_threads();  // they are written
  int best = 0;
  for (int other = 1; other < kPrepareWarps; ++other) {
    if (costs[other] < costs[best]) best = other;
  }
  if (warp == best) number_extra_items(args, 1 << warp);
}

template <class Word>
WARPMAX_DEVICE void copy_row(char* target, const char* source, int bytes) {
  for (uint32_t word = lane_index(); word < bytes / sizeof(Word); word += kLanes)
    reinterpret_cast<Word*>(target)[word] = reinterpret_cast<const Word*>(source)[word];
}

// Blocks along y share the new rows, a warp to each. Each block checks the whole sequence, so none
// waits for another.
WARPMAX_DEVICE void update_cache(const ChunkedArgs& args, int batch) {
  const CacheUpdate update(args, batch);
  const bool is_first = blockIdx.y == 0;
  if (!is_first && blockIdx.y * kPrepareWarps >= update.new_rows()) return;
  const bool fits = __syncthreads_and(update.fits({threadIdx.x, kPrepareThreads})) != 0;
  if (is_first && threadIdx.x == 0) args.refused[batch] = !fits;
  if (fits) {
    update.append({blockIdx.y * kPrepareWarps + warp_index(), gridDim.y * kPrepareWarps},
                  [&](char* target, const char* source, int bytes) {
                    size_of(args.type) == 2 ? copy_row<uint4>(target, source, bytes)
                                            : copy_row<uint32_t>(target, source, bytes);
                  });
  } else if (is_first) {
    update.refuse({warp_index(), kPrepareWarps}, [](char* target, int bytes) {
      for (int byte = lane_index(); byte < bytes; byte += kLanes)
        reinterpret_cast<uint8_t*>(target)[byte] = CacheUpdate::kNanByte;
    });
  }
}

__global__ void __launch_bounds__(kPrepareThreads)
    prepare_kernel(const __grid_constant__ ChunkedArgs args) {
  ptx::await_last_kernel();
  if (blockIdx.x > 0) {
    update_cache(args, blockIdx.x - 1);
  } else if (blockIdx.y == 0) {
    if (args.counter != nullptr && threadIdx.x == 0) *args.counter = 0;
    if (args.most_extra_items > 0) write_schedule(args);
  }
}

}  // namespace warpmax::attention::chunked
