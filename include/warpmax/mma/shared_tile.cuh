// A tile of tokens in shared memory, in a half type or fp32.
#pragma once

#include "warpmax/mma/warp.cuh"
#include "warpmax/ptx/barrier.cuh"
#include "warpmax/ptx/memory.cuh"
#include "warpmax/ptx/mma.cuh"

namespace warpmax::mma {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kLanes;

// Panels of 128 bytes, in which a row's 16-byte chunks are permuted by its number. So the eight
// rows that ldmatrix reads at once lie in different banks, and copies stay aligned to cache lines.
// A narrow tile is one panel of 64 bytes.
template <class T, int kRows, int kColumns>
class SharedTile {
  static constexpr int kBytes = sizeof(T);
  static constexpr int kChunkColumns = 16 / kBytes;
  static constexpr int kRowBytes = kColumns * kBytes <= 64 ? 64 : 128;
  static constexpr int kPanels = ceil_div(kColumns * kBytes, 128);
  static constexpr int kPanelBytes = kRows * kRowBytes;

 public:
  using Element = T;
  static constexpr int kPanelColumns = 128 / kBytes;
  static constexpr int kRowThreads = kRowBytes / 16;  // which copy a row together
  static constexpr int kRowsAtOnce = kThreads / kRowThreads;

  WARPMAX_DEVICE T& at(uint32_t row, uint32_t column) {
    return *reinterpret_cast<T*>(bytes_ + column / kPanelColumns * kPanelBytes +
                                 chunk(row, column / kChunkColumns % 8) +
                                 column % kChunkColumns * sizeof(T));
  }

  // Where a lane's element of a fragment goes. `first_column` is a multiple of the fragment's
  // width.
  WARPMAX_DEVICE T* pair(uint32_t lane, uint32_t first_row, uint32_t first_column, int element) {
    const uint32_t own = lane % 4 * 2 * kBytes;
    const uint32_t first = first_column / kPanelColumns * kPanelBytes + first_row * kRowBytes +
                           chunk(lane / 4, first_column / kChunkColumns % 8 + own / 16) + own % 16;
    const int further = element / 4 * 8 * kBytes;
    return reinterpret_cast<T*>(bytes_ + (first ^ further % 128) + further / 128 * kPanelBytes +
                                row_of(element) * 8 * kRowBytes);
  }

  WARPMAX_DEVICE const T* pair(uint32_t lane, uint32_t first_row, uint32_t first_column,
                               int element) const {
    return const_cast<SharedTile*>(this)->pair(lane, first_row, first_column, element);
  }

  // Starts this thread's share of copying one row; what lies past `columns` becomes zeros.
  WARPMAX_DEVICE void load_row(uint32_t thread, int row, const char* source, int columns) {
    const int first = thread % kRowThreads * kChunkColumns;
    copy<false>(ptx::shared_address(bytes_) + chunk(row, thread % kRowThreads),
                source + first * sizeof(T), columns - first);
  }

  // The same for a whole tile, of which `rows` exist.
  template <int kBlockThreads = kThreads>
  WARPMAX_DEVICE void load(const char* source, int64_t stride, int rows, int columns) {
    constexpr int kAtOnce = kBlockThreads / kRowThreads;
    const uint32_t thread = fresh_thread_index();
    const int first = thread / kRowThreads;
    source += first * stride;
    if (kColumns * kBytes % kRowBytes == 0 && rows >= kRows && columns == kColumns) {
      const uint32_t target = ptx::shared_address(bytes_) + chunk(first, thread % kRowThreads);
      source += thread % kRowThreads * 16;
      WARPMAX_UNROLL
      for (int row = 0; row < kRows; row += kAtOnce, source += kAtOnce * stride) {
        copy<true>(target + row * kRowBytes, ptx::opaque(source), kColumns);
      }
      return;
    }
    WARPMAX_NO_UNROLL
    for (int row = first; row < kRows; row += kAtOnce, source += kAtOnce * stride) {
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

  // 16 rows of 32 bytes, as four matrices that run down and then across, or across and then down.
  template <bool kTransposed = false>
  WARPMAX_DEVICE void read_down(uint32_t lane, int row, int column, uint32_t (&matrices)[4]) const {
    read<kTransposed>(chunk(lane % 16, lane / 16), row, column, matrices);
  }

  template <bool kTransposed = false>
  WARPMAX_DEVICE void read_across(uint32_t lane, int row, int column,
                                  uint32_t (&matrices)[4]) const {
    read<kTransposed>(chunk(lane / 16 * 8 + lane % 8, lane / 8 % 2), row, column, matrices);
  }

  // ldmatrix cannot transpose fp32. This is the lane's first or second of 8 x 8 elements, as a
  // fragment of their transpose has them.
  WARPMAX_DEVICE T read_transposed(uint32_t lane, int row, int column, int second) const {
    const uint32_t own =
        chunk(lane % 4 * 2 + second, lane / 4 / kChunkColumns) + lane / 4 % kChunkColumns * kBytes;
    return *reinterpret_cast<const T*>(bytes_ + column / kPanelColumns * kPanelBytes +
                                       row * kRowBytes + (own ^ column % kPanelColumns * kBytes));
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
                        kWhole || panel * kPanelColumns < columns);
    }
  }

  template <bool kTransposed>
  WARPMAX_DEVICE void read(uint32_t lane_chunk, int row, int column,
                           uint32_t (&matrices)[4]) const {
    const uint32_t corner =
        ptx::shared_address(bytes_) + column / kPanelColumns * kPanelBytes + row * kRowBytes;
    ptx::load_matrices<kTransposed>(corner + (lane_chunk ^ column % kPanelColumns * kBytes),
                                    matrices);
  }

  alignas(128) char bytes_[kPanels * kPanelBytes];
};

}  // namespace warpmax::mma
