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
    for (int e = 0; e < values.kSize; e += 4) {
      if constexpr (ptx::kAddsVectors) {
        const float4 four = __ldcg(reinterpret_cast<const float4*>(at(e)));
        memcpy(&values[e], &four, sizeof(four));
      } else {
        WARPMAX_UNROLL
        for (int i = 0; i < 4; ++i) values[e + i] = __ldcg(at(e + i));
      }
    }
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

// The gradient of 16 keys, or of their values, from `token` and `column` on. `keys` of them exist.
template <class T, int kColumns>
WARPMAX_DEVICE void store_key_gradient(const BackwardArgs& args, bool of_keys, RowIndex<int> token,
                                       int keys, int column,
                                       const Fragment<float, kColumns>& sums) {
  const View& view = of_keys ? args.grad.k : args.grad.v;
  const float factor = (of_keys ? args.sums_scale : args.dropout.keep_scale).as<float>();
  const int columns = (of_keys ? args.head_size : args.value_size) - column;
  store_fragment<T>(sums, {{factor, factor}}, columns, [&](int key) {
    return key < keys
               ? view.row<T>(RowIndex<int>{token.batch, token.head, token.query + key}) + column
               : nullptr;
  });
}

}  // namespace warpmax::attention
