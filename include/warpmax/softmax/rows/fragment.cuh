// A thread's share of a row: a few vectors, interleaved with its neighbours', and a few edge keys.
#pragma once

#include "warpmax/ptx/prefetch.cuh"
#include "warpmax/softmax/rows/row.cuh"

namespace warpmax::softmax {

// Which spans a thread owns. Each warp takes one stretch of the row, and the first takes the edges.
template <class Traits>
class Share {
  using Index = typename Traits::Index;
  using Group = typename Traits::Group;
  static constexpr int kWidth = Traits::kWidth;
  static constexpr int kLanes = Group::kLanes;
  static constexpr int kEdgeKeys = larger(1, RowSplit<kWidth, Index>::kEdgeSlots / kLanes);
  static_assert(kEdgeKeys <= kWidth, "a thread's edge keys lie in one vector");

 public:
  static constexpr int kStretchKeys = Traits::kVectors * kLanes * kWidth;
  using VectorSpan = Span<kWidth, true, Index>;
  using EdgeSpan = Span<kEdgeKeys, false, Index>;

  // Keys that a group's shares cover together. A longer row is streamed in tiles of this size.
  static WARPMAX_DEVICE Index tile_keys(const Group& group) {
    return static_cast<Index>(group.size() / kLanes) * kStretchKeys;
  }

  // This warp's first key in the first tile.
  static WARPMAX_DEVICE Index stretch_begin(const Row<Traits>& row, const Group& group) {
    return row.split.begin() + static_cast<Index>(group.rank() / kLanes) * kStretchKeys;
  }

  // Whether the band, or the row's end, leaves this warp's stretch of the first tile empty.
  static WARPMAX_DEVICE bool stretch_is_hidden(const Row<Traits>& row, const Group& group) {
    return !row.visible.overlaps(stretch_begin(row, group), kStretchKeys);
  }

  WARPMAX_DEVICE Share(const Row<Traits>& row, const Group& group, Index tile_offset = 0)
      : first_(row.template span_at<VectorSpan>(tile_offset + stretch_begin(row, group) +
                                                group.rank() % kLanes * kWidth)),
        edge_(row.template span_at<EdgeSpan>(
            tile_offset == 0 ? row.split.edge_key(group.rank() * kEdgeKeys) : row.keys)) {}

  WARPMAX_DEVICE VectorSpan vector(int v) const {
    VectorSpan span = first_;
    span.offset = v * kLanes * kWidth;
    return span;
  }

  // In a stretch that is visible throughout, with bounds that the compiler knows.
  WARPMAX_DEVICE VectorSpan inner_vector(int v) const {
    return {first_.base, v * kLanes * kWidth, {0, kStretchKeys}, {0, kStretchKeys}};
  }

  WARPMAX_DEVICE EdgeSpan edge() const { return edge_; }

  // The same keys one by one. Some lie outside the row.
  static constexpr int kKeys = Traits::kVectors * kWidth + (Traits::kUnaligned ? kEdgeKeys : 0);

  WARPMAX_DEVICE Index key(const Row<Traits>& row, int number) const {
    if (Traits::kUnaligned && number >= Traits::kVectors * kWidth)
      return edge_.base + number - Traits::kVectors * kWidth;
    const Index key = vector(number / kWidth).key() + number % kWidth;
    return key < row.split.end() ? key : row.keys;
  }

