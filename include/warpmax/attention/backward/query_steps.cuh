// The query tiles that see a tile of keys: each head of the group in turn, last tile first.
#pragma once

#include "warpmax/attention/backward/work.h"
#include "warpmax/attention/key_tiles.cuh"

namespace warpmax::attention {

struct QueryStep {
  Work work;
  uint32_t flags;  // a KeyTile's
  uint32_t slot;
  int turn;  // 1 + the key tile that adds to these queries' sums before this one, or 0
};

// A whole warp walks these together.
template <int kRows, int kKeys, bool kMayHaveMask>
class QuerySteps {
 public:
  WARPMAX_DEVICE QuerySteps(const BackwardArgs& args, const KeyWork& item)
      : head_(item.work.key_head * args.heads_per_key_head.value()), tile_(item.query_tiles.end) {}

  WARPMAX_DEVICE bool advance(const BackwardArgs& args, const KeyWork& item) {
    const int end_head = (item.work.key_head + 1) * args.heads_per_key_head.value();
    for (; head_ < end_head; ++head_, tile_ = item.query_tiles.end) {
      if (kMayHaveMask && args.mask_summary) skip_hidden(args, item);
      if (--tile_ >= item.query_tiles.begin) return true;
    }
    return false;
  }

  WARPMAX_DEVICE int head() const { return head_; }
  WARPMAX_DEVICE int first_query() const { return tile_ * kRows; }

  // `step.work` already has the item's sequence.
  WARPMAX_DEVICE void describe(const BackwardArgs& args, const KeyWork& item,
                               QueryStep& step) const {
    set_query_tile(args, head_, tile_, step.work);
    const int key_tile = item.key / kKeys;
    step.flags = (step.work.seen_by_all.contains(item.key, kKeys) ? 0 : KeyTile::kCutByBand) |
                 ((state(args, item, tile_, key_tile) & kHidesSome) != 0 ? KeyTile::kCutByMask : 0);
    step.slot = args.slot(step.work);
    if (args.turns == nullptr) return;
    int turn = args.ragged() && args.offsets_fall() != 0 ? 0 : key_tile;
    for (; turn > 0; --turn) {
      if (!item.seeing((turn - 1) * kKeys, kKeys, kRows).contains(tile_))
        turn = 1;
      else if ((state(args, item, tile_, turn - 1) & kShowsSome) != 0)
        break;
    }
    step.turn = turn;
  }

 private:
  WARPMAX_DEVICE uint32_t state(const BackwardArgs& args, const KeyWork& item, int tile,
                                int key_tile) const {
    if (!kMayHaveMask || !args.hide) return kShowsSome;
    if (!args.mask_summary) return kShowsSome | kHidesSome;
    return __ldg(args.mask_summary.row<uint8_t>(RowIndex<int>{item.work.batch, head_, tile}) +
                 key_tile);
  }

  WARPMAX_DEVICE void skip_hidden(const BackwardArgs& args, const KeyWork& item) {
    for (; tile_ > item.query_tiles.begin; tile_ -= kLanes) {
      const int tile = tile_ - 1 - lane_index();
      const bool shows = tile >= item.query_tiles.begin &&
                         (state(args, item, tile, item.key / kKeys) & kShowsSome) != 0;
      if (const uint32_t shown = __ballot_sync(kAllLanes, shows); shown != 0) {
        tile_ -= __ffs(shown) - 1;
        return;
      }
    }
  }

  int head_;
  int tile_;
};

}  // namespace warpmax::attention
