// Reads `hide` once, and notes for each tile whether it shows some keys and whether it hides some.
#pragma once

#include "warpmax/attention/mask/bits.cuh"

namespace warpmax::attention {

inline constexpr int kSummaryThreads = 128;

struct SummaryShape {
  int64_t size[kAxes];
  int tile_keys;

  constexpr int64_t tiles() const { return size[kBatch] * size[kHead] * size[kQuery] * size[kKey]; }
};

// A block to a tile.
__global__ void __launch_bounds__(kSummaryThreads)
    summarise_mask_kernel(const __grid_constant__ KernelArgs args, const SummaryShape shape) {
  if (blockIdx.x == 0 && threadIdx.x == 0 && args.counter != nullptr) *args.counter = 0;
  uint32_t digits = blockIdx.x;
  int index[kAxes];
  WARPMAX_UNROLL
  for (int axis = kKey; axis >= kBatch; --axis) {
    index[axis] = digits % static_cast<uint32_t>(shape.size[axis]);
    digits /= static_cast<uint32_t>(shape.size[axis]);
  }
  const int64_t* strides = args.hide.strides.along;
  const int query = index[kQuery] * args.tile_queries.value();
  const int key = index[kKey] * shape.tile_keys;
  const int rows =
      strides[kQuery] == 0 ? 1 : smaller<int>(args.tile_queries.value(), args.size[kQuery] - query);
  const int keys = smaller<int>(shape.tile_keys, args.size[kKey] - key);
  const char* corner =
      args.hide.row(RowIndex<int>{index[kBatch], index[kHead], query}) + key * strides[kKey];

  uint32_t shown = 0;
  uint32_t hidden = 0;
  if (args.hide_has_vectors && keys % 16 == 0) {
    for (int column = threadIdx.x % 8 * 16; column < keys; column += 8 * 16) {
#pragma unroll 8
      for (int row = threadIdx.x / 8; row < rows; row += kSummaryThreads / 8) {
        const uint4 bytes =
            __ldg(reinterpret_cast<const uint4*>(corner + row * strides[kQuery] + column));
        hidden |= bytes.x | bytes.y | bytes.z | bytes.w;
        shown |= kTopBits ^ (nonzero_bytes(bytes.x) & nonzero_bytes(bytes.y) &
                             nonzero_bytes(bytes.z) & nonzero_bytes(bytes.w));
      }
    }
  } else {
    for (int column = threadIdx.x; column < keys; column += kSummaryThreads) {
#pragma unroll 8
      for (int row = 0; row < rows; ++row) {
        const char byte = __ldg(corner + row * strides[kQuery] + column * strides[kKey]);
        hidden |= byte != 0;
        shown |= byte == 0;
      }
    }
  }
  const int state = (__syncthreads_or(shown != 0) ? kShowsSome : 0) |
                    (__syncthreads_or(hidden != 0) ? kHidesSome : 0);
  if (threadIdx.x == 0) args.mask_summary.data[blockIdx.x] = static_cast<char>(state);
}

}  // namespace warpmax::attention
