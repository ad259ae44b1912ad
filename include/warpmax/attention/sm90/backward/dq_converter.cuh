// A warp that converts dQ from fp32 while the other warps go on, as each tile becomes complete and
// is still in L2. The kernel after this one converts what the block had no time for.
#pragma once

#include "warpmax/attention/sm90/backward/pipeline.cuh"
#include "warpmax/attention/tile/gradient_results.cuh"

namespace warpmax::attention::sm90::backward {

template <class Traits>
WARPMAX_DEVICE bool must_stop(Pipeline<Traits>& shared) {
  return __any_sync(kAllLanes, shared.last_item_loaded.is_over(0));
}

// Returns false if it must stop first. So it never depends on a block that may not be running.
template <class Traits>
WARPMAX_DEVICE bool await_additions(Pipeline<Traits>& shared, const int* count, int additions) {
  while (!__all_sync(kAllLanes, ptx::published_value(count) == additions)) {
    if (must_stop(shared)) return false;
    __nanosleep(1000);
  }
  return true;
}

// A part has 16 rows, and as many columns as there are registers for.
inline constexpr int kPartColumns = 32;

template <class Traits>
WARPMAX_DEVICE void convert_part(const BackwardArgs& args, const DqTile& tile, int row,
                                 int column) {
  testing::note_loop<Traits>();
  using T = typename Traits::T;
  const float scale = args.dq_dk_scale.as<float>();
  const auto values =
      DqRows(args.dq_of(tile.rows, Traits::kHeadSize), Traits::kHeadSize, row, column)
          .read<kPartColumns>();
  store_fragment<T>(values, {{scale, scale}}, args.head_size - column, [&](int number) {
    const int64_t offset = tile.offset + (row + number) * args.grad.q.strides.along[kQuery];
    return reinterpret_cast<T*>(args.grad.q.data + offset) + column;
  });
}

template <class Traits>
WARPMAX_DEVICE void run_dq_converter(const BackwardArgs& args, Pipeline<Traits>& shared) {
  constexpr int kRowParts = Traits::kHeadSize / kPartColumns;
  const DqTile& tile = shared.converted;
  for (uint32_t item = blockIdx.x; item < args.order.items(); item += gridDim.x) {
    __syncwarp();  // every lane is done with the last tile
    copy_words(args.dq_tiles[item], shared.converted);
    if (tile.key_tiles == 0) continue;
    const int* additions = args.dq_flags_of(tile.slot) + kAdditionsWord;
    if (!await_additions(shared, additions, tile.key_tiles * shared.kBlocks)) return;
    WARPMAX_NO_UNROLL
    for (uint32_t part = 0; (part / kRowParts + 1) * kWarpRows <= tile.rows.count; ++part) {
      const int row = part / kRowParts * kWarpRows;
      if (part % kRowParts == 0 && must_stop(shared)) return;
      convert_part<Traits>(args, tile, row, part % kRowParts * kPartColumns);
      __syncwarp();  // so that the tile is read again, and not kept in registers
      if (part % kRowParts == kRowParts - 1 && ptx::elected())
        args.dq_flags_of(tile.slot)[kConvertedRowsWord] = row + kWarpRows;
    }
  }
}

}  // namespace warpmax::attention::sm90::backward
