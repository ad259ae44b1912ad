// One item of work, a tile of queries against the keys it sees, and how to find it.
#pragma once

#include "warpmax/attention/kernel_args.h"

namespace warpmax::attention {

struct TileRow {
  RowIndex<int> index;  // in its sequence; past the end it repeats the last row
  bool exists;
};

struct Work {
  int batch;
  int head;  // the first, if heads are packed
  int key_head;
  int tile;
  int first_query;
  int last_query;
  int split;
  Sequence queries;
  Sequence keys;
  Band band;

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

  WARPMAX_INLINE constexpr KeyRange<int> seen_by_all() const {
    return {visible(last_query).begin, visible(first_query).end};
  }

  // This split's share of the key tiles that the band shows some of.
  template <int kKeys>
  WARPMAX_INLINE constexpr KeyRange<int> key_tiles(const KernelArgs& args) const {
    const uint32_t begin = visible(first_query).begin;
    const uint32_t end = visible(last_query).end;
    if (begin >= end) return {};
    const int first = begin / kKeys;
    const int count = (end + kKeys - 1) / kKeys - first;
    return {first + static_cast<int>(args.splits.quotient(count * split)),
            first + static_cast<int>(args.splits.quotient(count * (split + 1)))};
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

// False for the items of a ragged batch that no tile has.
WARPMAX_INLINE bool find_work(const KernelArgs& args, uint32_t item, Work& work) {
  const TileIndex index = args.order[item];
  work.batch = index.batch;
  work.tile = index.tile;
  if (args.ragged()) {
    const auto first_tile = [&](int batch) {
      return args.tile_queries.quotient(args.packed_queries.start(batch)) + batch;
    };
    work.batch = last_starting_by(index.tile, args.size[kBatch], first_tile);
    work.tile -= first_tile(work.batch);
  }
  work.queries = args.queries_of(work.batch);
  const int tile_queries = args.tile_queries.value();
  const int64_t first_query = int64_t{work.tile} * tile_queries;
  if (first_query < 0 || first_query >= work.queries.length) return false;

  work.first_query = first_query;
  work.last_query = smaller(work.first_query + tile_queries, work.queries.length) - 1;
  work.head = index.head * args.packed_heads.value();
  work.key_head = args.heads_per_key_head.quotient(work.head);
  work.split = index.split;
  work.keys = args.keys_of(work.batch);
  work.band = Band::make(work.queries.length, work.keys.length, args.window);
  return true;
}

// Whether a token of a ragged batch's `out` is in a sequence.
WARPMAX_INLINE bool is_used_token(const Params& params, int token) {
  if (params.size[kBatch] == 0) return false;
  const Sequence sequence =
      params.queries_of(last_starting_by(token, params.size[kBatch], [&](int batch) {
        return static_cast<uint32_t>(params.packed_queries.start(batch));
      }));
  return token >= sequence.start && token - sequence.start < sequence.length;
}

}  // namespace warpmax::attention
