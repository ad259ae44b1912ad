// The key tiles that a tile of queries sees, last first.
#pragma once

#include "warpmax/attention/warp.cuh"
#include "warpmax/attention/work.h"

namespace warpmax::attention {

struct KeyTile {
  static constexpr uint32_t kCutByBand = 1;  // or by the end of the keys
  static constexpr uint32_t kCutByMask = 2;

  int key;  // the first
  uint32_t flags;

  WARPMAX_DEVICE bool is(uint32_t flag) const { return (flags & flag) != 0; }
};

// A whole warp walks these together.
template <int kKeys, bool kMayHaveMask>
class KeyTiles {
 public:
  WARPMAX_DEVICE KeyTiles(const KernelArgs& args, const Work& work)
      : remaining_(work.key_tiles<kKeys>(args)), seen_by_all_(work.seen_by_all()) {
    if (kMayHaveMask && args.mask_summary) {
      summary_ = args.mask_summary.row<uint8_t>(RowIndex<int>{work.batch, work.head, work.tile});
    }
  }

  WARPMAX_DEVICE bool next(const KernelArgs& args, KeyTile& tile) {
    bool cut_by_mask = kMayHaveMask && args.hide;
    if (kMayHaveMask && args.mask_summary) cut_by_mask = skip_hidden();
    if (remaining_.end <= remaining_.begin) return false;
    tile.key = --remaining_.end * kKeys;
    tile.flags = (seen_by_all_.contains(tile.key, kKeys) ? 0 : KeyTile::kCutByBand) |
                 (cut_by_mask ? KeyTile::kCutByMask : 0);
    return true;
  }

 private:
  // Returns whether the mask hides part of the tile that it stops at.
  WARPMAX_DEVICE bool skip_hidden() {
    for (; remaining_.end > remaining_.begin; remaining_.end -= kLanes) {
      const int tile = remaining_.end - 1 - lane_index();
      const uint32_t state = tile >= remaining_.begin ? __ldg(summary_ + tile) : 0;
      const uint32_t shown = __ballot_sync(kAllLanes, (state & kShowsSome) != 0);
      if (shown == 0) continue;
      const int skipped = __ffs(shown) - 1;
      remaining_.end -= skipped;
      return (__ballot_sync(kAllLanes, (state & kHidesSome) != 0) >> skipped & 1) != 0;
    }
    return false;
  }

  KeyRange<int> remaining_;
  KeyRange<int> seen_by_all_;
  const uint8_t* summary_ = nullptr;
};

}  // namespace warpmax::attention
