// Reads the masks once, and notes what each tile shows. That and the band are all that a schedule
// knows of them.
#pragma once

#include "warpmax/attention/mask/additive.cuh"
#include "warpmax/attention/mask/bits.cuh"
#include "warpmax/attention/mask/compact.cuh"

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

// A block to a cell. Where there is a compact mask, this follows its summary and adds `hide` to it.
__global__ void __launch_bounds__(kSummaryThreads)
    summarise_mask_kernel(const __grid_constant__ KernelArgs args, const SummaryShape shape) {
  ptx::await_last_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0 && args.counter != nullptr) *args.counter = 0;
  const uint32_t cells = shape.size[kKey];
  const int cell = blockIdx.x % cells;
  const RowIndex<int> index = row_index(shape, blockIdx.x / cells);
  const SummaryRow row(args, index);
  const Span span = row.span(args);
  if (cell >= span.cells()) return;
  int state = shape.has_spans ? row.state_of_cell(cell) : kShowsSome;
  if ((state & kShowsSome) == 0) return;

  const RowIndex<int> first{index.batch, index.head,
                            index.query * static_cast<int>(args.tile_queries.value())};
  const int key = span.first_tile_of(cell) * args.tile_keys.value();
  const int keys = smaller<int>(args.tile_keys.value() << span.shift, args.size[kKey] - key);
  const auto rows_of = [&](const View& mask) {
    if (mask.strides.along[kQuery] == 0) return 1;
    return smaller<int>(args.tile_queries.value(), args.size[kQuery] - first.query);
  };

  if (args.hide) {
    const char* corner = args.hide.row(first) + key * args.hide.strides.along[kKey];
    state = joined_state(state, summarise_hide(args, corner, rows_of(args.hide), keys));
  }
  if (shape.has_bias && (state & kShowsSome) != 0) {
    state =
        (state & kHidesSome) | with_type(args.bias_type, [&]<class Bias>(Bias) {
          return summarise_bias(args, args.bias.row<Bias>(first) + key, rows_of(args.bias), keys);
        });
  }
  if (threadIdx.x == 0) row.set_state(cell, state);
}

// Writes for each cell 1 + the last key tile before it that is shown, or 0. A warp to a row of the
// summary.
__global__ void __launch_bounds__(kSummaryThreads)
    link_shown_tiles_kernel(const __grid_constant__ KernelArgs args, const SummaryShape shape,
                            int* shown_before) {
  ptx::await_last_kernel();
  const int64_t number = (int64_t{blockIdx.x} * kSummaryThreads + threadIdx.x) / kLanes;
  if (number >= shape.rows()) return;
  const SummaryRow row(args, row_index(shape, number));
  const Span span = row.span(args);
  const int cells = smaller<int>(span.cells(), shape.size[kKey]);
  int latest = 0;
  for (int first = 0; first < cells; first += kLanes) {
    const int cell = first + lane_index();
    const uint32_t shown =
        __ballot_sync(kAllLanes, cell < cells && (row.state_of_cell(cell) & kShowsSome) != 0);
    const auto latest_of = [&](uint32_t bits) {
      return bits != 0 ? span.first_tile_of(first + kLanes - __clz(bits)) : latest;
    };
    if (cell < cells)
      shown_before[row.offset(args) + cell] = latest_of(shown & ~(~0U << lane_index()));
    latest = latest_of(shown);
  }
}

}  // namespace warpmax::attention
