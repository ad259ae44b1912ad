// Fills in the results of the tokens of a ragged batch that are in no sequence.
#pragma once

#include "warpmax/attention/schedule/unused_rows.h"
#include "warpmax/mma/warp.cuh"

namespace warpmax::attention {

inline constexpr int kClearingThreads = 128;

// Each lane looks a token up, and the warp then fills those that need it. Blocks along y share
// the heads.
__global__ void __launch_bounds__(kClearingThreads)
    fill_unused_rows_kernel(const __grid_constant__ UnusedResults results) {
  const auto& [side, first, second] = results;
  const int lane = lane_index();
  const int token = blockIdx.x * kClearingThreads + threadIdx.x;
  uint32_t unused = __ballot_sync(kAllLanes, token < side.packing.tokens && !side.uses(token));
  const auto fill = [&](const UnusedRows& rows, int at) {
    for (int head = blockIdx.y; rows.view && head < rows.heads; head += gridDim.y) {
      for (int d = lane; d < rows.features; d += kLanes) rows.fill_element({0, head, at}, d);
    }
  };
  for (; unused != 0; unused &= unused - 1) {
    fill(first, token - lane + __ffs(unused) - 1);
    fill(second, token - lane + __ffs(unused) - 1);
  }
}

}  // namespace warpmax::attention
