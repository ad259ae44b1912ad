// A thread's share of a row: a few vectors, interleaved with its neighbours', and a few edge keys.
#pragma once

#include "warpmax/softmax/row.cuh"

namespace warpmax::softmax {

// Part<Traits, Span> holds the registers of one span.
template <class Traits, template <class, class> class Part>
class Fragment {
  using Index = typename Traits::Index;
  using Group = typename Traits::Group;
  static constexpr int kWidth = Traits::kWidth;
  static constexpr int kLanes = Group::kLanes;
  static constexpr int kEdgeKeys = larger(1, RowSplit<kWidth, Index>::kEdgeSlots / kLanes);
  static_assert(kEdgeKeys <= kWidth, "a thread's edge keys lie in one vector");
  using VectorSpan = Span<kWidth, true, Index>;
  using EdgeSpan = Span<kEdgeKeys, false, Index>;

 public:
  // Keys that a group's fragments cover together. A longer row is streamed in tiles of this size.
  static WARPMAX_DEVICE Index tile_keys(const Group& group) {
    return Traits::kVectors * kWidth * group.size();
  }

  // Issues all loads. The first tile takes the edges.
  WARPMAX_DEVICE Fragment(const Row<Traits>& row, const Group& group, Index tile_offset = 0)
      : first_(row.template span_at<VectorSpan>(row.split.begin() + tile_offset +
                                                first_vector(group.rank()) * kWidth)),
        edge_span_(row.template span_at<EdgeSpan>(
            tile_offset == 0 ? row.split.edge_key(group.rank() * kEdgeKeys) : row.keys)) {
    for_each([&](auto& part, const auto& span) { part.load(row, span); });
  }

  // Calls step(part, span) on every part, also on those outside the row or the band: they load
  // nothing and compute on hidden values, which is cheaper than branching around them.
  template <class Step>
  WARPMAX_DEVICE void for_each(Step step) {
    WARPMAX_UNROLL
    for (int v = 0; v < Traits::kVectors; ++v) {
      VectorSpan span = first_;
      span.offset = v * kLanes * kWidth;
      step(vectors_[v], span);
    }
    if constexpr (Traits::kRagged) step(edge_, edge_span_);
  }

 private:
  // Each warp takes one stretch of the row.
  static WARPMAX_DEVICE int first_vector(uint32_t rank) {
    return rank / kLanes * (kLanes * Traits::kVectors) + rank % kLanes;
  }

  VectorSpan first_;
  EdgeSpan edge_span_;
  Part<Traits, VectorSpan> vectors_[Traits::kVectors];
  Part<Traits, EdgeSpan> edge_;
};

}  // namespace warpmax::softmax
