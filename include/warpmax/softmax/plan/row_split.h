// A row of any width and alignment, cut into whole aligned vectors and two edges: the keys before
// the first vector and after the last. Edges are read and written a key at a time.
#pragma once

#include "warpmax/softmax/plan/params.h"

namespace warpmax::softmax {

template <int kWidth, class Index>
class RowSplit {
 public:
  static constexpr int kEdgeSlots = 2 * kWidth;

  // `phase` is the address of the row's first result, in elements.
  WARPMAX_INLINE constexpr RowSplit(uint32_t phase, Index keys)
      : begin_(static_cast<Index>((0 - phase) % kWidth)),
        end_(begin_ + (larger<Index>(keys - begin_, 0) & -kWidth)) {}

  // The keys that whole vectors cover.
  WARPMAX_INLINE constexpr Index begin() const { return begin_; }
  WARPMAX_INLINE constexpr Index end() const { return end_; }

  // Slots number the partial vector before the body, then the one after. A slot is unused if its
  // key is outside the row.
  WARPMAX_INLINE constexpr Index edge_key(int slot) const {
    return (slot < kWidth ? begin_ : end_) + (slot - kWidth);
  }

 private:
  Index begin_;
  Index end_;
};

// How an input's vectors are read, given that the result's vectors are aligned.
enum class Access : uint8_t {
  kAligned,  // one load
  kShifted,  // 4-byte loads, then a funnel shift
  kStrided,  // a load per key
};

// Where rows start, in elements. Only the remainders by the vector width matter.
struct Phases {
  int64_t first = 0;
  Strides strides;

  static Phases of(const View& view, int element_size) {
    Phases phases{static_cast<int64_t>(reinterpret_cast<uintptr_t>(view.data)) / element_size, {}};
    for (int axis = 0; axis < kAxes; ++axis) {
      phases.strides.along[axis] = view.strides.along[axis] / element_size;
    }
    return phases;
  }

  constexpr bool match(const Phases& other, const Params& params, int width) const {
    int64_t difference = first - other.first;
    for (const Axis axis : {kBatch, kHead, kQuery}) {
      if (params.size[axis] > 1) difference |= strides.along[axis] - other.strides.along[axis];
    }
    return difference % width == 0;
  }
};

}  // namespace warpmax::softmax
