// Where a warp's gradients go. Every key tile adds to the gradient of q, so that is summed in fp32,
// in the order that the lanes hold it, and rounded by a last kernel.
#pragma once

#include "warpmax/attention/backward/query_steps.cuh"
#include "warpmax/attention/results.cuh"
#include "warpmax/ptx/atomic.cuh"

namespace warpmax::attention {

// A lane's share of the sums of 16 rows, from some column on.
class QuerySums {
 public:
  // `tile` has rows of `size`.
  WARPMAX_DEVICE QuerySums(float* tile, int size, int first_row, int column,
                           int lane = fresh_lane_index())
      : sums_(tile + (first_row * size + column * kWarpRows + lane * (ptx::kAddsVectors ? 4 : 1))) {
  }

  template <int kColumns>
  WARPMAX_DEVICE void write(const Fragment<float, kColumns>& values) const {
    WARPMAX_UNROLL
    for (int e = 0; e < values.kSize; e += 4)
      *reinterpret_cast<float4*>(at(e)) = {values[e], values[e + 1], values[e + 2], values[e + 3]};
  }

  template <int kColumns>
  WARPMAX_DEVICE void add(const Fragment<float, kColumns>& values) const {
    WARPMAX_UNROLL
    for (int e = 0; e < values.kSize; e += 4) {
      if constexpr (ptx::kAddsVectors) {
        ptx::add_to(at(e), values[e], values[e + 1], values[e + 2], values[e + 3]);
      } else {
        WARPMAX_UNROLL
        for (int i = 0; i < 4; ++i) ptx::add_to(at(e + i), values[e + i]);
      }
    }
  }

  template <int kColumns>
  WARPMAX_DEVICE Fragment<float, kColumns> read() const {
    Fragment<float, kColumns> values;
    WARPMAX_UNROLL
    for (int e = 0; e < values.kSize; ++e) values[e] = __ldg(at(e));
    return values;
  }

 private:
  WARPMAX_DEVICE float* at(int element) const {
    if (!ptx::kAddsVectors) return sums_ + element * kLanes;
    return static_cast<float*>(__builtin_assume_aligned(sums_, 16)) + element / 4 * 4 * kLanes +
           element % 4;
  }

  float* sums_;
};

// In deterministic mode, the warps that share some sums add to them in the order of their keys.
class Turn {
 public:
  Turn() = default;
  WARPMAX_DEVICE Turn(const QueryStep& step, uint32_t tile_keys)
      : slot_(step.slot), after_(step.turn), own_(step.tile.key / tile_keys + 1) {}

  WARPMAX_DEVICE uint32_t slot() const { return slot_; }
  WARPMAX_DEVICE bool is_first() const { return after_ == 0; }

  // `part` is the one of the tile's sums that the calling warp adds to.
  WARPMAX_DEVICE void await(const BackwardArgs& args, int part) const {
    if (args.takes_turns && after_ != 0) ptx::await_value(args.turns_of(slot_) + part, after_);
  }

  WARPMAX_DEVICE void pass(const BackwardArgs& args, int part) const {
    if (!args.takes_turns) return;
    __syncwarp();  // every lane has added
    if (fresh_lane_index() == 0) ptx::publish_value(args.turns_of(slot_) + part, own_);
  }

 private:
  uint32_t slot_ = 0;
  int after_ = 0;
  int own_ = 0;
};

// 16 keys from `first_key` of the tile on, and their columns from `column` on.
template <class T, int kColumns>
WARPMAX_DEVICE void store_key_gradients(const BackwardArgs& args, const KeyWork& item,
                                        int first_key, int column,
                                        const Fragment<float, kColumns>& grad_k,
                                        const Fragment<float, kColumns>& grad_v) {
  const int key = item.key + first_key + stored_row();
  const bool exists = key < item.work.keys.length;
  const RowIndex<int> token = item.work.key_token(key);
  const float scale = args.scale.as<float>();
  const float keep_scale = args.dropout.keep_scale.as<float>();
  store_fragment(args.grad.k.row<T>(token) + column, exists ? args.head_size - column : 0, grad_k,
                 {{scale, scale}});
  store_fragment(args.grad.v.row<T>(token) + column, exists ? args.value_size - column : 0, grad_v,
                 {{keep_scale, keep_scale}});
}

}  // namespace warpmax::attention
