// A warp's products with tiles in shared memory.
//
// An fp32 product over tokens takes them in the order in which a fragment has its columns, so that
// weights in registers need no exchange between lanes.
#pragma once

#include "warpmax/mma/operand.cuh"
#include "warpmax/mma/shared_tile.cuh"

namespace warpmax::mma {

enum class Side : uint8_t { kLeft, kRight };

// A lane's share of 16 rows of weights, in the type that the products take.
template <class T, int kKeys>
using Weights = std::conditional_t<sizeof(T) == 2, uint32_t[kKeys / 4], Fragment<float, kKeys>>;

// For a sum along the tile's rows.
template <Side kSide, class T, int kRows, int kColumns>
WARPMAX_DEVICE Operand<T> along_features(const SharedTile<T, kRows, kColumns>& tile, int lane,
                                         int row, int column) {
  const auto read = [&](int first, uint32_t(&words)[4]) {
    kSide == Side::kLeft ? tile.read_down(lane, row, first, words)
                         : tile.read_across(lane, row, first, words);
  };
  if constexpr (sizeof(T) == 2) {
    Operand<T> operand;
    read(column, operand.pairs);
    return operand;
  } else {
    uint32_t words[2][4];
    read(column, words[0]);
    read(column + 8, words[1]);
    float numbers[8];
    memcpy(numbers, words, sizeof(numbers));
    return Operand<T>(numbers);
  }
}

// For a sum down its columns.
template <Side kSide, class T, int kRows, int kColumns>
WARPMAX_DEVICE Operand<T> along_tokens(const SharedTile<T, kRows, kColumns>& tile, int lane,
                                       int row, int column) {
  if constexpr (sizeof(T) == 2) {
    Operand<T> operand;
    kSide == Side::kLeft ? tile.template read_across<true>(lane, row, column, operand.pairs)
                         : tile.template read_down<true>(lane, row, column, operand.pairs);
    return operand;
  } else {
    float numbers[8];
    WARPMAX_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int second_token = kSide == Side::kLeft ? i / 2 % 2 : i % 2;
      const int second_half = kSide == Side::kLeft ? i % 2 : i / 2 % 2;
      numbers[i] =
          tile.read_transposed(lane, row + i / 4 * 8, column + 8 * second_half, second_token);
    }
    return Operand<T>(numbers);
  }
}

// For a sum over the 16 keys from `key` on.
template <class T, int kPairs>
WARPMAX_DEVICE Operand<T> along_keys(const uint32_t (&weights)[kPairs], int key) {
  const uint32_t* own = weights + key / 4;
  return {{own[0], own[1], own[2], own[3]}};
}

template <class T, int kKeys>
WARPMAX_DEVICE Operand<T> along_keys(const Fragment<float, kKeys>& weights, int key) {
  const float* own = weights.value + key / 2;
  return Operand<T>({own[0], own[2], own[1], own[3], own[4], own[6], own[5], own[7]});
}

template <class T, int kTokens>
WARPMAX_DEVICE Operand<T> along_keys(const SharedTile<T, kTokens, kTokens>& weights, int lane,
                                     int row, int key) {
  if constexpr (sizeof(T) == 2) {
    return along_features<Side::kLeft>(weights, lane, row, key);
  } else {
    Fragment<float, 16> own;
    WARPMAX_UNROLL
    for (int e = 0; e < own.kSize; e += 2) {
      const float2 pair = *reinterpret_cast<const float2*>(weights.pair(lane, row, key, e));
      own[e] = pair.x;
      own[e + 1] = pair.y;
    }
    return along_keys<T>(own, 0);
  }
}

// The features that a product sums over: kCount from `first` on. In fp32, where the zeros that pad
// a head would cost much, none from `end` on.
template <int kCount>
struct Features {
  int first = 0;
  int end = kCount;
};

// scores += q * transposed k, for kParts runs of 16 rows from `first_row` on, and the keys from
// `first_key` on.
template <class T, int kRows, int kTileKeys, int kKeys, int kHeadSize, int kParts,
          int kFeatures = kHeadSize>
