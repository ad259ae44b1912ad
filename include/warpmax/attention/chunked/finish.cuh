// Folds the extra splits into each row's first, and writes its results. After the mma.sync kernel,
// rows with no extra splits come here too.
#pragma once

#include "warpmax/attention/chunked/fold.cuh"
#include "warpmax/attention/schedule/chunks.h"
#include "warpmax/attention/schedule/unused_rows.h"
#include "warpmax/attention/tile/row_result.h"
#include "warpmax/mma/warp.cuh"
#include "warpmax/ptx/early_start.cuh"
#include "warpmax/ptx/half.cuh"

namespace warpmax::attention::chunked {

inline constexpr int kFinishWarps = 4;

// Where a row's sums lie, split by split.
struct PartialRows {
  int64_t first;
  int64_t first_extra = 0;
  int64_t stride = 0;
  int extra_splits = 0;

  WARPMAX_DEVICE PartialRows(const ChunkedArgs& args, Sequence queries, RowIndex<int> row)
      : first(partial_row(args, queries, row, kFirstSplit)) {
    if (args.most_extra_items == 0) return;
    const SequenceSplits splits(args, queries, args.keys_of(row.batch));
    const uint32_t second = splits.second_place(args, row);
    first = partial_row(args, queries, row, first_split_place(args, second));
    first_extra = partial_row(args, queries, row, second);
    stride = splits.split_items() * args.item_rows;
    extra_splits = splits.extra_splits();
  }
};

struct FoldedRow {
  WeightSum<float> total;
  float4 sums;
};

// A whole warp calls this. It loads many splits before it folds any, as each load takes long.
WARPMAX_DEVICE FoldedRow fold_splits(const ChunkedArgs& args, const PartialRows& rows, int column) {
  constexpr int kAtOnce = 16;
  const auto values_at = [&](int64_t row) {
    return reinterpret_cast<const float4*>(args.split_values + row * args.value_size + column);
  };
  const int64_t step = rows.stride * args.value_size / 4;
  const float4* next = values_at(rows.first_extra);
  const float4* of_first = values_at(rows.first);
  ptx::await_last_kernel();
  WeightSum<float> total = args.split_sums[rows.first];
  float4 sums = *of_first;
  for (int first = 0; first < rows.extra_splits; first += kAtOnce) {
    const int own_split = smaller(first + lane_index() % kAtOnce, rows.extra_splits - 1);
    const WeightSum<float> own = args.split_sums[rows.first_extra + own_split * rows.stride];
    float4 parts[kAtOnce] = {};
    WARPMAX_UNROLL
    for (int n = 0; n < kAtOnce; ++n, next += step) {
      if (first + n < rows.extra_splits) parts[n] = *next;
    }
    WARPMAX_UNROLL
    for (int n = 0; n < kAtOnce; ++n) {
      const Fold fold(total,
                      {__shfl_sync(kAllLanes, own.max, n), __shfl_sync(kAllLanes, own.sum, n)});
      if (first + n >= rows.extra_splits) continue;
      total = fold.total();
      sums = {fold.add(sums.x, parts[n].x), fold.add(sums.y, parts[n].y),
              fold.add(sums.z, parts[n].z), fold.add(sums.w, parts[n].w)};
    }
  }
  return {total, sums};
}

// A lane has four features.
template <class T>
WARPMAX_DEVICE void finish_row_of_out(const ChunkedArgs& args, uint32_t number) {
  const uint32_t heads = args.size[kHead];
  const uint32_t tokens = args.out_tokens();
  const RowIndex<int> token{static_cast<int>(number / heads / tokens),
                            static_cast<int>(number % heads),
                            static_cast<int>(number / heads % tokens)};
  const int batch =
      args.ragged() ? RaggedSide::queries(args).sequence_at(token.query) : token.batch;
  const Sequence queries = args.queries_of(batch);
  const int query = token.query - queries.start;
  if (query < 0 || query >= queries.length) return;
  const PartialRows rows(args, queries, {batch, token.head, query});
  if (args.finishes_unsplit && rows.extra_splits == 0) return;

  // Lanes past the last feature repeat it, and write nothing.
  for (int first_column = 0; first_column < args.value_size; first_column += 4 * kLanes) {
    const int column = first_column + 4 * lane_index();
    const auto [total, sums] = fold_splits(args, rows, smaller(column, args.value_size - 4));
    if (column >= args.value_size) return;

    const RowResult<float> result = finish_row(args, token.head, total);
    const auto pack = [&](float low, float high) {
      return ptx::pack_scaled<T>(without_negative_zero(low), without_negative_zero(high),
                                 result.factor);
    };
    *reinterpret_cast<uint2*>(args.out.row<T>(token) + column) = {pack(sums.x, sums.y),
                                                                  pack(sums.z, sums.w)};
    if (column == 0) result.write_lse(args, token);
  }
}

// A warp to a row. It finds its first row while the main kernel ends: that has awaited the kernels
// before it, which wrote the lengths and the schedule.
template <class T>
__global__ void __launch_bounds__(kFinishWarps* kLanes)
    finish_kernel(const __grid_constant__ ChunkedArgs args) {
  __threadfence();  // so that L1 holds nothing older
  const bool has_rows = !args.finishes_unsplit || item_count(args) > args.order.items();
  for (uint32_t number = blockIdx.x * kFinishWarps + warp_index();
       has_rows && number < args.out_rows(); number += gridDim.x * kFinishWarps)
    finish_row_of_out<T>(args, number);
  ptx::await_last_kernel();  // also with no row, as the next kernel awaits only this one
}

}  // namespace warpmax::attention::chunked
