// One row on the CPU: its scores, a vector at a time, and its dropout.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "cpu/row_scores.h"
#include "warpmax/score/probability.h"
#include "warpmax/softmax/plan/params.h"

namespace warpmax::softmax::cpu_backend {
inline namespace CPU_CAPABILITY {

// Keys worked on at once. A row of one tile is computed once; a longer one is computed again for
// its second pass, so that no buffer grows with the row.
inline constexpr int64_t kTileKeys = 16384;

// Calls step(index) on rows [begin, end). It counts instead of dividing, which short rows would
// notice.
template <class Step>
WARPMAX_INLINE void for_each_row(const Params& params, int64_t begin, int64_t end, Step step) {
  RowIndex<int64_t> index = params.row_index(begin);
  for (int64_t number = begin; number < end; ++number) {
    step(index);
    if (++index.query == params.size[kQuery]) index = params.row_index(number + 1);
  }
}

// Room for a tile of a row, in whole vectors. A thread's stack may be too small for it.
template <class Acc>
class TileBuffer {
  using V = Vectorized<Acc>;

 public:
  explicit TileBuffer(int64_t keys)
      : memory_(c10::GetDefaultCPUAllocator()->allocate(
            ceil_div(smaller(keys, kTileKeys), V::size()) * sizeof(V))) {}

  Acc* at(int64_t offset) const { return static_cast<Acc*>(memory_.get()) + offset; }

 private:
  c10::DataPtr memory_;
};

template <class X>
class Row {
 public:
  using Acc = Accumulator<X>;
  using V = Vectorized<Acc>;

  Row(const Params& params, RowIndex<int64_t> index)
      : params_(params),
        index_(index),
        visible_(params.band.visible(index.query, params.size[kKey])),
        x_(params.x ? params.x.row(index) : nullptr),
        rules_(params, index, params.band.diagonal) {}

  bool is_one_tile() const { return visible_.end - visible_.begin <= kTileKeys; }

  Acc sink() const {
    return params_.sink ? params_.sink_of<Acc>(index_.head) : hidden_score<Acc>();
  }

  // Calls step(first key, length) on each tile of the visible keys.
  template <class Step>
  void for_each_tile(Step step) const {
    for (int64_t key = visible_.begin; key < visible_.end; key += kTileKeys) {
      step(key, smaller(kTileKeys, visible_.end - key));
    }
  }

  // Lanes past `count` are hidden.
  WARPMAX_INLINE Transformed<V> scores(int64_t key, int64_t count) const {
    return rules_.of(load<Acc, X>(x_ + key * sizeof(X), count), key, count);
  }

  // Calls use(scores), where scores(key, count) is as above, without the derivative. Part of a
  // vector is slow to load, so where the row goes on a whole one is.
  template <class Use>
  WARPMAX_INLINE void with_scores(Use use) const {
    rules_.with_scores([use, x = x_, keys = params_.size[kKey]](const auto& of) {
      use([=](int64_t key, int64_t count) {
        const char* source = x + key * sizeof(X);
        const bool whole = count == V::size() || key + V::size() <= keys;
        return of(whole ? load<Acc, X>(source, V::size()) : load<Acc, X>(source, count), key,
                  count);
      });
    });
  }

  // Sets values[k] = apply(values[k], kept) for the keys from `key` on.
  template <class Apply>
  void drop(int64_t key, int64_t length, Acc* values, Apply apply) const {
    const Dropout dropout = params_.dropout;
    if (dropout.seed == nullptr) return;
    const int64_t position = params_.position(index_) + key;
    for (int64_t first = -(position % kDrawsPerBlock); first < length; first += kDrawsPerBlock) {
      const Draws<kDrawsPerBlock> draws(*dropout.seed, position + first);
      for (int k = 0; k < kDrawsPerBlock; ++k) {
        if (first + k < 0 || first + k >= length) continue;
        values[first + k] = apply(values[first + k], draws.keeps(k, dropout));
      }
    }
  }

  template <class T>
  void zero_outside_band(T* result) const {
    for (const auto [begin, end] :
         {KeyRange<int64_t>{0, visible_.begin}, {visible_.end, params_.size[kKey]}}) {
      if (begin < end)
        std::memset(static_cast<void*>(result + begin), 0, (end - begin) * sizeof(T));
    }
  }

 private:
  const Params& params_;
  RowIndex<int64_t> index_;
  KeyRange<int64_t> visible_;
  const char* x_;
  RowScores<X> rules_;
};

}  // namespace CPU_CAPABILITY
}  // namespace warpmax::softmax::cpu_backend
