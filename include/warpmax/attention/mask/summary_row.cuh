// One row of the mask summary: what the masks show a tile of queries, in a byte for each cell.
// Without a compact mask, the cells are the key tiles.
#pragma once

#include "warpmax/attention/schedule/work.h"

namespace warpmax::attention {

// The key tiles that a row's cells stand for, 2^shift to a cell. All others are hidden. So a row
// has a bounded size, and a schedule never walks through the tiles before and behind its span.
struct alignas(kSpanBytes) Span {
  int begin;
  uint32_t tiles : 27;
  uint32_t shift : 5;

  WARPMAX_DEVICE int end() const { return begin + tiles; }
  WARPMAX_DEVICE int cells() const { return (tiles + (1 << shift) - 1) >> shift; }
  WARPMAX_DEVICE bool contains(int tile) const {
    return static_cast<uint32_t>(tile - begin) < tiles;
  }
  WARPMAX_DEVICE int cell_of(int tile) const { return (tile - begin) >> shift; }
  WARPMAX_DEVICE int first_tile_of(int cell) const { return begin + (cell << shift); }
};
static_assert(sizeof(Span) == kSpanBytes);

class SummaryRow {
 public:
  SummaryRow() = default;

  WARPMAX_DEVICE SummaryRow(const KernelArgs& args, RowIndex<int> index)
      : cells_(args.mask_summary.row<uint8_t>(index)) {}

  // `work` gives the sequence.
  WARPMAX_DEVICE SummaryRow(const KernelArgs& args, const Work& work, int head, int tile)
      : SummaryRow(args, {work.batch, head,
                          tile + tiles_before(args, work.queries, args.tile_queries, work.batch)}) {
  }

  WARPMAX_DEVICE Span span(const KernelArgs& args) const {
    constexpr uint32_t kAllTiles = (1 << 27) - 1;
    if (!args.summary_has_spans) return {0, kAllTiles, 0};
    return __builtin_bit_cast(Span, __ldca(reinterpret_cast<const uint2*>(cells_) - 1));
  }

  WARPMAX_DEVICE uint32_t state_of_cell(int cell) const { return __ldca(cells_ + cell); }

  WARPMAX_DEVICE uint32_t state_of_tile(const KernelArgs& args, int tile) const {
    const Span own = span(args);
    return own.contains(tile) ? state_of_cell(own.cell_of(tile)) : 0;
  }

  // Where its first cell is in a table that is laid out as the summary.
  WARPMAX_DEVICE int64_t offset(const KernelArgs& args) const {
    return reinterpret_cast<char*>(cells_) - args.mask_summary.data;
  }

  WARPMAX_DEVICE void set_span(Span span) const { reinterpret_cast<Span*>(cells_)[-1] = span; }
  WARPMAX_DEVICE void set_state(int cell, int state) const { cells_[cell] = state; }

 private:
  uint8_t* cells_ = nullptr;
};

// The `number`th row of a summary.
WARPMAX_DEVICE RowIndex<int> row_index(const SummaryShape& shape, uint32_t number) {
  const uint32_t tiles = shape.size[kQuery];
  const uint32_t heads = shape.size[kHead];
  return {static_cast<int>(number / tiles / heads), static_cast<int>(number / tiles % heads),
          static_cast<int>(number % tiles)};
}

}  // namespace warpmax::attention
