// The query tiles that see a tile of keys: last tile first, and each for every head of the
// group. So all of a sequence's key tiles keep pace with each other, which deterministic order
// needs. Splits take these steps in turn, and the same ones in every key tile.
#pragma once

#include "warpmax/attention/schedule/key_tiles.cuh"
#include "warpmax/attention/schedule/key_work.h"

namespace warpmax::attention {

struct QueryStep {
  Work work;
  KeyTile tile;
  TileRows rows;
  int predecessor;  // 1 + the key tile that adds to this tile of dQ before this one, or 0
};

struct QueryPlace {
  int head;
  int tile;
};

// A whole warp walks these together.
template <int kRows, int kKeys, bool kMayHaveMask>
class QuerySteps {
 public:
  WARPMAX_DEVICE QuerySteps(const BackwardArgs& args, const KeyWork& item)
      : position_(item.query_tiles.end * args.heads_per_key_head.value()) {
    // To the split's own first position that lies past the end.
    if (item.splits > 1)
      position_ += item.splits - 1 - (position_ + item.splits - 1 - item.work.split) % item.splits;
    ahead_.cut = kMayHaveMask && args.is_masked;  // without a summary, in every step
  }

  WARPMAX_DEVICE bool advance(const BackwardArgs& args, const KeyWork& item) {
    const int last = item.query_tiles.begin * args.heads_per_key_head.value();
    if (!kMayHaveMask || !args.mask_summary) return (position_ -= item.splits) >= last;
    const uint32_t shown_later = ahead_.shown & ~1U;
    if (shown_later == 0) return read_summary(args, item, last);
    go_to_first_shown(item, position_, shown_later, ahead_.cut);
    return true;
  }

  WARPMAX_DEVICE QueryPlace place(const BackwardArgs& args, const KeyWork& item) const {
    return place_at(args, item, position_);
  }

  // `step.work` already has the item's sequence. All is read before anything is written, since
  // both are in shared memory.
  WARPMAX_DEVICE void describe(const BackwardArgs& args, const KeyWork& item,
                               QueryStep& step) const {
    const QueryPlace at = place(args, item);
    Work work = item.work;
    set_query_tile(args, at.head, at.tile, work);
    KeyTile tile{item.key, 0};
    if (!work.seen_by_all.contains(item.key, kKeys)) tile.flags |= KeyTile::kCutByBand;
    if (kMayHaveMask && (ahead_.cut & 1) != 0) tile.flags |= KeyTile::kCutByMask;
    static_cast<QueryTile&>(step.work) = work;
    step.tile = tile;
    step.rows = args.rows_of(work);
    if (args.orders_dq) step.predecessor = find_predecessor(args, item, at);
  }

 private:
  static WARPMAX_DEVICE QueryPlace place_at(const BackwardArgs& args, const KeyWork& item,
                                            uint32_t position) {
    const int member = args.heads_per_key_head.take_digit(position);
    return {static_cast<int>(item.work.key_head * args.heads_per_key_head.value()) + member,
            static_cast<int>(position)};
  }

  static WARPMAX_DEVICE int find_predecessor(const BackwardArgs& args, const KeyWork& item,
                                             QueryPlace at) {
    int predecessor = args.ragged() && *args.offsets_fall != 0 ? 0 : item.key / kKeys;
    if (kMayHaveMask && args.mask_summary) {
      predecessor = last_shown_before(args, {args, item.work, at.head, at.tile}, predecessor);
    }
    const bool sees =
        predecessor > 0 && item.seeing((predecessor - 1) * kKeys, kKeys, kRows).contains(at.tile);
    return sees ? predecessor : 0;
  }

  // 1 + the last key tile before `tile` that the summary shows, or 0. `tile` is shown, or is 0.
  static WARPMAX_DEVICE int last_shown_before(const BackwardArgs& args, SummaryRow row, int tile) {
    const Span span = row.span(args);
    if (!span.contains(tile)) return 0;
    const int cell = span.cell_of(tile);
    if (span.first_tile_of(cell) < tile) return tile;
    return __ldca(args.shown_before + row.offset(args) + cell);
  }

  static WARPMAX_DEVICE uint32_t state(const BackwardArgs& args, const KeyWork& item,
                                       int position) {
    const QueryPlace at = place_at(args, item, position);
    return SummaryRow(args, item.work, at.head, at.tile).state_of_tile(args, item.key / kKeys);
  }

  // Goes to the next step that the mask shows some of, if there is one. A lane reads each step.
  WARPMAX_DEVICE bool read_summary(const BackwardArgs& args, const KeyWork& item, int last) {
    for (; position_ - item.splits >= last; position_ -= kLanes * item.splits) {
      const int position = position_ - (1 + fresh_lane_index()) * item.splits;
      const uint32_t found = position < last ? 0 : state(args, item, position);
      const uint32_t shown = __ballot_sync(kAllLanes, (found & kShowsSome) != 0);
      if (shown == 0) continue;
      go_to_first_shown(item, position_ - item.splits, shown,
                        __ballot_sync(kAllLanes, (found & kHidesSome) != 0));
      return true;
    }
    return false;
  }

  // Bit i of `shown` and `cut` is for this item's ith step from `from` on.
  WARPMAX_DEVICE void go_to_first_shown(const KeyWork& item, int from, uint32_t shown,
                                        uint32_t cut) {
    const int skipped = __ffs(shown) - 1;
    position_ = from - skipped * item.splits;
    ahead_ = {shown >> skipped, cut >> skipped};
  }

  int position_;  // tile * the group's size + which of its heads
  // What the mask's summary says of this step, in bit 0, and of the next ones. Reading it in every
  // step would hold Hopper's producer up, and that has one register for it.
  struct {
    uint32_t shown : 16;
    uint32_t cut : 16;
  } ahead_{};
};

}  // namespace warpmax::attention
