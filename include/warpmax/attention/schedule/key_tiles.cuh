// The key tiles that a tile of queries sees, last first.
#pragma once

#include "warpmax/attention/mask/summary_row.cuh"
#include "warpmax/mma/warp.cuh"

namespace warpmax::attention {

struct KeyTile {
  static constexpr uint32_t kCutByBand = 1;  // or by the end of the keys
  static constexpr uint32_t kCutByMask = 2;

  int key;  // the first
  uint32_t flags;

  // Where no summary says what the mask shows.
  static WARPMAX_DEVICE KeyTile of(const KernelArgs& args, const Work& work, int key, int keys) {
    return {key, (work.seen_by_all.contains(key, keys) ? 0 : kCutByBand) |
                     (args.is_masked ? kCutByMask : 0)};
  }

  WARPMAX_DEVICE bool is(uint32_t flag) const { return (flags & flag) != 0; }
};

// A whole warp walks these together.
template <int kKeys, bool kMayHaveMask>
class KeyTiles {
 public:
  WARPMAX_DEVICE KeyTiles(const KernelArgs& args, const Work& work) : end_(work.key_tiles.end) {
    if (kMayHaveMask && args.mask_summary) summary_ = {args, work, work.head, work.tile};
  }

  WARPMAX_DEVICE bool next(const KernelArgs& args, const Work& work, KeyTile& tile) {
    bool cut_by_mask = kMayHaveMask && args.is_masked;
    if (kMayHaveMask && args.mask_summary) cut_by_mask = skip_hidden(args, work.key_tiles.begin);
    if (end_ <= work.key_tiles.begin) return false;
    tile.key = --end_ * kKeys;
    tile.flags = (work.seen_by_all.contains(tile.key, kKeys) ? 0 : KeyTile::kCutByBand) |
                 (cut_by_mask ? KeyTile::kCutByMask : 0);
    return true;
  }

 private:
  // Returns whether the mask hides part of the tile that it stops at.
  WARPMAX_DEVICE bool skip_hidden(const KernelArgs& args, int begin) {
    const Span span = summary_.span(args);
    begin = larger(begin, span.begin);
    end_ = smaller(end_, span.end());
    while (end_ > begin) {
      const int last = span.cell_of(end_ - 1);
      const int cell = last - lane_index();
      const uint32_t state = cell >= span.cell_of(begin) ? summary_.state_of_cell(cell) : 0;
      const uint32_t shown = __ballot_sync(kAllLanes, (state & kShowsSome) != 0);
      const int skipped = __clz(__brev(shown));  // all 32 if none is shown
      end_ = smaller(end_, span.begin + (last + 1 - skipped) * (1 << span.shift));
      if (shown != 0)
        return (__ballot_sync(kAllLanes, (state & kHidesSome) != 0) >> skipped & 1) != 0;
    }
    end_ = 0;
    return false;
  }

  int end_;
  SummaryRow summary_;
};

}  // namespace warpmax::attention
