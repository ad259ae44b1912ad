// The summary of `ranges` and `hide_blocks`. A warp has a row of it, and takes its cells 32 at a
// time, as the bits of a word.
#pragma once

#include "warpmax/attention/mask/additive.cuh"
#include "warpmax/attention/mask/summary_row.cuh"
#include "warpmax/attention/schedule/key_work.h"

namespace warpmax::attention {

// Calls visit(runs) for the lane's share of a tile's rows.
template <class Visit>
WARPMAX_DEVICE void for_own_rows(const KernelArgs& args, const Work& work, Visit visit) {
  const int rows = (work.last_query + 1 - work.first_query) * args.packed_heads.value();
  for (int row = lane_index(); row < rows; row += kLanes)
    visit(args.ranges.of(work.token(work.row(args, row).index)));
}

// From the first key that the band and the ranges show the tile to the last.
WARPMAX_DEVICE Span find_span(const KernelArgs& args, const Work& work, int most_cells) {
  KeyRange<int> keys = work.seen_by_any();
  if (args.ranges) {
    Hull hull;
    for_own_rows(args, work, [&](const KeyRange<int>* runs) {
      for (int run = 0; run < args.ranges.runs; ++run) hull.add(within(runs[run], keys));
    });
    keys = {__reduce_min_sync(kAllLanes, hull.keys.begin),
            __reduce_max_sync(kAllLanes, hull.keys.end)};
  }
  if (keys.begin >= keys.end) return {};
  const KeyRange<int> tiles = tiles_of(args, keys);
  Span span{tiles.begin, static_cast<uint32_t>(tiles.end - tiles.begin), 0};
  while (span.cells() > most_cells) ++span.shift;
  return span;
}

// Bits [begin, end), as far as a word has them.
WARPMAX_DEVICE uint32_t bits_between(int begin, int end) {
  const auto below = [](int bit) {
    return ~static_cast<uint32_t>(~uint64_t{0} << clamped(bit, 0, kLanes));
  };
  return below(end) & ~below(begin);
}

// Of cell `first_cell` + the lane. A cell that only several runs cover together counts as cut.
WARPMAX_DEVICE int summarise_ranges(const KernelArgs& args, const Work& work, Span span,
                                    int first_cell) {
  const int cell_keys = args.tile_keys.value() << span.shift;
  const int first_key = span.first_tile_of(first_cell) * args.tile_keys.value();
  const int cell_log2 = __ffs(cell_keys) - 1;
  const auto rounded_down = [&](int key) { return (key - first_key) >> cell_log2; };
  const auto rounded_up = [&](int key) { return rounded_down(key + cell_keys - 1); };
  uint32_t shown = 0;
  uint32_t cut = 0;
  for_own_rows(args, work, [&](const KeyRange<int>* runs) {
    uint32_t covered = 0;
    for (int run = 0; run < args.ranges.runs; ++run) {
      const auto [begin, end] = within(runs[run], {0, work.keys.length});
      if (begin >= end) continue;
      shown |= bits_between(rounded_down(begin), rounded_up(end));
      covered |= bits_between(rounded_up(begin),
                              end == work.keys.length ? rounded_up(end) : rounded_down(end));
    }
    cut |= ~covered;
  });
  const auto own = [](uint32_t bits) {
    return (__reduce_or_sync(kAllLanes, bits) >> lane_index() & 1) != 0;
  };
  return (own(shown) ? kShowsSome : 0) | (own(cut) ? kHidesSome : 0);
}

// Beside `hide_blocks`, a cell is one key tile.
WARPMAX_DEVICE int summarise_blocks(const KernelArgs& args, const Work& work, int tile) {
  const int first_key = tile * args.tile_keys.value();
  const int end_key = smaller<int>(first_key + args.tile_keys.value(), work.keys.length);
  const int heads = args.hide_blocks.view.strides.along[kHead] != 0 ? args.packed_heads.value() : 1;
  int state = 0;
  for (int head = work.head; head < work.head + heads; ++head) {
    for (int query = work.first_query / kBlockUnit * kBlockUnit; query <= work.last_query;
         query += kBlockUnit) {
      for (int key = first_key; key < end_key; key += kBlockUnit)
        state |= args.hide_blocks.hides({work.batch, head, query}, key) ? kHidesSome : kShowsSome;
    }
  }
  return state;
}

// Of two masks together.
WARPMAX_DEVICE int joined_state(int one, int other) {
  return (one & other & kShowsSome) | ((one | other) & kHidesSome);
}

// It writes every row's span, so that whatever a ragged batch's offsets hold, the main kernel reads
// no cell that was not written. `query_bounds` is optional, and starts as zeros.
__global__ void __launch_bounds__(kSummaryThreads)
    summarise_compact_masks_kernel(const __grid_constant__ KernelArgs args,
                                   const SummaryShape shape, const View query_bounds) {
  ptx::await_last_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0 && args.counter != nullptr) *args.counter = 0;
  const int64_t number = (int64_t{blockIdx.x} * kSummaryThreads + threadIdx.x) / kLanes;
  if (number >= shape.rows()) return;
  const RowIndex<int> index = row_index(shape, number);
  const SummaryRow row(args, index);
  TileIndex tile{static_cast<uint32_t>(index.batch), args.packed_heads.quotient(index.head),
                 static_cast<uint32_t>(index.query), 0};
  if (args.ragged()) find_sequence(args.packed_queries, args.tile_queries, args.size[kBatch], tile);
  Work work;
  const Span span = start_tile(args, tile, work) ? find_span(args, work, shape.size[kKey]) : Span{};
  if (lane_index() == 0) row.set_span(span);

  for (int first_cell = 0; first_cell < span.cells(); first_cell += kLanes) {
    int state = args.ranges ? summarise_ranges(args, work, span, first_cell) : kShowsSome;
    const int cell = first_cell + lane_index();
    if (cell >= span.cells()) continue;
    const int begin = span.first_tile_of(cell);
    if (args.hide_blocks) state = joined_state(state, summarise_blocks(args, work, begin));
    row.set_state(cell, state);
    if (!query_bounds || (state & kShowsSome) == 0) continue;
    for (int key_tile = begin; key_tile < smaller(span.first_tile_of(cell + 1), span.end());
         ++key_tile) {
      QueryBounds* bounds = QueryBounds::of(args, query_bounds, work, key_tile);
      atomicMax(&bounds->reversed_begin, QueryBounds::reversed(work.tile));
      atomicMax(&bounds->end, work.tile + 1);
    }
  }
}

}  // namespace warpmax::attention
