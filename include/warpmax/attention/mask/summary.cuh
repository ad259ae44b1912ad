// Reads the masks once, and notes what each tile shows. That and the band are all that a schedule
// knows of them.
#pragma once

#include "warpmax/attention/mask/additive.cuh"
#include "warpmax/attention/mask/bits.cuh"

namespace warpmax::attention {

// The block's answer for one tile: whether `hide` shows some of it, and whether it hides some.
WARPMAX_DEVICE int summarise_hide(const KernelArgs& args, const char* corner, int rows, int keys) {
  const int64_t* strides = args.hide.strides.along;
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
  return (__syncthreads_or(shown != 0) ? kShowsSome : 0) |
         (__syncthreads_or(hidden != 0) ? kHidesSome : 0);
}

// A block to a tile.
__global__ void __launch_bounds__(kSummaryThreads)
    summarise_mask_kernel(const __grid_constant__ KernelArgs args, const SummaryShape shape) {
  ptx::await_last_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0 && args.counter != nullptr) *args.counter = 0;
  uint32_t digits = blockIdx.x;
  int index[kAxes];
  WARPMAX_UNROLL
  for (int axis = kKey; axis >= kBatch; --axis) {
    index[axis] = digits % static_cast<uint32_t>(shape.size[axis]);
    digits /= static_cast<uint32_t>(shape.size[axis]);
  }
  const RowIndex<int> first{index[kBatch], index[kHead],
                            index[kQuery] * static_cast<int>(args.tile_queries.value())};
  const int key = index[kKey] * args.tile_keys.value();
  const int keys = smaller<int>(args.tile_keys.value(), args.size[kKey] - key);
  const auto rows_of = [&](const View& mask) {
    if (mask.strides.along[kQuery] == 0) return 1;
    return smaller<int>(args.tile_queries.value(), args.size[kQuery] - first.query);
  };

  int state = kShowsSome;
  if (args.hide) {
    state = summarise_hide(args, args.hide.row(first) + key * args.hide.strides.along[kKey],
                           rows_of(args.hide), keys);
  }
  if (shape.has_bias && (state & kShowsSome) != 0) {
    state =
        (state & kHidesSome) | with_type(args.bias_type, [&]<class Bias>(Bias) {
          return summarise_bias(args, args.bias.row<Bias>(first) + key, rows_of(args.bias), keys);
        });
  }
  if (threadIdx.x == 0) args.mask_summary.data[blockIdx.x] = static_cast<char>(state);
}

// Writes for each tile 1 + the last key tile before it that is shown, or 0. A warp to a row of the
// summary.
__global__ void __launch_bounds__(kSummaryThreads)
    link_shown_tiles_kernel(const uint8_t* summary, const SummaryShape shape, int* shown_before) {
  ptx::await_last_kernel();
  const int64_t row = (int64_t{blockIdx.x} * kSummaryThreads + threadIdx.x) / kLanes;
  if (row >= shape.rows()) return;
  const int tiles = shape.size[kKey];
  int latest = 0;
  for (int first = 0; first < tiles; first += kLanes) {
    const int tile = first + lane_index();
    const uint32_t shown =
        __ballot_sync(kAllLanes, tile < tiles && (summary[row * tiles + tile] & kShowsSome) != 0);
    const auto latest_of = [&](uint32_t bits) {
      return bits != 0 ? first + kLanes - __clz(bits) : latest;
    };
    if (tile < tiles) shown_before[row * tiles + tile] = latest_of(shown & ~(~0U << lane_index()));
    latest = latest_of(shown);
  }
}

}  // namespace warpmax::attention
