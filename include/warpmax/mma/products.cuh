// A warp's products with tiles in shared memory.
//
// An fp32 product over tokens takes them in the order in which a fragment has its columns, so that
// weights in registers need no exchange between lanes.
#pragma once

#include "warpmax/mma/split_tile.cuh"

namespace warpmax::mma {

enum class Side : uint8_t { kLeft, kRight };

// A lane's share of 16 rows of weights, in the type that the products take.
template <class T, int kKeys>
using Weights = std::conditional_t<sizeof(T) == 2, uint32_t[kKeys / 4], Fragment<float, kKeys>>;

// The fp32 operand of which read(tile) gives the numbers.
template <int kRows, int kColumns, class Read>
WARPMAX_DEVICE Operand<float> operand_in(const SharedTile<float, kRows, kColumns>& tile, Read read,
                                         Split split = Split::kQuick) {
  return Operand<float>(read(tile), split);
}

template <int kRows, int kColumns, class Read>
WARPMAX_DEVICE Operand<float> operand_in(const SplitTile<kRows, kColumns>& tile, Read read,
                                         Split = Split::kQuick) {
  return {read(tile.high()), read(tile.low)};
}

// For a sum along the tile's rows.
template <Side kSide, class Tile, class T = typename Tile::Element>
WARPMAX_DEVICE Operand<T> along_features(const Tile& tile, int lane, int row, int column) {
  const auto read = [&](const auto& source, int first, uint32_t(&words)[4]) {
    kSide == Side::kLeft ? source.read_down(lane, row, first, words)
                         : source.read_across(lane, row, first, words);
  };
  if constexpr (sizeof(T) == 2) {
    Operand<T> operand;
    read(tile, column, operand.pairs);
    return operand;
  } else {
    return operand_in(tile, [&](const auto& part) {
      uint32_t words[2][4];
      read(part, column, words[0]);
      read(part, column + 8, words[1]);
      Operand<float>::Numbers numbers;
      memcpy(&numbers, words, sizeof(numbers));
      return numbers;
    });
  }
}

// For a sum down its columns.
template <Side kSide, class Tile, class T = typename Tile::Element>
WARPMAX_DEVICE Operand<T> along_tokens(const Tile& tile, int lane, int row, int column,
                                       Split split = Split::kQuick) {
  if constexpr (sizeof(T) == 2) {
    Operand<T> operand;
    kSide == Side::kLeft ? tile.template read_across<true>(lane, row, column, operand.pairs)
                         : tile.template read_down<true>(lane, row, column, operand.pairs);
    return operand;
  } else {
    const auto read = [&](const auto& part) {
      Operand<float>::Numbers numbers;
      WARPMAX_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int second_token = kSide == Side::kLeft ? i / 2 % 2 : i % 2;
        const int second_half = kSide == Side::kLeft ? i % 2 : i / 2 % 2;
        numbers.value[i] =
            part.read_transposed(lane, row + i / 4 * 8, column + 8 * second_half, second_token);
      }
      return numbers;
    };
    return operand_in(tile, read, split);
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
  return Operand<T>({{own[0], own[2], own[1], own[3], own[4], own[6], own[5], own[7]}});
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

// Those of kParts fragments.
template <class T, int kColumns, int kParts>
struct Corrections {
  typename Operand<T>::Corrections runs[kParts][kColumns / 16];

  WARPMAX_DEVICE auto& at(int part, int column) { return runs[part][column / 16]; }

  WARPMAX_DEVICE void add_to(Fragment<float, kColumns> (&sums)[kParts], int columns = kColumns) {
    WARPMAX_UNROLL
    for (int p = 0; p < kParts; ++p) {
      WARPMAX_UNROLL
      for (int column = 0; column < smaller(columns, kColumns); column += 16)
        at(p, column).add_to(sums[p].value + column / 2);
    }
  }
};

// How much of a product is not padding. In fp32, where padding would cost much, some runs of 16
// that lie past this are left out. Half types multiply them all.
struct Extent {
  int rows = INT32_MAX;
  int columns = INT32_MAX;
  int terms = INT32_MAX;

  template <class T>
  WARPMAX_DEVICE Extent in() const {
    return sizeof(T) == 2 ? Extent{} : *this;
  }

  WARPMAX_DEVICE bool is_empty() const { return rows <= 0 || columns <= 0; }
};

// Products overlap only between two branches. So a run has few, where it most often ends: a wide
// one is a head, which fills over half of its kernel's size.
WARPMAX_DEVICE constexpr bool may_end_at(int column, int columns) {
  return columns <= 64 ? 2 * column == columns : 2 * column > columns && column % 32 == 0;
}

// sums += left(part) * right(column), over one run of 16 terms. The corrections of the columns from
// kKeptColumns on are added at once.
template <int kKeptColumns = INT32_MAX, class T, int kColumns, int kParts, class Left, class Right>
WARPMAX_DEVICE void multiply_run(Left left, Right right, Fragment<float, kColumns> (&sums)[kParts],
                                 Corrections<T, kColumns, kParts>& kept, Extent extent) {
  Operand<T> rows[kParts];
  WARPMAX_UNROLL
  for (int p = 0; p < kParts; ++p) rows[p] = left(p);
  WARPMAX_UNROLL
  for (int column = 0; column < kColumns; column += 16) {
    if (kParts == 1 && may_end_at(column, kColumns) && column >= extent.in<T>().columns) break;
    const Operand<T> columns = right(column);
    WARPMAX_UNROLL
    for (int p = 0; p < kParts; ++p) {
      float* own_sums = sums[p].value + column / 2;
      typename Operand<T>::Corrections own;
      rows[p].add_product(columns, own_sums, column < kKeptColumns ? kept.at(p, column) : own);
      if (column >= kKeptColumns) own.add_to(own_sums);
    }
  }
}

// The features that a product sums over: kCount from `first` on.
template <int kCount>
struct Features {
  int first = 0;
};

// scores += q * transposed k, for kParts runs of 16 rows from `first_row` on, and the keys from
// `first_key` on. The extent's terms count from the head's first feature.
template <class T, int kRows, class Keys, int kKeys, int kHeadSize, int kParts,
          int kFeatures = kHeadSize>
WARPMAX_DEVICE void multiply_keys(const SharedTile<T, kRows, kHeadSize>& q, int first_row,
                                  const Keys& k, Fragment<float, kKeys> (&scores)[kParts],
                                  int first_key = 0, int lane = fresh_lane_index(),
                                  Extent extent = {}, Features<kFeatures> features = {}) {
  Corrections<T, kKeys, kParts> corrections;
  const Extent used = extent.in<T>();
  if (used.is_empty()) return;
  const auto add_run = [&](int d) {
    multiply_run(
        [&](int p) { return along_features<Side::kLeft>(q, lane, first_row + p * kWarpRows, d); },
        [&](int key) { return along_features<Side::kRight>(k, lane, first_key + key, d); }, scores,
        corrections, used);
  };
  if constexpr (sizeof(T) == 2) {
    WARPMAX_UNROLL
    for (int d = 0; d < kFeatures; d += 16) add_run(features.first + d);
  } else {
    const int end = smaller(features.first + kFeatures, used.terms);
    WARPMAX_NO_UNROLL
    for (int d = features.first; d < end; d += 16) {
      __builtin_assume(d % 16 == 0 && d >= 0);
      add_run(d);
    }
  }
  corrections.add_to(scores);
}

// out += weights * the rows of v from `first_key` on. A row that sees one key gets its value, with
// no other error beside that of the split.
template <class T, class OwnWeights, int kTileKeys, int kValueSize, int kParts>
WARPMAX_DEVICE void multiply_values(const OwnWeights (&weights)[kParts],
                                    const SharedTile<T, kTileKeys, kValueSize>& v,
                                    Fragment<float, kValueSize> (&out)[kParts], int first_key = 0,
                                    int lane = fresh_lane_index(), Extent extent = {}) {
  constexpr int kKeys = 2 * sizeof(OwnWeights) / sizeof(T);
  // Registers hold the corrections of few columns from one run to the next.
  constexpr int kKeptColumns = kValueSize <= 128 ? 64 : 0;
  Corrections<T, kValueSize, kParts> kept;
  const Extent used = extent.in<T>();
  if (used.is_empty()) return;
  const auto add_run = [&](const OwnWeights(&own)[kParts], int own_key, int key) {
    multiply_run<kKeptColumns>([&](int p) { return along_keys<T>(own[p], own_key); },
                               [&](int d) {
                                 return along_tokens<Side::kRight>(v, lane, first_key + key, d,
                                                                   Split::kClose);
                               },
                               out, kept, used);
  };
  if constexpr (sizeof(T) == 2) {
    WARPMAX_UNROLL
    for (int key = 0; key < kKeys; key += 16) add_run(weights, key, key);
  } else {
    // Unrolled, this spills. Registers cannot be indexed, so the weights move up after each run.
    OwnWeights rest[] = {weights[0]};
    int key = 0;
    WARPMAX_NO_UNROLL
    do {
      add_run(rest, 0, key);
      WARPMAX_UNROLL
      for (int e = 8; e < OwnWeights::kSize; ++e) rest[0][e - 8] = rest[0][e];
    } while ((key += 16) < smaller(kKeys, used.terms));
  }
  kept.add_to(out, kKeptColumns);
}

// sums += kParts runs of 16 rows of the scores, or of their transpose, * some of the tokens'
// columns.
template <bool kTransposed, class T, int kTokens, class Tokens, int kColumns, int kParts>
WARPMAX_DEVICE void multiply_scores(const SharedTile<T, kTokens, kTokens>& scores, int first_row,
                                    const Tokens& tokens, uint32_t first_column,
                                    Fragment<float, kColumns> (&sums)[kParts], Extent extent) {
  constexpr int kPanel = Tokens::kPanelColumns;
  const int lane = fresh_lane_index();
  Corrections<T, kColumns, kParts> corrections;
  const Extent used = extent.in<T>();
  if (used.is_empty()) return;
  __builtin_assume(used.terms > 0);
#pragma unroll sizeof(T) == 2 ? kTokens / 16 : 1
  for (int token = 0; token < smaller(kTokens, used.terms); token += 16) {
    const auto weights = [&](int p) {
      const int row = first_row + p * kWarpRows;
      return kTransposed ? along_tokens<Side::kLeft>(scores, lane, token, row)
                         : along_keys(scores, lane, row, token);
    };
    const auto values = [&](int d) {
      // Panels lie one under another. Only a width that does not divide theirs crosses them.
      const uint32_t panel = (first_column + (kPanel % kColumns == 0 ? 0 : d)) / kPanel;
      const uint32_t column = (kColumns % kPanel == 0 ? d : first_column + d) % kPanel;
      return along_tokens<Side::kRight>(tokens, lane, panel * kTokens + token, column);
    };
    multiply_run(weights, values, sums, corrections, used);
  }
  corrections.add_to(sums);
}

}  // namespace warpmax::mma
