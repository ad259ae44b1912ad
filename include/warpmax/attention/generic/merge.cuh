// A merge. Each thread works out one row's shares, and the block then adds up those rows together.
#pragma once

#include "warpmax/attention/plan/merge.h"
#include "warpmax/core/vector.h"
#include "warpmax/ptx/barrier.cuh"
#include "warpmax/ptx/memory.cuh"
#include "warpmax/testing/loops.cuh"

namespace warpmax::attention::generic {

inline constexpr int kMergeThreads = 128;
inline constexpr int kMergeBlocks = 6;  // to a multiprocessor; more would spill
inline constexpr int kMergeVector = 8;  // features that a thread takes at once, if rows are aligned

// Zeros for a part that lacks the row.
template <class Run>
WARPMAX_DEVICE Run load_run(const char* row, int index) {
  return ptx::load_or_zero(row != nullptr, reinterpret_cast<const Run*>(row) + index);
}

template <class T, int kCount>
WARPMAX_DEVICE void add_up_rows(const Merge& merge, const Merge::Row<Accumulator<T>>* rows,
                                uint32_t row_count) {
  using Piece = Vector<T, kCount>;
  using Sums = Vector<Accumulator<T>, kCount>;
  testing::note_loop<Merge, sizeof(T), kCount>();
  const uint32_t runs = merge.size[kKey] / kCount;
  WARPMAX_NO_UNROLL
  for (uint32_t number = threadIdx.x; number < row_count * runs; number += kMergeThreads) {
    const auto& row = rows[number / runs];
    const int run = number % runs;
    Sums sums = load_run<Sums>(row.outs[Merge::kEarlier], run);
    Piece pieces[Merge::kMostPieces];
    WARPMAX_UNROLL
    for (int n = 0; n < Merge::kMostPieces; ++n) pieces[n] = load_run<Piece>(row.outs[n], run);
    ptx::issue_loads_now();
    WARPMAX_UNROLL
    for (int e = 0; e < kCount; ++e) {
      sums.element[e] *= row.shares[Merge::kEarlier];
      WARPMAX_UNROLL
      for (int n = 0; n < Merge::kMostPieces; ++n)
        sums.element[e] += row.shares[n] * static_cast<Accumulator<T>>(pieces[n].element[e]);
    }
    if (merge.is_last) {
      reinterpret_cast<Piece*>(row.merged)[run] = sums.template as<T>();
    } else {
      reinterpret_cast<Sums*>(row.merged)[run] = sums;
    }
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
