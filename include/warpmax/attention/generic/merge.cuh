// A merge. Each thread works out one row's shares, and the block then adds up those rows together.
#pragma once

#include "warpmax/attention/plan/merge.h"
#include "warpmax/core/integers.h"
#include "warpmax/ptx/barrier.cuh"
#include "warpmax/ptx/memory.cuh"
#include "warpmax/testing/loops.cuh"

namespace warpmax::attention::generic {

inline constexpr int kMergeThreads = 128;
inline constexpr int kMergeBlocks = 6;  // to a multiprocessor; more would spill
inline constexpr int kMergeVector = 8;  // features that a thread takes at once, if rows are aligned

template <class T, int kCount>
struct alignas(smaller<int>(kCount * sizeof(T), 16)) Features {
  T at[kCount];

  // Zeros for a part that lacks the row.
  static WARPMAX_DEVICE Features load(const char* row, int index) {
    return ptx::load_or_zero(row != nullptr, reinterpret_cast<const Features*>(row) + index);
  }

  template <class Acc>
  static WARPMAX_DEVICE void store(char* row, int index, const Features<Acc, kCount>& sums) {
    Features rounded;
    WARPMAX_UNROLL
    for (int e = 0; e < kCount; ++e) rounded.at[e] = static_cast<T>(sums.at[e]);
    reinterpret_cast<Features*>(row)[index] = rounded;
  }
};

template <class T, int kCount>
WARPMAX_DEVICE void add_up_rows(const Merge& merge, const Merge::Row<Accumulator<T>>* rows,
                                uint32_t row_count) {
  using Piece = Features<T, kCount>;
  using Sums = Features<Accumulator<T>, kCount>;
  testing::note_loop<Merge, sizeof(T), kCount>();
  const uint32_t runs = merge.size[kKey] / kCount;
  WARPMAX_NO_UNROLL
  for (uint32_t number = threadIdx.x; number < row_count * runs; number += kMergeThreads) {
    const auto& row = rows[number / runs];
    const int run = number % runs;
    Sums sums = Sums::load(row.outs[Merge::kEarlier], run);
    Piece pieces[Merge::kMostPieces];
    WARPMAX_UNROLL
    for (int n = 0; n < Merge::kMostPieces; ++n) pieces[n] = Piece::load(row.outs[n], run);
    ptx::issue_loads_now();
    WARPMAX_UNROLL
    for (int e = 0; e < kCount; ++e) {
      sums.at[e] *= row.shares[Merge::kEarlier];
      WARPMAX_UNROLL
      for (int n = 0; n < Merge::kMostPieces; ++n)
        sums.at[e] += row.shares[n] * static_cast<Accumulator<T>>(pieces[n].at[e]);
    }
    merge.is_last ? Piece::store(row.merged, run, sums) : Sums::store(row.merged, run, sums);
  }
}

template <class T>
__global__ void __launch_bounds__(kMergeThreads, kMergeBlocks)
    merge_kernel(const __grid_constant__ Merge merge, bool has_vector_rows) {
  using Acc = Accumulator<T>;
  __shared__ Merge::Row<Acc> rows[kMergeThreads];
  const int64_t first = int64_t{blockIdx.x} * kMergeThreads;
  const uint32_t count = smaller<int64_t>(merge.rows() - first, kMergeThreads);
  if (threadIdx.x < count) rows[threadIdx.x] = merge.weigh_row<Acc>(first + threadIdx.x);
  ptx::sync_threads();  // `rows` is written
  has_vector_rows ? add_up_rows<T, kMergeVector>(merge, rows, count)
                  : add_up_rows<T, 1>(merge, rows, count);
}

}  // namespace warpmax::attention::generic
