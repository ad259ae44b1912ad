// One item of work, a tile of queries against the keys it sees, and how to find it.
#pragma once

#include "warpmax/attention/plan/kernel_args.h"

namespace warpmax::attention {

struct TileRow {
  RowIndex<int> index;  // in its sequence; past the end it repeats the last row
  bool exists;
};

struct QueryTile {
  int head;  // the first, if heads are packed
  int key_head;
  int tile;
  int first_query;
  int last_query;
  KeyRange<int> seen_by_all;
};

struct Work : QueryTile {
  int batch;
  int split;  // which partial results it writes
  Sequence queries;
  Sequence keys;
  BandOf<int> band;
  KeyRange<int> key_tiles;  // this split's share of those that the band shows some of

  // Packed heads alternate, so that a tile's queries stay consecutive.
  WARPMAX_INLINE constexpr TileRow row(const KernelArgs& args, uint32_t number) const {
    const int packed_head = args.packed_heads.take_digit(number);
    const int query = first_query + number;
    return {{batch, head + packed_head, smaller(query, last_query)}, query <= last_query};
  }

  // The same row in q and out.
  WARPMAX_INLINE constexpr RowIndex<int> token(RowIndex<int> row) const {
    return {row.batch, row.head, queries.start + row.query};
  }

  WARPMAX_INLINE constexpr RowIndex<int> key_token(int key) const {
    return {batch, key_head, keys.start + key};
  }

  WARPMAX_INLINE constexpr KeyRange<int> visible(int query) const {
    return band.visible(query, keys.length);
  }

  WARPMAX_INLINE constexpr KeyRange<int> seen_by_any() const {
    return {visible(first_query).begin, visible(last_query).end};
  }
};

// The last of `count` entries whose non-decreasing `start` is at most `position`, or else the
// first.
template <class Start>
WARPMAX_INLINE int last_starting_by(uint32_t position, int count, Start start) {
  int low = 0;
  while (count > 1) {
    const int half = count / 2;
    if (start(low + half) <= position) low += half;
    count -= half;
  }
  return low;
}

// Sequence b of a ragged batch starts at this tile, which needs no prefix sum. Some tiles between
// sequences belong to none.
WARPMAX_INLINE uint32_t first_tile(int first_token, const Divisor& tile_tokens, int batch) {
  return tile_tokens.quotient(first_token) + batch;
}

// The same for any call, where a dense batch's sequences each start at tile 0. It has no branch,
// which would cost Hopper's producer registers.
WARPMAX_INLINE int tiles_before(const KernelArgs& args, Sequence tokens, const Divisor& tile_tokens,
                                int batch) {
  return static_cast<int>(first_tile(tokens.start, tile_tokens, args.ragged() ? batch : 0));
}

// From a tile of a whole ragged batch to one of a sequence.
WARPMAX_INLINE void find_sequence(const Packing& packing, const Divisor& tile_tokens, int batches,
                                  TileIndex& index) {
  const auto start = [&](int batch) {
    return first_tile(packing.start(batch), tile_tokens, batch);
  };
  index.batch = last_starting_by(index.tile, batches, start);
  index.tile -= start(index.batch);
}

// Args is KernelArgs, or ChunkedArgs, whose keys may be a cache's.
template <class Args>
WARPMAX_INLINE void start_sequence(const Args& args, int batch, Work& work) {
  work.batch = batch;
  work.queries = args.queries_of(batch);
  work.keys = args.keys_of(batch);
  work.band = BandOf<int>::make(work.queries.length, work.keys.length, args.window_left,
                                args.window_right, args.window.top_left);
}

WARPMAX_INLINE void set_query_tile(const KernelArgs& args, int head, int tile, Work& work) {
  work.head = head;
  work.key_head = args.heads_per_key_head.quotient(head);
  work.tile = tile;
  work.first_query = tile * args.tile_queries.value();
  work.last_query =
      smaller<int>(work.first_query + args.tile_queries.value(), work.queries.length) - 1;
  work.seen_by_all = {work.visible(work.last_query).begin, work.visible(work.first_query).end};
}

// The tiles that hold some keys.
WARPMAX_INLINE KeyRange<int> tiles_of(const KernelArgs& args, KeyRange<int> keys) {
  const int first = args.tile_keys.quotient(keys.begin);
  const int end = keys.begin < keys.end ? args.tile_keys.quotient(keys.end - 1) + 1 : first;
  return {first, end};
}

// Of a ragged batch's sequence. An empty one has a chunk too, which writes its results.
WARPMAX_INLINE uint32_t chunk_count(const KernelArgs& args, Sequence keys) {
  return args.chunk_keys.quotient(larger(keys.length - 1, 0)) + 1;
}

// False if the sequence has no such tile.
template <class Args>
WARPMAX_INLINE bool start_tile(const Args& args, TileIndex index, Work& work) {
  start_sequence(args, index.batch, work);
  if (int64_t{index.tile} * args.tile_queries.value() >= work.queries.length) return false;
  set_query_tile(args, index.head * args.packed_heads.value(), index.tile, work);
  work.key_tiles = tiles_of(args, work.seen_by_any());
  return true;
}

// An item of a plan that splits no keys. False for the items of a ragged batch that no tile has.
template <class Args>
WARPMAX_INLINE bool find_work(const Args& args, uint32_t item, Work& work) {
  TileIndex index = args.order[item];
  if (args.numbering == Numbering::kByQueryTile)
    find_sequence(args.packed_queries, args.tile_queries, args.size[kBatch], index);
  return start_tile(args, index, work);
}

WARPMAX_INLINE uint32_t item_count(const KernelArgs& args) { return args.order.items(); }

// As find_work(), for any plan. A split has one chunk of the keys, and chunks lie at multiples of
// their length. A dense call counts them from the first that the tile sees.
WARPMAX_INLINE bool find_split_work(const KernelArgs& args, uint32_t item, Work& work) {
  if (args.split_sums == nullptr) return find_work(args, item, work);
  TileIndex index = args.order[item];
  work.split = index.batch * args.order.splits() + index.split;
  if (args.ragged()) {
    TileIndex chunk{.tile = index.split};
    find_sequence(args.packed_keys, args.chunk_keys, args.size[kBatch], chunk);
    index = {chunk.batch, index.head, index.tile, chunk.tile};
  }
  if (!start_tile(args, index, work)) return false;
  if (args.ragged() && index.split >= chunk_count(args, work.keys)) return false;
  const auto [begin, end] = work.seen_by_any();
  const int length = args.chunk_keys.value();
  const int first = (index.split + (args.ragged() ? 0 : args.chunk_keys.quotient(begin))) * length;
  work.key_tiles = tiles_of(args, {larger(begin, first), smaller(end, first + length)});
  return true;
}

}  // namespace warpmax::attention
