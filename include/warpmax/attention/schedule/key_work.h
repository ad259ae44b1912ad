// One item of the backward pass: a tile of one key head's keys, against the queries that see them,
// or against a split of those.
#pragma once

#include "warpmax/attention/plan/backward_args.h"

namespace warpmax::attention {

// The Work::split of an item that has all its tile's steps.
inline constexpr int kNotSplit = -1;

struct KeyWork {
  Work work;  // the sequence, the key head and the split
  int key;    // the first
  KeyRange<int> query_tiles;
  int splits;  // its sequence's own number, which take a tile's steps in turn

  // The tiles of `rows` queries that the band shows some of `keys` keys from `first` on.
  WARPMAX_INLINE KeyRange<int> seeing(int first, int keys, int rows) const {
    const int last = smaller(first + keys, work.keys.length) - 1;
    const int begin = larger(first - work.band.end + 1, 0);
    const int end = smaller(last - work.band.begin + 1, work.queries.length);
    return begin < end ? KeyRange<int>{begin / rows, (end - 1) / rows + 1} : KeyRange<int>{};
  }
};

// From the first query tile that a compact mask shows a key tile to the last. Both numbers are
// maxima, so zeros mean none.
struct alignas(kQueryBoundsBytes) QueryBounds {
  int reversed_begin;
  int end;

  static WARPMAX_INLINE constexpr int reversed(int tile) { return INT32_MAX - tile; }

  static WARPMAX_INLINE QueryBounds* of(const KernelArgs& args, const View& table, const Work& work,
                                        int tile) {
    tile += tiles_before(args, work.keys, args.tile_keys, work.batch);
    return table.row<QueryBounds>(RowIndex<int>{work.batch, work.key_head, tile});
  }

  WARPMAX_INLINE KeyRange<int> among(KeyRange<int> tiles) const {
    return within({reversed(reversed_begin), end}, tiles);
  }
};

// `index.head` is a key head. False if a sequence has no such tile, or is too short for the split.
WARPMAX_INLINE bool start_key_tile(const BackwardArgs& args, TileIndex index, KeyWork& found) {
  if (args.ragged()) find_sequence(args.packed_keys, args.tile_keys, args.size[kBatch], index);
  start_sequence(args, index.batch, found.work);
  const int keys = args.tile_keys.value();
  if (index.tile >= args.tile_keys.quotient(found.work.keys.length + keys - 1)) return false;
  found.work.key_head = index.head;
  found.key = index.tile * keys;
  found.query_tiles = found.seeing(found.key, keys, args.tile_queries.value());
  const uint32_t last_tile = args.tile_queries.quotient(larger(found.work.queries.length - 1, 0));
  const uint32_t last_step = (last_tile + 1) * args.heads_per_key_head.value() - 1;
  found.splits = smaller(args.split_steps.quotient(last_step) + 1, args.step_splits.value());
  found.work.split = found.splits > 1 ? static_cast<int>(index.split) : kNotSplit;
  return static_cast<int>(index.split) < found.splits;
}

// Each split of a key head is a plane of the order, whose key tiles come in rising order. Under a
// causal mask that is the longest first, and a tile that waits for its predecessor only ever waits
// for an earlier item.
WARPMAX_INLINE bool find_key_work(const BackwardArgs& args, uint32_t item, KeyWork& found) {
  TileIndex index = args.key_order[item];
  index.tile = args.plane_key_tiles - 1 - index.tile;
  index.split = args.step_splits.take_digit(index.head);
  return start_key_tile(args, index, found);
}

// Spares an item the search through query tiles that lie outside its bounds.
WARPMAX_INLINE void narrow_to_masks(const BackwardArgs& args, KeyWork& item) {
  if (!args.query_bounds) return;
  const int tile = static_cast<int>(args.tile_keys.quotient(item.key));
  item.query_tiles =
      QueryBounds::of(args, args.query_bounds, item.work, tile)->among(item.query_tiles);
}

}  // namespace warpmax::attention
