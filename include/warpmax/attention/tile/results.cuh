// Writing one warp's 16 finished rows.
#pragma once

#include "warpmax/attention/schedule/work.h"
#include "warpmax/attention/tile/online_softmax.cuh"
#include "warpmax/attention/tile/row_result.h"
#include "warpmax/ptx/half.cuh"
#include "warpmax/ptx/memory.cuh"

namespace warpmax::attention {

// The one of its two rows that a lane finishes: the upper in even lanes, and the lower in odd ones.
struct OwnRow {
  int r;
  RowIndex<int> index;
  bool writes;

  WARPMAX_DEVICE OwnRow(const KernelArgs& args, const Work& work, int first_row) {
    const int lane = fresh_lane_index();
    r = lane % 2;
    const TileRow row = work.row(args, first_row + lane_row(lane, r));
    index = row.index;
    writes = row.exists && lane % 4 < 2;
  }

  template <class Value>
  WARPMAX_DEVICE Value of(Value upper, Value lower) const {
    return r == 0 ? upper : lower;
  }

  // Writes `lse`. Returns what makes both rows' sums of values final.
  template <class Acc>
  WARPMAX_DEVICE RowFactors<Acc> finish(const KernelArgs& args, const Work& work,
                                        WeightSum<Acc> total) const {
    const RowResult<Acc> result = finish_row(args, index.head, total);
    if (writes) result.write_lse(args, args.tokens_are_a_bound ? index : work.token(index));
    return {
        {__shfl_sync(kAllLanes, result.factor, 0, 4), __shfl_sync(kAllLanes, result.factor, 1, 4)}};
  }
};

// Writes `lse`, or a split's sums of weights. Returns what makes the sums of values final.
template <class T, bool kTracksLargest, class Acc = Accumulator<T>>
WARPMAX_DEVICE RowFactors<Acc> finish_rows(const KernelArgs& args, const Work& work, int first_row,
                                           const OnlineSoftmax<T, kTracksLargest>& softmax) {
  const WeightSum<Acc> upper = softmax.total(args, 0);
  const WeightSum<Acc> lower = softmax.total(args, 1);
  const OwnRow row(args, work, first_row);
  const WeightSum<Acc> total = row.of(upper, lower);

  if constexpr (sizeof(T) <= 4) {
    if (args.split_sums != nullptr) {
      if (row.writes) args.split_sums[args.split_row(work.split, row.index)] = total;
      if (!kSplitsHoldMeans<T>) return {};
      return {{inverse_of_sum(upper.sum), inverse_of_sum(lower.sum)}};
    }
  }
  WeightSum<Acc> largest = total;
  if constexpr (kTracksLargest) {
    if (args.row_maxima) largest.max = row.of(softmax.largest(args, 0), softmax.largest(args, 1));
  }
  if (row.writes) write_maximum(args, work.token(row.index), largest);
  return row.finish(args, work, total);
}

// Writes the first `columns` in fp32. target(row) is where one of the 16 rows goes, or null.
template <int kColumns, class Target>
WARPMAX_DEVICE void store_unrounded(const Fragment<float, kColumns>& values, int columns,
                                    Target target) {
  const int lane = fresh_lane_index();
  WARPMAX_UNROLL
  for (int r = 0; r < 2; ++r) {
    float* row = target(lane_row(lane, r));
    const int own_columns = row != nullptr ? columns : 0;
    WARPMAX_UNROLL
    for (int e = 2 * r; e < values.kSize; e += 4) {
      if (column_of(e) >= own_columns) continue;
      *reinterpret_cast<float2*>(row + lane_column(lane) + column_of(e)) = {values[e],
                                                                            values[e + 1]};
    }
  }
}

template <int kColumns>
WARPMAX_DEVICE void store_split(const KernelArgs& args, const Work& work, int first_row,
                                const Fragment<float, kColumns>& values) {
  store_unrounded(values, args.value_size, [&](int number) {
    const TileRow row = work.row(args, first_row + number);
    return row.exists ? args.split_values + args.split_row(work.split, row.index) * args.value_size
                      : nullptr;
  });
}

template <int kColumns>
WARPMAX_DEVICE Fragment<float, kColumns> scaled(Fragment<float, kColumns> values,
                                                const RowFactors<float>& final) {
  WARPMAX_UNROLL
  for (int e = 0; e < values.kSize; ++e) values[e] = weighted(final.factor[row_of(e)], values[e]);
  return values;
}

// The same for values * final.
template <class T, int kColumns, class Target>
requires(sizeof(T) == 4) WARPMAX_DEVICE
    void store_fragment(const Fragment<float, kColumns>& values, const RowFactors<float>& final,
                        int columns, Target target) {
  store_unrounded(scaled(values, final), columns, target);
}

// In a half type a quad trades its pairs, so that it stores 64 adjacent bytes: memory is slow to
// take fewer.
template <class T, int kColumns, class Target>
requires(sizeof(T) == 2) WARPMAX_DEVICE
    void store_fragment(const Fragment<float, kColumns>& values, const RowFactors<float>& final,
                        int columns, Target target) {
  const int lane = fresh_lane_index();
  const int first_column = lane % 4 * 8;
  WARPMAX_UNROLL
  for (int r = 0; r < 2; ++r) {
    T* row = target(lane_row(lane, r));
    const int own_columns =
        row != nullptr ? (kColumns % 32 == 0 ? columns : smaller(columns, kColumns)) - first_column
                       : 0;
    WARPMAX_UNROLL
    for (int column = 0; column < kColumns; column += 32) {
      uint32_t pairs[4] = {};
      WARPMAX_UNROLL
      for (int p = 0; p < 4; ++p) {
        const int e = column / 2 + 4 * p + 2 * r;
        if (e < values.kSize)
          pairs[p] = ptx::pack_scaled<T>(values[e], values[e + 1], final.factor[r]);
      }
      quad_transpose(pairs);
      ptx::store_if(column < own_columns, row + first_column + column, pairs);
    }
  }
}

// The target for a warp's rows of a tensor that is laid out as q is.
template <class T>
WARPMAX_DEVICE auto query_rows(const KernelArgs& args, const View& view, const Work& work,
                               int first_row, int column = 0) {
  return [&, first_row, column](int number) -> T* {
    const TileRow row = work.row(args, first_row + number);
    return row.exists ? view.row<T>(work.token(row.index)) + column : nullptr;
  };
}

template <class T, int kColumns>
WARPMAX_DEVICE void store_rows(const KernelArgs& args, const Work& work, int first_row,
                               const Fragment<float, kColumns>& values,
                               const RowFactors<float>& final) {
  if (args.split_sums != nullptr)
    return store_split(args, work, first_row, kSplitsHoldMeans<T> ? scaled(values, final) : values);
  store_fragment<T>(values, final, args.value_size, query_rows<T>(args, args.out, work, first_row));
}

// Weights as the left operand of the product with the values.
template <class T, int kKeys>
WARPMAX_DEVICE void pack_weights(const Fragment<float, kKeys>& weights,
                                 uint32_t (&pairs)[kKeys / 4]) {
  WARPMAX_UNROLL
  for (int p = 0; p < kKeys / 4; ++p) pairs[p] = ptx::pack<T>(weights[2 * p], weights[2 * p + 1]);
}

template <class T, int kKeys>
WARPMAX_DEVICE void pack_weights(const Fragment<float, kKeys>& weights, Fragment<T, kKeys>& same) {
  same = weights;
}

}  // namespace warpmax::attention
