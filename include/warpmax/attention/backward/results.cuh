// Where a warp's gradients go. Every key tile adds to the gradient of q, so that is summed in fp32,
// in the order that the lanes hold it, and rounded by a last kernel.
#pragma once

#include "warpmax/attention/backward/query_steps.cuh"
#include "warpmax/attention/results.cuh"
#include "warpmax/ptx/atomic.cuh"

namespace warpmax::attention {

// The sums of 16 rows, from some column on.
class QuerySums {
 public:
  WARPMAX_DEVICE QuerySums(const BackwardArgs& args, uint32_t slot, int size, int first_row,
                           int column)
      : sums_(args.query_sums + (int64_t{slot} * args.tile_queries.value() + first_row) * size +
              column * kWarpRows + fresh_lane_index() * (ptx::kAddsVectors ? 4 : 1)) {}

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
  WARPMAX_DEVICE Turn(const BackwardArgs& args, const QueryStep& step, int warp)
      : args_(args), step_(step), warp_(warp) {}

  WARPMAX_DEVICE void await() const {
    if (args_.turns != nullptr && step_.turn != 0) ptx::await_value(flag(), step_.turn);
  }

  WARPMAX_DEVICE void pass(int key_tile) const {
    if (args_.turns == nullptr) return;
    __syncwarp();  // every lane has added
    if (lane_index() == 0) ptx::publish_value(flag(), key_tile + 1);
  }

 private:
  WARPMAX_DEVICE int* flag() const {
    return args_.turns + int64_t{step_.slot} * kTurnsPerTile + warp_;
  }

  const BackwardArgs& args_;
  const QueryStep& step_;
  int warp_;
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
