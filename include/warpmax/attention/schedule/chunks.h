// How a sequence's keys are split among items, by its true length.
//
// Chunks lie at multiples of their length, and are taken last first. A tile's first split has a run
// of them, whose length the device chooses for the whole call. The other splits are extra items. In
// a batch-invariant call each has one chunk, so that a row's chunks are always folded one by one,
// in order, by the first split's block or after it.
#pragma once

#include "warpmax/attention/plan/chunked_args.h"
#include "warpmax/attention/schedule/work.h"

namespace warpmax::attention {

inline constexpr int kFirstSplit = -1;  // in Work::split, which otherwise numbers the extra item
inline constexpr int kAllChunks = kMaxLength / kShortestChunkKeys;

// The keys that some query of a sequence sees.
WARPMAX_INLINE KeyRange<int> keys_in_use(const KernelArgs& args, Sequence queries, Sequence keys) {
  if (queries.length == 0) return {keys.length, keys.length};
  const auto band = BandOf<int>::make(queries.length, keys.length, args.window_left,
                                      args.window_right, args.window.top_left);
  return {band.visible(0, keys.length).begin, band.visible(queries.length - 1, keys.length).end};
}

class SequenceSplits {
 public:
  WARPMAX_INLINE SequenceSplits(const ChunkedArgs& args, Sequence queries, Sequence keys,
                                int first_chunks)
      : first_chunks_(first_chunks),
        other_chunks_(args.batch_invariant ? 1 : first_chunks),
        query_tiles_(args.tile_queries.quotient(queries.length + args.tile_queries.value() - 1)),
        head_groups_(args.head_groups) {
    const auto [begin, end] = keys_in_use(args, queries, keys);
    if (begin >= end) return;
    end_ = static_cast<int>(args.chunk_keys.quotient(end - 1)) + 1;
    chunks_ = end_ - static_cast<int>(args.chunk_keys.quotient(begin));
  }

  // Once the schedule is written.
  WARPMAX_INLINE SequenceSplits(const ChunkedArgs& args, Sequence queries, Sequence keys)
      : SequenceSplits(args, queries, keys,
                       args.first_split_chunks != nullptr
                           ? static_cast<int>(*args.first_split_chunks)
                           : kAllChunks) {}

  WARPMAX_INLINE int first_split_chunks() const { return smaller(chunks_, first_chunks_); }

  WARPMAX_INLINE int extra_splits() const {
    return (chunks_ - first_split_chunks() + other_chunks_ - 1) / other_chunks_;
  }

  WARPMAX_INLINE int64_t split_items() const { return int64_t{query_tiles_} * head_groups_; }

  // The first split is 0.
  WARPMAX_INLINE KeyRange<int> chunks_of(int split) const {
    const int end = split == 0 ? end_ : end_ - first_chunks_ - (split - 1) * other_chunks_;
    return {larger(end - (split == 0 ? first_chunks_ : other_chunks_), 0), end};
  }

  // These two undo each other. They count the sequence's own extra items.
  WARPMAX_INLINE uint32_t extra_item(TileIndex index) const {
    return ((index.split - 1) * head_groups_ + index.head) * query_tiles_ + index.tile;
  }

  WARPMAX_INLINE TileIndex index_of(uint32_t batch, uint32_t extra_item) const {
    const uint32_t plane = extra_item / query_tiles_;
    return {batch, plane % head_groups_, extra_item % query_tiles_, plane / head_groups_ + 1};
  }

 private:
  int first_chunks_;
  int other_chunks_;
  uint32_t query_tiles_;
  uint32_t head_groups_;
  int end_ = 0;
  int chunks_ = 0;
};

// What one length of the first split makes of a call.
struct SplitTally {
  int64_t extra_items = 0;
  int longest_chunks = 0;  // of an item
  int most_extra_splits = 0;

  WARPMAX_INLINE void add(const SplitTally& other) {
    extra_items = smaller<int64_t>(extra_items + other.extra_items, INT32_MAX);
    longest_chunks = larger(longest_chunks, other.longest_chunks);
    most_extra_splits = larger(most_extra_splits, other.most_extra_splits);
  }

  static WARPMAX_INLINE SplitTally of(const ChunkedArgs& args, int batch, int first_chunks) {
    // Whether it is refused is not known yet.
    const SequenceSplits splits(args, args.Params::queries_of(batch), args.keys_of(batch),
                                first_chunks);
    return {splits.extra_splits() * smaller<int64_t>(splits.split_items(), INT32_MAX),
            splits.first_split_chunks(), splits.extra_splits()};
  }

  // The part of the call's time that the choice changes, in steps. An item takes one to start and
  // end, the blocks end half an item apart, and a row's splits are folded one after another.
  WARPMAX_INLINE float cost(const ChunkedArgs& args) const {
    constexpr float kFoldSteps = 0.03F;
    if (extra_items > args.most_extra_items) return INFINITY;
    const uint32_t chunk_steps = args.tile_keys.quotient(args.chunk_keys.value());
    return static_cast<float>(extra_items) / static_cast<float>(args.resident_blocks) +
           static_cast<float>(longest_chunks * chunk_steps) / 2 +
           kFoldSteps * static_cast<float>(most_extra_splits);
  }
};

// False for an item that has no work.
WARPMAX_INLINE bool find_chunked_work(const ChunkedArgs& args, uint32_t item, Work& work) {
  int split = 0;
  if (item < args.order.items()) {
    if (!find_work(args, item, work)) return false;
    work.split = kFirstSplit;
  } else {
    const uint32_t extra = item - args.order.items();
    const uint32_t* first = args.first_extra_item;
    if (extra >= first[args.size[kBatch]]) return false;
    const int batch = last_starting_by(extra, static_cast<int>(args.size[kBatch]),
                                       [first](int sequence) { return first[sequence]; });
    const Sequence queries = args.queries_of(batch);
    if (queries.length == 0) return false;
    const TileIndex index =
        SequenceSplits(args, queries, args.keys_of(batch)).index_of(batch, extra - first[batch]);
    start_tile(args, index, work);
    split = static_cast<int>(index.split);
    work.split = static_cast<int>(extra);
  }
  const KeyRange<int> chunks = SequenceSplits(args, work.queries, work.keys).chunks_of(split);
  const auto length = static_cast<int>(args.chunk_keys.value());
  const auto [begin, end] = work.seen_by_any();
  work.key_tiles =
      tiles_of(args, {larger(begin, chunks.begin * length), smaller(end, chunks.end * length)});
  return true;
}

// Where a split keeps its sums for a row of a sequence, in split_sums and split_values. Those of
// first splits are laid out as `out` is.
WARPMAX_INLINE int64_t partial_row(const ChunkedArgs& args, Sequence queries, RowIndex<int> row,
                                   int extra_item) {
  if (extra_item == kFirstSplit) {
    const int64_t first = args.ragged() ? queries.start : row.batch * args.size[kQuery];
    return (first + row.query) * args.size[kHead] + row.head;
  }
  auto query = static_cast<uint32_t>(row.query);
  auto head = static_cast<uint32_t>(row.head);
  return args.out_rows() + int64_t{extra_item} * args.item_rows +
         args.tile_queries.take_digit(query) * args.packed_heads.value() +
         args.packed_heads.take_digit(head);
}

}  // namespace warpmax::attention
