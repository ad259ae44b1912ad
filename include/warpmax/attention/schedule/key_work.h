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
  int splits;  // this tile's own number, which take its steps in turn

  // The tiles of `rows` queries that the band shows some of `keys` keys from `first` on.
  WARPMAX_INLINE KeyRange<int> seeing(int first, int keys, int rows) const {
    const int last = smaller(first + keys, work.keys.length) - 1;
    const int begin = larger(first - work.band.end + 1, 0);
    const int end = smaller(last - work.band.begin + 1, work.queries.length);
    return begin < end ? KeyRange<int>{begin / rows, (end - 1) / rows + 1} : KeyRange<int>{};
  }
};

// A sequence's key tiles come in rising order. Under a causal mask that is the longest first, and a
// tile that waits for its predecessor only ever waits for an earlier item, as a tile's splits are
// adjacent. False for the items that no tile has, or that their tile is too short for.
WARPMAX_INLINE bool find_key_work(const BackwardArgs& args, uint32_t item, KeyWork& found) {
  TileIndex index = args.key_order[item];
  index.tile = args.plane_key_tiles - 1 - index.tile;
  if (args.ragged()) find_sequence(args.packed_keys, args.tile_keys, args.size[kBatch], index);
  start_sequence(args, index.batch, found.work);
  const int keys = args.tile_keys.value();
  if (index.tile >= args.tile_keys.quotient(found.work.keys.length + keys - 1)) return false;
  found.work.key_head = index.head;
  found.key = index.tile * keys;
  found.query_tiles = found.seeing(found.key, keys, args.tile_queries.value());
  const int steps =
      (found.query_tiles.end - found.query_tiles.begin) * args.heads_per_key_head.value();
  found.splits =
      smaller(args.split_steps.quotient(larger(steps - 1, 0)) + 1, args.key_order.splits());
  found.work.split = found.splits > 1 ? static_cast<int>(index.split) : kNotSplit;
  return static_cast<int>(index.split) < found.splits;
}

}  // namespace warpmax::attention
