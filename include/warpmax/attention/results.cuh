// Writing one warp's 16 finished rows.
#pragma once

#include "warpmax/attention/online_softmax.cuh"
#include "warpmax/attention/row_result.h"
#include "warpmax/attention/work.h"
#include "warpmax/ptx/half.cuh"
#include "warpmax/ptx/memory.cuh"

namespace warpmax::attention {

// Writes `lse`, or a split's sums of weights. Returns what makes the sums of values final.
template <class T, class Acc = Accumulator<T>>
WARPMAX_DEVICE RowFactors<Acc> finish_rows(const KernelArgs& args, const Work& work, int first_row,
                                           const OnlineSoftmax<T>& softmax) {
  // Even lanes work out the upper row, and odd lanes the lower.
  const int lane = fresh_lane_index();
  const WeightSum<Acc> upper = softmax.total(args, 0);
  const WeightSum<Acc> lower = softmax.total(args, 1);
  const WeightSum<Acc> total = lane % 2 == 0 ? upper : lower;
  const TileRow row = work.row(args, first_row + lane_row(lane, lane % 2));
  const bool writes = row.exists && lane % 4 < 2;

  if constexpr (sizeof(T) == 2) {
    if (args.split_sums != nullptr) {
      if (writes) args.split_sums[args.split_row(work.split, work.token(row.index))] = total;
      return {};
    }
  }
  const RowResult<Acc> result = finish_row(args, row.index.head, total);
  if (writes) result.write_lse(args, args.tokens_are_a_bound ? row.index : work.token(row.index));
  return {
      {__shfl_sync(kAllLanes, result.factor, 0, 4), __shfl_sync(kAllLanes, result.factor, 1, 4)}};
}

template <int kColumns>
WARPMAX_DEVICE void store_split(const KernelArgs& args, const Work& work, int first_row,
                                const Fragment<float, kColumns>& values) {
  const int lane = fresh_lane_index();
  WARPMAX_UNROLL
  for (int r = 0; r < 2; ++r) {
    const TileRow row = work.row(args, first_row + lane_row(lane, r));
    float* target = args.split_values + lane_column(lane) +
                    args.split_row(work.split, work.token(row.index)) * args.value_size;
    const int columns = row.exists ? args.value_size : 0;
    WARPMAX_UNROLL
    for (int e = 2 * r; e < values.kSize; e += 4) {
      if (column_of(e) >= columns) continue;
      *reinterpret_cast<float2*>(target + column_of(e)) = {values[e], values[e + 1]};
    }
  }
}

// Of a fragment's 16 rows by 16 columns, where the 8 elements that a lane stores begin.
WARPMAX_DEVICE int stored_row() {
  const int lane = fresh_lane_index();
  return lane_row(lane, lane % 2);
}

WARPMAX_DEVICE int stored_column() { return fresh_lane_index() % 4 / 2 * 8; }

// Writes the first `columns` of values * final; `row` is where stored_row() goes. A quad trades
// its pairs, so that each lane stores 16 adjacent bytes.
template <class T, int kColumns>
WARPMAX_DEVICE void store_fragment(T* row, int columns, const Fragment<float, kColumns>& values,
                                   const RowFactors<float>& final) {
  const int lane = fresh_lane_index();
  const int first_column = stored_column();
  row += first_column;
  columns -= first_column;
  WARPMAX_UNROLL
  for (int column = 0; column < kColumns; column += 16) {
    uint32_t pairs[4];
    WARPMAX_UNROLL
    for (int p = 0; p < 4; ++p) {
      const int e = column / 2 + 2 * p;
      const float factor = final.factor[row_of(e)];
      pairs[p] = ptx::pack<T>(values[e] * factor, values[e + 1] * factor);
    }
    quad_transpose(pairs);
    ptx::store_if(column < columns, row + column, pairs);
  }
  if ((lane % 2 == 0 ? final.factor[0] : final.factor[1]) != 0) return;
  WARPMAX_NO_UNROLL
  for (int column = 0; column < smaller(columns, kColumns); column += 16)
    ptx::store_if(true, row + column, {});
}

template <class T, int kColumns>
WARPMAX_DEVICE void store_rows(const KernelArgs& args, const Work& work, int first_row,
                               const Fragment<float, kColumns>& values,
                               const RowFactors<float>& final) {
  if (args.split_sums != nullptr) return store_split(args, work, first_row, values);
  const TileRow row = work.row(args, first_row + stored_row());
  store_fragment(args.out.row<T>(work.token(row.index)), row.exists ? args.value_size : 0, values,
                 final);
}

// Weights as the left operand of the product with the values.
template <class T, int kKeys>
WARPMAX_DEVICE void pack_weights(const Fragment<float, kKeys>& weights,
                                 uint32_t (&pairs)[kKeys / 4]) {
  WARPMAX_UNROLL
  for (int p = 0; p < kKeys / 4; ++p) pairs[p] = ptx::pack<T>(weights[2 * p], weights[2 * p + 1]);
}

}  // namespace warpmax::attention