WARPMAX_DEVICE void multiply_keys(const SharedTile<T, kRows, kHeadSize>& q, int first_row,
                                  const SharedTile<T, kTileKeys, kHeadSize>& k,
                                  Fragment<float, kKeys> (&scores)[kParts], int first_key = 0,
                                  int lane = fresh_lane_index(),
                                  Features<kFeatures> features = {}) {
  const auto add_run = [&](int d) {
    Operand<T> queries[kParts];
    WARPMAX_UNROLL
    for (int p = 0; p < kParts; ++p)
      queries[p] = along_features<Side::kLeft>(q, lane, first_row + p * kWarpRows, d);
    WARPMAX_UNROLL
    for (int key = 0; key < kKeys; key += 16) {
      const Operand<T> keys = along_features<Side::kRight>(k, lane, first_key + key, d);
      WARPMAX_UNROLL
      for (int p = 0; p < kParts; ++p) queries[p].add_product(keys, scores[p].value + key / 2);
    }
  };
  if constexpr (sizeof(T) == 2) {
    WARPMAX_UNROLL
    for (int d = 0; d < kFeatures; d += 16) add_run(features.first + d);
  } else {
    const int end = smaller(features.first + kFeatures, features.end);
    WARPMAX_NO_UNROLL
    for (int d = features.first; d < end; d += 16) add_run(d);
  }
}

// out += weights * the rows of v from `first_key` on.
template <class T, class OwnWeights, int kTileKeys, int kValueSize, int kParts>
WARPMAX_DEVICE void multiply_values(const OwnWeights (&weights)[kParts],
                                    const SharedTile<T, kTileKeys, kValueSize>& v,
                                    Fragment<float, kValueSize> (&out)[kParts], int first_key = 0,
                                    int lane = fresh_lane_index()) {
  constexpr int kKeys = 2 * sizeof(OwnWeights) / sizeof(T);
  WARPMAX_UNROLL
  for (int key = 0; key < kKeys; key += 16) {
    Operand<T> left[kParts];
    WARPMAX_UNROLL
    for (int p = 0; p < kParts; ++p) left[p] = along_keys<T>(weights[p], key);
    WARPMAX_UNROLL
    for (int d = 0; d < kValueSize; d += 16) {
      const Operand<T> values = along_tokens<Side::kRight>(v, lane, first_key + key, d);
      WARPMAX_UNROLL
      for (int p = 0; p < kParts; ++p) left[p].add_product(values, out[p].value + d / 2);
    }
  }
}

// sums += kParts runs of 16 rows of the scores, or of their transpose, * some of the tokens'
// columns.
template <bool kTransposed, class T, int kTokens, int kSize, int kColumns, int kParts>
WARPMAX_DEVICE void multiply_scores(const SharedTile<T, kTokens, kTokens>& scores, int first_row,
                                    const SharedTile<T, kTokens, kSize>& tokens,
                                    uint32_t first_column,
                                    Fragment<float, kColumns> (&sums)[kParts]) {
  constexpr int kPanel = SharedTile<T, kTokens, kSize>::kPanelColumns;
  const int lane = fresh_lane_index();
#pragma unroll sizeof(T) == 2 ? kTokens / 16 : 1
  for (int token = 0; token < kTokens; token += 16) {
    Operand<T> weights[kParts];
    WARPMAX_UNROLL
    for (int p = 0; p < kParts; ++p) {
      const int row = first_row + p * kWarpRows;
      weights[p] = kTransposed ? along_tokens<Side::kLeft>(scores, lane, token, row)
                               : along_keys(scores, lane, row, token);
    }
    WARPMAX_UNROLL
    for (int d = 0; d < kColumns; d += 16) {
      // Panels lie one under another. Only a width that does not divide theirs crosses them.
      const uint32_t panel = (first_column + (kPanel % kColumns == 0 ? 0 : d)) / kPanel;
      const uint32_t column = (kColumns % kPanel == 0 ? d : first_column + d) % kPanel;
      const Operand<T> values =
          along_tokens<Side::kRight>(tokens, lane, panel * kTokens + token, column);
      WARPMAX_UNROLL
      for (int p = 0; p < kParts; ++p) weights[p].add_product(values, sums[p].value + d / 2);
    }
  }
}

}  // namespace warpmax::mma
