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

// Work::split numbers the item's place for its sums, or is one of these.
inline constexpr int kFirstSplit = -1;  // the mma.sync kernel's, whose sums lie as `out` does
inline constexpr int kOnlySplit = -2;   // Hopper's, which writes its rows' results itself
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

  // Of the second split of a row's tile. Each later split's is split_items() further on.
  WARPMAX_INLINE uint32_t second_place(const ChunkedArgs& args, RowIndex<int> row) const {
    return args.first_extra_item[row.batch] + args.packed_heads.quotient(row.head) * query_tiles_ +
           args.tile_queries.quotient(row.query);
  }

  // It counts the sequence's own extra items.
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
  float extra_rows = 0;
  int longest_chunks = 0;  // of an item
  int most_extra_splits = 0;

  WARPMAX_INLINE void add(const SplitTally& other) {
    extra_items = smaller<int64_t>(extra_items + other.extra_items, INT32_MAX);
    extra_rows += other.extra_rows;
    longest_chunks = larger(longest_chunks, other.longest_chunks);
    most_extra_splits = larger(most_extra_splits, other.most_extra_splits);
  }

  static WARPMAX_INLINE SplitTally of(const ChunkedArgs& args, int batch, int first_chunks) {
    // Whether it is refused is not known yet.
    const Sequence queries = args.Params::queries_of(batch);
    const SequenceSplits splits(args, queries, args.keys_of(batch), first_chunks);
    const auto rows = static_cast<float>(queries.length * args.size[kHead]);
    return {splits.extra_splits() * smaller<int64_t>(splits.split_items(), INT32_MAX),
            static_cast<float>(splits.extra_splits()) * rows, splits.first_split_chunks(),
            splits.extra_splits()};
  }

  // The part of the call's time that the choice changes, in steps.
  WARPMAX_INLINE float cost(const ChunkedArgs& args) const {
    constexpr float kRowSteps = 0.025F;  // to pass on a row's sums; an item itself takes one
    constexpr float kFoldSteps = 0.07F;  // a row's splits are folded one after another
    constexpr float kFinishSteps = 2;    // where only splits give the last kernel any work
    if (extra_items > args.most_extra_items) return INFINITY;
    // The blocks end half an item apart. That matters less where a few of them can use all of the
    // memory's rate, as Hopper's can when they decode.
    const float lag = args.finishes_unsplit && args.item_rows <= 64 ? 0.3F : 0.5F;
    const uint32_t chunk_steps = args.tile_keys.quotient(args.chunk_keys.value());
    const float item_steps = static_cast<float>(extra_items) + kRowSteps * extra_rows;
    return item_steps / static_cast<float>(args.resident_blocks) +
           lag * static_cast<float>(longest_chunks * chunk_steps) +
           kFoldSteps * static_cast<float>(most_extra_splits) +
           (args.finishes_unsplit && extra_items > 0 ? kFinishSteps : 0);
  }
};

// Once the schedule is written.
WARPMAX_INLINE uint32_t item_count(const ChunkedArgs& args) {
  const uint32_t* first = args.first_extra_item;
  return args.order.items() + (first != nullptr ? first[args.size[kBatch]] : 0);
}

// The place of a tile's first split, given that of its second. On Hopper only sequences that are
// split need one, so there are no more of them than of extra items.
WARPMAX_INLINE int first_split_place(const ChunkedArgs& args, uint32_t second_place) {
  return args.finishes_unsplit ? static_cast<int>(args.most_extra_items + second_place)
                               : kFirstSplit;
}

// False for an item that has no work.
WARPMAX_INLINE bool find_split_work(const ChunkedArgs& args, uint32_t item, Work& work) {
  int split = 0;
  if (item < args.order.items()) {
    if (!find_work(args, item, work)) return false;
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
  const SequenceSplits splits(args, work.queries, work.keys);
  if (split == 0) {
    work.split = splits.extra_splits() > 0
                     ? first_split_place(args, splits.second_place(
                                                   args, {work.batch, work.head, work.first_query}))
                 : args.finishes_unsplit ? kOnlySplit
                                         : kFirstSplit;
  }
  const KeyRange<int> chunks = splits.chunks_of(split);
  const auto length = static_cast<int>(args.chunk_keys.value());
  const auto [begin, end] = work.seen_by_any();
  work.key_tiles =
      tiles_of(args, {larger(begin, chunks.begin * length), smaller(end, chunks.end * length)});
  return true;
}

// Where a split keeps its sums for a row of a sequence, in split_sums and split_values.
WARPMAX_INLINE int64_t partial_row(const ChunkedArgs& args, Sequence queries, RowIndex<int> row,
                                   int place) {
  if (place == kFirstSplit) {
    const int64_t first = args.ragged() ? queries.start : row.batch * args.size[kQuery];
    const uint32_t extra_rows = args.most_extra_items * args.item_rows;
    return extra_rows + (first + row.query) * args.size[kHead] + row.head;
  }
  auto query = static_cast<uint32_t>(row.query);
  auto head = static_cast<uint32_t>(row.head);
  return int64_t{place} * args.item_rows +
         args.tile_queries.take_digit(query) * args.packed_heads.value() +
         args.packed_heads.take_digit(head);
}

}  // namespace warpmax::attention
