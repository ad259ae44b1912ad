// A tile of half-precision tokens in shared memory, and a warp's products with it.
#pragma once

#include "warpmax/mma/warp.cuh"
#include "warpmax/ptx/barrier.cuh"
#include "warpmax/ptx/memory.cuh"
#include "warpmax/ptx/mma.cuh"

namespace warpmax::mma {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kLanes;

// Panels of 64 columns, in which a row's 16-byte chunks are permuted by its number. So the eight
// rows that ldmatrix reads at once lie in different banks, and copies stay aligned to cache lines.
// A narrow tile is one panel of 32 columns.
template <class T, int kRows, int kColumns>
class SharedTile {
  static constexpr int kRowBytes = kColumns <= 32 ? 64 : 128;
  static constexpr int kPanels = ceil_div(kColumns, 64);
  static constexpr int kPanelBytes = kRows * kRowBytes;

 public:
  static constexpr int kRowThreads = kRowBytes / 16;  // which copy a row together
  static constexpr int kRowsAtOnce = kThreads / kRowThreads;

  WARPMAX_DEVICE T& at(uint32_t row, uint32_t column) {
    return *reinterpret_cast<T*>(bytes_ + column / 64 * kPanelBytes + chunk(row, column / 8 % 8) +
                                 column % 8 * sizeof(T));
  }

  // Where a lane's element of a fragment goes. `first_column` is a multiple of the fragment's
  // width.
  WARPMAX_DEVICE T* pair(uint32_t lane, uint32_t first_row, uint32_t first_column, int element) {
    const uint32_t first = first_column / 64 * kPanelBytes + first_row * kRowBytes +
                           chunk(lane / 4, first_column / 8 % 8) + lane % 4 * 4;
    return reinterpret_cast<T*>(bytes_ + (first ^ element % 32 / 4 * 16) +
                                element / 32 * kPanelBytes + row_of(element) * 8 * kRowBytes);
  }

  // Starts this thread's share of copying one row; what lies past `columns` becomes zeros.
  WARPMAX_DEVICE void load_row(uint32_t thread, int row, const char* source, int columns) {
    const int first = thread % kRowThreads * 8;
    copy<false>(ptx::shared_address(bytes_) + chunk(row, thread % kRowThreads),
                source + first * sizeof(T), columns - first);
  }

  // The same for a whole tile, of which `rows` exist.
  WARPMAX_DEVICE void load(const char* source, int64_t stride, int rows, int columns) {
    const uint32_t thread = fresh_thread_index();
    const int first = thread / kRowThreads;
    source += first * stride;
    if (kColumns % (kRowBytes / 2) == 0 && rows >= kRows && columns == kColumns) {
      const uint32_t target = ptx::shared_address(bytes_) + chunk(first, thread % kRowThreads);
      source += thread % kRowThreads * 16;
      WARPMAX_UNROLL
      for (int row = 0; row < kRows; row += kRowsAtOnce, source += kRowsAtOnce * stride) {
        copy<true>(target + row * kRowBytes, ptx::opaque(source), kColumns);
      }
      return;
    }
    WARPMAX_NO_UNROLL
    for (int row = first; row < kRows; row += kRowsAtOnce, source += kRowsAtOnce * stride) {
      load_row(thread, row, source, row < rows ? columns : 0);
    }
  }

  // The same for a warp's 16 rows.
  WARPMAX_DEVICE void load_warp_rows(int first_row, const char* source, int64_t stride, int rows,
                                     int columns) {
    constexpr int kAtOnce = kLanes / kRowThreads;
    const int lane = lane_index();
    const int first = lane / kRowThreads;
    source += first * stride;
    WARPMAX_UNROLL
    for (int row = 0; row < kWarpRows; row += kAtOnce, source += kAtOnce * stride)
      load_row(lane, first_row + first + row, source, first + row < rows ? columns : 0);
  }

  // 16 x 16 elements, as four matrices that run down and then across, or across and then down.
  template <bool kTransposed = false>
  WARPMAX_DEVICE void read_down(uint32_t lane, int row, int column, uint32_t (&matrices)[4]) const {
    read<kTransposed>(chunk(lane % 16, lane / 16), row, column, matrices);
  }

  template <bool kTransposed = false>
  WARPMAX_DEVICE void read_across(uint32_t lane, int row, int column,
                                  uint32_t (&matrices)[4]) const {
    read<kTransposed>(chunk(lane / 16 * 8 + lane % 8, lane / 8 % 2), row, column, matrices);
  }

  // 16 whole rows, from a fragment's pairs. From sm_90 on.
  WARPMAX_DEVICE void write(uint32_t lane, int row, const uint32_t (&pairs)[kColumns / 4]) {
    const uint32_t first =
        ptx::shared_address(bytes_) + row * kRowBytes + chunk(lane % 16, lane / 16);
    WARPMAX_UNROLL
    for (int column = 0; column < kColumns; column += 16)
      ptx::store_matrices((first ^ column % 64 * 2) + column / 64 * kPanelBytes,
                          pairs + column / 4);
  }

