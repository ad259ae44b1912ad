// Gives zeros, and an `lse` of -inf, to the tokens of a ragged batch that are in no sequence.
#pragma once

#include "warpmax/attention/warp.cuh"
#include "warpmax/attention/work.h"

namespace warpmax::attention {

inline constexpr int kClearingThreads = 128;

// Each lane looks a token up, and the warp then clears those that need it. Blocks along y share
// the heads.
template <class T>
__global__ void __launch_bounds__(kClearingThreads)
    clear_unused_tokens_kernel(const __grid_constant__ Params params) {
  const int lane = lane_index();
  const int token = blockIdx.x * kClearingThreads + threadIdx.x;
  uint32_t unused =
      __ballot_sync(kAllLanes, token < params.out_tokens() && !is_used_token(params, token));
  for (; unused != 0; unused &= unused - 1) {
    for (int head = blockIdx.y; head < params.size[kHead]; head += gridDim.y) {
      const RowIndex<int> row{0, head, token - lane + __ffs(unused) - 1};
      for (int d = lane; d < params.value_size; d += kLanes) params.out.row<T>(row)[d] = T(0.0F);
      if (lane == 0 && params.lse) *params.lse.row<Accumulator<T>>(row) = -INFINITY;
    }
  }
}

}  // namespace warpmax::attention
