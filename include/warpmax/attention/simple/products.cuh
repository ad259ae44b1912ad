// The simple kernels' matrix products: any head size, a run of features at a time, with no overlap
// of loads and arithmetic. fp32 and fp64 use ordinary multiplications, and so keep their precision.
#pragma once

#include "warpmax/attention/sm80/shared_tile.cuh"
#include "warpmax/attention/work.h"

namespace warpmax::attention::simple {

using sm80::kThreads;
inline constexpr int kRows = kSimpleTile.rows;
inline constexpr int kKeys = kSimpleTile.keys;
static_assert(kRows == sm80::kWarps * kWarpRows);

template <class T>
class Products {
  using Acc = Accumulator<T>;
  static constexpr int kFeatures = 32;

 public:
  // The whole block calls both.
  WARPMAX_DEVICE Fragment<Acc, kKeys> with_keys(const KernelArgs& args, const Work& work, int key) {
    const int first_row = warp_index() * kWarpRows;
    Fragment<Acc, kKeys> scores[1] = {};
    for (int d = 0; d < args.head_size; d += kFeatures) {
      __syncthreads();  // the last tiles have been read
      fill(inputs_.q, args.q, work.token({work.batch, work.head, work.first_query}),
           work.last_query - work.first_query + 1, d, args.head_size);
      fill(inputs_.k, args.k, work.key_token(key), work.keys.length - key, d, args.head_size);
      __syncthreads();  // these are written
      if constexpr (sizeof(T) == 2) {
        sm80::multiply_keys(inputs_.q, first_row, inputs_.k, scores);
      } else {
        add_key_products(first_row, scores[0]);
      }
    }
    return scores[0];
  }

  // out += weights * the values' columns from `column` on.
  WARPMAX_DEVICE void with_values(const KernelArgs& args, const Work& work, int key, int column,
                                  const Fragment<Acc, kKeys>& weights,
                                  Fragment<Acc, kSimpleValueColumns>& out) {
    __syncthreads();  // the last tiles have been read
    fill(v_, args.v, work.key_token(key), work.keys.length - key, column, args.value_size);
    __syncthreads();  // this is written
    WARPMAX_NO_UNROLL
    for (int holder = 0; holder < 4; ++holder) {
      WARPMAX_UNROLL
      for (int w = 0; w < weights.kSize; ++w) {
        const Acc weight = __shfl_sync(kAllLanes, weights[w], holder, 4);
        const T* values =
            &v_.element[lane_column(holder) + column_of(w)][lane_column(lane_index())];
        WARPMAX_UNROLL
        for (int e = 0; e < out.kSize; ++e) {
          if (row_of(e) == row_of(w)) out[e] += weight * values[column_of(e)];
        }
      }
    }
  }

 private:
  template <int kTokens, int kColumns>
  static WARPMAX_DEVICE void fill(sm80::SharedTile<T, kTokens, kColumns>& tile, const View& view,
                                  RowIndex<int> first, int tokens, int first_column, int columns) {
    const int column = threadIdx.x % kColumns;
    const char* corner = view.row(first) + (first_column + column) * sizeof(T);
    if (first_column + column >= columns) tokens = 0;
#pragma unroll 8
    for (int token = threadIdx.x / kColumns; token < kTokens; token += kThreads / kColumns) {
      const auto* source = reinterpret_cast<const T*>(corner + token * view.strides.along[kQuery]);
      tile.element[token][column] = token < tokens ? *source : T(0.0F);
    }
  }

  // Summed apart from the other runs of features, which keeps the rounding error small.
  WARPMAX_DEVICE void add_key_products(int first_row, Fragment<Acc, kKeys>& scores) const {
    constexpr int kAtOnce = 16 / sizeof(T);
    struct alignas(16) Run {
      T feature[kAtOnce];
    };
    const int lane = lane_index();
    Fragment<Acc, kKeys> sums{};
    WARPMAX_NO_UNROLL
    for (int d = 0; d < kFeatures; d += kAtOnce) {
      WARPMAX_UNROLL
      for (int e = 0; e < sums.kSize; ++e) {
        const Run q = reinterpret_cast<const Run&>(
            inputs_.q.element[first_row + lane_row(lane, row_of(e))][d]);
        const Run k =
            reinterpret_cast<const Run&>(inputs_.k.element[lane_column(lane) + column_of(e)][d]);
        WARPMAX_UNROLL
        for (int i = 0; i < kAtOnce; ++i) sums[e] += q.feature[i] * k.feature[i];
      }
    }
    WARPMAX_UNROLL
    for (int e = 0; e < sums.kSize; ++e) scores[e] += sums[e];
  }

  struct Inputs {
    sm80::SharedTile<T, kRows, kFeatures> q;
    sm80::SharedTile<T, kKeys, kFeatures> k;
  };
  union {
    Inputs inputs_;
    sm80::SharedTile<T, kKeys, kSimpleValueColumns> v_;
  };
};

}  // namespace warpmax::attention::simple
