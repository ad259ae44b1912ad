// The generic kernels' matrix products: any head size, a run of features at a time, with no overlap
// of loads and arithmetic. Q·Kᵀ and dO·Vᵀ are the tuned kernels' products but in fp64, and all
// others use ordinary multiplications.
#pragma once

#include "warpmax/attention/schedule/work.h"
#include "warpmax/attention/tile/online_softmax.cuh"
#include "warpmax/core/vector.h"
#include "warpmax/mma/products.cuh"

namespace warpmax::attention::generic {

using mma::kThreads;
inline constexpr int kRows = kGenericTile.rows;
inline constexpr int kKeys = kGenericTile.keys;
static_assert(kRows == mma::kWarps * kWarpRows);

// Some of one head's tokens.
struct Tokens {
  char* first;
  int64_t stride;
  int count;  // may be more than a tile
  int features;

  static WARPMAX_DEVICE Tokens queries(const View& view, int features, const Work& work) {
    return {view.row(work.token({work.batch, work.head, work.first_query})),
            view.strides.along[kQuery], work.last_query - work.first_query + 1, features};
  }

  static WARPMAX_DEVICE Tokens keys(const View& view, int features, const Work& work, int key) {
    return {view.row(work.key_token(key)), view.strides.along[kQuery], work.keys.length - key,
            features};
  }

  WARPMAX_DEVICE bool has(int token) const { return token < count; }
  WARPMAX_DEVICE const char* row(int token) const { return first + token * stride; }

  // The block writes a tile of them, from `first_column` on.
  template <class T, class Factor = double>
  WARPMAX_DEVICE void store(int first_column, const Fragment<double, kGenericValueColumns>& values,
                            const RowFactors<Factor>& final) const {
    WARPMAX_UNROLL
    for (int e = 0; e < values.kSize; ++e) {
      const int token = threadIdx.x / kLanes * kWarpRows + lane_row(lane_index(), row_of(e));
      const int column = first_column + lane_column(lane_index()) + column_of(e);
      if (token >= count || column >= features) continue;
      reinterpret_cast<T*>(first + token * stride)[column] =
          weighted<double>(final.factor[row_of(e)], values[e]);
    }
  }
};

// Arguments whose keys lie in pages have an overload of their own.
WARPMAX_DEVICE Tokens key_tokens(const KernelArgs&, const View& view, int features,
                                 const Work& work, int key) {
  return Tokens::keys(view, features, work, key);
}

// The padding puts the rows that a warp reads at once in different banks.
template <class T, int kTokens, int kColumns>
struct PaddedTile {
  alignas(16) T element[kTokens][kColumns + 16 / sizeof(T)];

  WARPMAX_DEVICE T& at(int row, int column) { return element[row][column]; }

  WARPMAX_DEVICE T* pair(int lane, int first_row, int first_column, int number) {
    return &at(first_row + lane_row(lane, row_of(number)),
               first_column + lane_column(lane) + column_of(number));
  }
};

template <class T>
class Products {
  using Acc = Accumulator<T>;
  static constexpr int kFeatures = sizeof(T) == 2 ? 64 : 32;
  using Tile = std::conditional_t<sizeof(T) <= 4, mma::SharedTile<T, kRows, kFeatures>,
                                  PaddedTile<T, kRows, kFeatures>>;
  static_assert(kRows == kKeys);

 public:
  // The whole block calls these. a * transposed b:
  template <class AnyTokens>
  WARPMAX_DEVICE Fragment<Acc, kKeys> dot(const Tokens& a, const AnyTokens& b) {
    const int first_row = warp_index() * kWarpRows;
    Fragment<Acc, kKeys> scores[1] = {};
    for (int d = 0; d < a.features; d += kFeatures) {
      ptx::sync_threads();  // the last tiles have been read
      load(inputs_.q, a, d);
      load(inputs_.k, b, d);
      ptx::await_copies();
      ptx::sync_threads();  // these are written
      if constexpr (sizeof(T) <= 4) {
        mma::multiply_keys(inputs_.q, first_row, inputs_.k, scores);
      } else {
        add_key_products(first_row, scores[0]);
      }
    }
    return scores[0];
  }

