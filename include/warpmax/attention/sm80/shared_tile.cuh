// A tile of half-precision tokens in shared memory, and a warp's products with it.
#pragma once

#include "warpmax/attention/warp.cuh"
#include "warpmax/ptx/mma.cuh"

namespace warpmax::attention::sm80 {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kLanes;

template <class T, int kRows, int kColumns>
struct SharedTile {
  // The padding puts the eight rows that ldmatrix reads at once in different banks.
  static constexpr int kRowBytes = kColumns * sizeof(T) + 16;
  static constexpr int kRowsAtOnce = kThreads / 8;

  alignas(16) T element[kRows][kRowBytes / sizeof(T)];

  // Starts this thread's share of copying one row; what lies past `columns` becomes zeros.
  WARPMAX_DEVICE void load_row(uint32_t thread, int row, const char* source, int columns) {
    const int first = thread % 8 * 8;
    const uint32_t target = ptx::shared_address(&element[row][first]);
    WARPMAX_UNROLL
    for (int column = 0; column < kColumns; column += 64) {
      if (column + 64 > kColumns && column + first >= kColumns) break;
      ptx::copy_or_zero(target + column * sizeof(T), source + (first + column) * sizeof(T),
                        column < columns - first);
    }
  }

  // The same for a whole tile, of which `rows` exist.
  WARPMAX_DEVICE void load(const char* source, int64_t stride, int rows, int columns) {
    const uint32_t thread = fresh_thread_index();
    const int first = thread / 8;
    source += first * stride;
    if (rows >= kRows && columns == kColumns) {
      WARPMAX_UNROLL
      for (int row = 0; row < kRows; row += kRowsAtOnce, source += kRowsAtOnce * stride) {
        load_row(thread, first + row, source,
                 2 * kColumns);  // a constant, so that nothing is compared
      }
      return;
    }
    WARPMAX_NO_UNROLL
    for (int row = first; row < kRows; row += kRowsAtOnce, source += kRowsAtOnce * stride) {
      load_row(thread, row, source, row < rows ? columns : 0);
    }
  }

  // 16 x 16 elements, as four matrices that run down and then across, or across and then down.
  template <bool kTransposed = false>
  WARPMAX_DEVICE void read_down(int row, int column, uint32_t (&matrices)[4]) const {
    read<kTransposed>(row + lane_index() % 16, column + lane_index() / 16 * 8, matrices);
  }

  WARPMAX_DEVICE void read_across(int row, int column, uint32_t (&matrices)[4]) const {
    const int lane = lane_index();
    read<false>(row + lane / 16 * 8 + lane % 8, column + lane / 8 % 2 * 8, matrices);
  }

 private:
  template <bool kTransposed>
  WARPMAX_DEVICE void read(int row, int column, uint32_t (&matrices)[4]) const {
    ptx::load_matrices<kTransposed>(
        ptx::shared_address(element) + row * kRowBytes + column * sizeof(T), matrices);
  }
};

// scores += q * transposed k, for kParts runs of 16 rows from `first_row` on.
template <class T, int kRows, int kKeys, int kHeadSize, int kParts>
WARPMAX_DEVICE void multiply_keys(const SharedTile<T, kRows, kHeadSize>& q, int first_row,
                                  const SharedTile<T, kKeys, kHeadSize>& k,
                                  Fragment<float, kKeys> (&scores)[kParts]) {
  WARPMAX_UNROLL
  for (int d = 0; d < kHeadSize; d += 16) {
    uint32_t queries[kParts][4];
    WARPMAX_UNROLL
    for (int p = 0; p < kParts; ++p) q.read_down(first_row + p * kWarpRows, d, queries[p]);
    WARPMAX_UNROLL
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t keys[4];
      k.read_across(key, d, keys);
      WARPMAX_UNROLL
      for (int p = 0; p < kParts; ++p) {
        ptx::mma<T>(scores[p].value + key / 2, queries[p], keys);
        ptx::mma<T>(scores[p].value + key / 2 + 4, queries[p], keys + 2);
      }
    }
  }
}

// out += weights * v
template <class T, int kKeys, int kValueSize, int kParts>
WARPMAX_DEVICE void multiply_values(const uint32_t (&weights)[kParts][kKeys / 4],
                                    const SharedTile<T, kKeys, kValueSize>& v,
                                    Fragment<float, kValueSize> (&out)[kParts]) {
  WARPMAX_UNROLL
  for (int key = 0; key < kKeys; key += 16) {
    WARPMAX_UNROLL
    for (int d = 0; d < kValueSize; d += 16) {
      uint32_t values[4];
      v.template read_down<true>(key, d, values);
      WARPMAX_UNROLL
      for (int p = 0; p < kParts; ++p) {
        ptx::mma<T>(out[p].value + d / 2, weights[p] + key / 4, values);
        ptx::mma<T>(out[p].value + d / 2 + 4, weights[p] + key / 4, values + 2);
      }
    }
  }
}

}  // namespace warpmax::attention::sm80