 private:
  static WARPMAX_DEVICE uint32_t chunk(uint32_t row, uint32_t number) {
    return row * kRowBytes + (number ^ row % 8 / (128 / kRowBytes)) * 16;
  }

  template <bool kWhole>
  static WARPMAX_DEVICE void copy(uint32_t target, const char* source, int columns) {
    WARPMAX_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::copy_or_zero(target + panel * kPanelBytes, source + panel * kRowBytes,
                        kWhole || panel * 64 < columns);
    }
  }

  template <bool kTransposed>
  WARPMAX_DEVICE void read(uint32_t lane_chunk, int row, int column,
                           uint32_t (&matrices)[4]) const {
    const uint32_t corner =
        ptx::shared_address(bytes_) + column / 64 * kPanelBytes + row * kRowBytes;
    ptx::load_matrices<kTransposed>(corner + (lane_chunk ^ column % 64 * 2), matrices);
  }

  alignas(128) char bytes_[kPanels * kPanelBytes];
};

// scores += q * transposed k, for kParts runs of 16 rows from `first_row` on, and the keys from
// `first_key` on.
template <class T, int kRows, int kTileKeys, int kKeys, int kHeadSize, int kParts>
WARPMAX_DEVICE void multiply_keys(const SharedTile<T, kRows, kHeadSize>& q, int first_row,
                                  const SharedTile<T, kTileKeys, kHeadSize>& k,
                                  Fragment<float, kKeys> (&scores)[kParts], int first_key = 0,
                                  int lane = fresh_lane_index()) {
  WARPMAX_UNROLL
  for (int d = 0; d < kHeadSize; d += 16) {
    uint32_t queries[kParts][4];
    WARPMAX_UNROLL
    for (int p = 0; p < kParts; ++p) q.read_down(lane, first_row + p * kWarpRows, d, queries[p]);
    WARPMAX_UNROLL
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t keys[4];
      k.read_across(lane, first_key + key, d, keys);
      WARPMAX_UNROLL
      for (int p = 0; p < kParts; ++p) {
        ptx::mma<T>(scores[p].value + key / 2, queries[p], keys);
        ptx::mma<T>(scores[p].value + key / 2 + 4, queries[p], keys + 2);
      }
    }
  }
}

// out += weights * the rows of v from `first_key` on.
template <class T, int kPairs, int kKeys, int kValueSize, int kParts>
WARPMAX_DEVICE void multiply_values(const uint32_t (&weights)[kParts][kPairs],
                                    const SharedTile<T, kKeys, kValueSize>& v,
                                    Fragment<float, kValueSize> (&out)[kParts], int first_key = 0,
                                    int lane = fresh_lane_index()) {
  WARPMAX_UNROLL
  for (int key = 0; key < 4 * kPairs; key += 16) {
    WARPMAX_UNROLL
    for (int d = 0; d < kValueSize; d += 16) {
      uint32_t values[4];
      v.template read_down<true>(lane, first_key + key, d, values);
      WARPMAX_UNROLL
      for (int p = 0; p < kParts; ++p) {
        ptx::mma<T>(out[p].value + d / 2, weights[p] + key / 4, values);
        ptx::mma<T>(out[p].value + d / 2 + 4, weights[p] + key / 4, values + 2);
      }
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
  static_assert(kColumns <= 64);
  const int lane = fresh_lane_index();
  WARPMAX_UNROLL
  for (int token = 0; token < kTokens; token += 16) {
    uint32_t weights[kParts][4];
    WARPMAX_UNROLL
    for (int p = 0; p < kParts; ++p) {
      if constexpr (kTransposed) {
        scores.template read_across<true>(lane, token, first_row + p * kWarpRows, weights[p]);
      } else {
        scores.read_down(lane, first_row + p * kWarpRows, token, weights[p]);
      }
    }
    WARPMAX_UNROLL
    for (int d = 0; d < kColumns; d += 16) {
      uint32_t values[4];
      // Panels lie one under another. Only a width that does not divide theirs crosses them.
      const uint32_t panel = (first_column + (64 % kColumns == 0 ? 0 : d)) / 64;
      const uint32_t column = kColumns == 64 ? d : (first_column + d) % 64;
      tokens.template read_down<true>(lane, panel * kTokens + token, column, values);
      WARPMAX_UNROLL
      for (int p = 0; p < kParts; ++p) {
        ptx::mma<T>(sums[p].value + d / 2, weights[p], values);
        ptx::mma<T>(sums[p].value + d / 2 + 4, weights[p], values + 2);
      }
    }
  }
}

}  // namespace warpmax::mma