 private:
  VectorSpan first_;
  EdgeSpan edge_;
};

// A warp that the band hides entirely writes its zeros and leaves the group. Returns whether it
// did.
template <class Traits>
WARPMAX_DEVICE bool leave_if_hidden(const Row<Traits>& row, typename Traits::Group& group) {
  if (!group.may_abstain() || !Share<Traits>::stretch_is_hidden(row, group)) return false;
  group.abstain();
  if (!row.has_result()) return true;
  const Share<Traits> share(row, group);
  const typename Traits::Acc zeros[Traits::kWidth] = {};
  WARPMAX_UNROLL
  for (int v = 0; v < Traits::kVectors; ++v) store(row.result, share.vector(v), zeros);
  return true;
}

// A share in registers. Part<Traits, Span> holds those of one span. An inner one has no edge, and
// all its keys are visible.
template <class Traits, template <class, class> class Part, bool kInner = false>
class Fragment {
 public:
  // Issues all loads.
  WARPMAX_DEVICE Fragment(const Row<Traits>& row, const Share<Traits>& share) : share_(share) {
    for_each([&](auto& part, auto span) { part.load(row, span); });
    if constexpr (Traits::kVectors > 4) ptx::issue_loads_now();  // fewer stay in place unaided
  }

  // Calls step(part, span) on every part, also on those outside the row or the band: they load
  // nothing and compute on hidden values, which is cheaper than branching around them.
  template <class Step>
  WARPMAX_DEVICE void for_each(Step step) {
    WARPMAX_UNROLL
    for (int v = 0; v < Traits::kVectors; ++v)
      step(vectors_[v], kInner ? share_.inner_vector(v) : share_.vector(v));
    if constexpr (Traits::kUnaligned && !kInner) step(edge_, share_.edge());
  }

 private:
  Share<Traits> share_;
  Part<Traits, typename Share<Traits>::VectorSpan> vectors_[Traits::kVectors];
  Part<Traits, typename Share<Traits>::EdgeSpan> edge_;
};

// Calls step(fragment) on each tile in which this warp has keys, for a pass that reads x once. The
// row has no band. A warp has no loads in flight while it computes, so L2 fetches its next stretch
// meanwhile.
template <template <class, class> class Part, class Traits, class Step>
WARPMAX_DEVICE void stream_once(const Row<Traits>& row, const typename Traits::Group& group,
                                Step step) {
  constexpr int kSize = sizeof(typename Traits::X);
  constexpr int kStretchKeys = Share<Traits>::kStretchKeys;
  const int64_t tile_keys = Share<Traits>::tile_keys(group);
  const int64_t begin = uniform(Share<Traits>::stretch_begin(row, group));

  // The inner stretches are all but the row's first, which comes with the edges, and its last.
  const bool has_edges = begin == row.split.begin();
  const int64_t inner_begin = has_edges ? begin + tile_keys : begin;
  const int64_t room = smaller(row.split.end(), row.visible.end) - kStretchKeys - inner_begin;
  const int64_t inner_end = inner_begin + (room < 0 ? 0 : room / tile_keys + 1) * tile_keys;
  const auto prefetch = [&](int64_t key) {
    if (key < inner_end && lane_index() == 0)
      ptx::prefetch(row.x.row + key * kSize, kStretchKeys * kSize);
  };

  // The others come first, so that their bounds take no registers from the main loop.
  prefetch(inner_begin);
  WARPMAX_NO_UNROLL
  for (int64_t key = has_edges ? begin : inner_end;
       key < row.split.end() || key == row.split.begin();
       key = larger(key + tile_keys, inner_end)) {
    Fragment<Traits, Part> tile(row, {row, group, key - begin});
    step(tile);
  }
  WARPMAX_NO_UNROLL
  for (int64_t key = inner_begin; key < inner_end; key += tile_keys) {
    Fragment<Traits, Part, true> tile(row, {row, group, key - begin});
    prefetch(key + tile_keys);
    step(tile);
  }
}

// Like a Fragment of one span.
template <class Traits, template <class, class> class Part, class Span>
struct OnePart {
  Span span;
  Part<Traits, Span> part;

  template <class Row>
  WARPMAX_DEVICE OnePart(const Row& row, Span span) : span(span) {
    part.load(row, span);
  }

  template <class Step>
  WARPMAX_DEVICE void for_each(Step step) {
    step(part, span);
  }
};

}  // namespace warpmax::softmax