  template <class Args>
  WARPMAX_DEVICE Fragment<Acc, kKeys> with_keys(const Args& args, const Work& work, int key) {
    return dot(Tokens::queries(args.q, args.head_size, work),
               key_tokens(args, args.k, args.head_size, work, key));
  }

  // sums += weights * the tokens' features from `column` on. The sums are in fp64: beside one
  // large term, fp32 would lose the small ones of a long row.
  template <class AnyTokens>
  WARPMAX_DEVICE void add_weighted(const Fragment<Acc, kKeys>& weights, const AnyTokens& tokens,
                                   int column, Fragment<double, kGenericValueColumns>& sums) {
    // In fp32, one chain of all of a tile's additions would round too much where weights are even.
    constexpr bool kSumsRunsApart = sizeof(Acc) == 4;
    constexpr int kRunWeights = 16;  // eight keys of two rows
    ptx::sync_threads();             // the last tiles have been read
    fill<kGenericValueColumns>(v_, tokens, column);
    ptx::sync_threads();  // this is written
    Fragment<Acc, kGenericValueColumns> out{};
    WARPMAX_NO_UNROLL
    for (int holder = 0; holder < 4; ++holder) {
      WARPMAX_UNROLL
      for (int first = 0; first < weights.kSize; first += kRunWeights) {
        Fragment<Acc, kGenericValueColumns> run{};
        WARPMAX_UNROLL
        for (int w = first; w < first + kRunWeights; ++w) {
          const Acc weight = __shfl_sync(kAllLanes, weights[w], holder, 4);
          const T* values =
              &v_.element[lane_column(holder) + column_of(w)][lane_column(lane_index())];
          WARPMAX_UNROLL
          for (int e = 0; e < out.kSize; ++e) {
            if (row_of(e) == row_of(w))
              (kSumsRunsApart ? run : out)[e] += weight * values[column_of(e)];
          }
        }
        if constexpr (kSumsRunsApart) {
          WARPMAX_UNROLL
          for (int e = 0; e < out.kSize; ++e) out[e] += run[e];
        }
      }
    }
    WARPMAX_UNROLL
    for (int e = 0; e < out.kSize; ++e) sums[e] += out[e];
  }

 private:
  template <class AnyTokens>
  static WARPMAX_DEVICE void load(Tile& tile, const AnyTokens& tokens, int first_column) {
    if constexpr (sizeof(T) <= 4 && std::is_same_v<AnyTokens, Tokens>) {
      const int64_t bytes =
          reinterpret_cast<intptr_t>(tokens.first) | tokens.stride | tokens.features * sizeof(T);
      if (sizeof(T) == 2 || bytes % 16 == 0) {
        return tile.load(tokens.first + first_column * sizeof(T), tokens.stride, tokens.count,
                         smaller(tokens.features - first_column, +kFeatures));
      }
    }
    fill<kFeatures>(tile, tokens, first_column);
  }

  // For any alignment.
  template <int kColumns, class AnyTile, class AnyTokens>
  static WARPMAX_DEVICE void fill(AnyTile& tile, const AnyTokens& tokens, int first_column) {
    const int column = threadIdx.x % kColumns;
    const int feature = first_column + column;
#pragma unroll 8
    for (int token = threadIdx.x / kColumns; token < kRows; token += kThreads / kColumns) {
      tile.at(token, column) = feature < tokens.features && tokens.has(token)
                                   ? reinterpret_cast<const T*>(tokens.row(token))[feature]
                                   : T(0.0F);
    }
  }

  // Summed apart from the other runs of features, which keeps the rounding error small.
  WARPMAX_DEVICE void add_key_products(int first_row, Fragment<Acc, kKeys>& scores) const {
    using Run = Vector<T>;
    constexpr int kAtOnce = Run::kSize;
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
        for (int i = 0; i < kAtOnce; ++i) sums[e] += q.element[i] * k.element[i];
      }
    }
    WARPMAX_UNROLL
    for (int e = 0; e < sums.kSize; ++e) scores[e] += sums[e];
  }

  struct Inputs {
    Tile q;
    Tile k;
  };
  union {
    Inputs inputs_;
    PaddedTile<T, kKeys, kGenericValueColumns> v_;
  };
};

}  // namespace warpmax::attention::generic
