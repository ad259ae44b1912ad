// Joins the results of a row whose keys were split among blocks.
#pragma once

#include "warpmax/attention/schedule/unused_rows.h"
#include "warpmax/attention/tile/row_result.h"
#include "warpmax/core/vector.h"
#include "warpmax/mma/warp.cuh"
#include "warpmax/ptx/early_start.cuh"
#include "warpmax/ptx/memory.cuh"

namespace warpmax::attention {

inline constexpr int kCombineWarps = 4;
inline constexpr int kCombinedByLane = 4;  // features

WARPMAX_INLINE constexpr int combining_warps_of_row(const Params& params) {
  return ceil_div(params.value_size, kCombinedByLane * kLanes);
}

// Where a row's splits lie in split_sums and split_values. A row in no sequence has none.
struct RowSplits {
  int64_t first = 0;
  int64_t stride;
  int count = 0;

  WARPMAX_DEVICE RowSplits(const KernelArgs& args, RowIndex<int> row)
      : stride(args.split_row(1, {})) {
    if (!args.ragged()) {
      count = args.order.splits();
      first = args.split_row(row.batch * count, {0, row.head, row.query});
    } else if (const RaggedSide side = RaggedSide::queries(args); side.uses(row.query)) {
      const int batch = side.sequence_at(row.query);
      const Sequence keys = args.keys_of(batch);
      count = chunk_count(args, keys);
      first = args.split_row(first_tile(keys.start, args.chunk_keys, batch),
                             {0, row.head, row.query - side.packing.start(batch)});
    }
  }
};

// A whole warp calls this, and writes the factor of each split's sums of values.
template <class T, class Sum>
WARPMAX_DEVICE WeightSum<float> weigh_splits(const KernelArgs& args, const RowSplits& splits,
                                             Sum* factors) {
  constexpr int kRounds = kMaxSplits / kLanes + 1;  // a window may add a split
  WeightSum<float> own[kRounds];
  float max = initial_max<float>();
  WARPMAX_UNROLL
  for (int round = 0, split = lane_index(); round < kRounds; ++round, split += kLanes) {
    if (split < splits.count) own[round] = args.split_sums[splits.first + split * splits.stride];
  }
  for (const WeightSum<float>& part : own) max = fmaxf(max, part.max);
  max = lane_max<kLanes>(max);
  Sum sum = 0;
  WARPMAX_UNROLL
  for (int round = 0, split = lane_index(); round < kRounds; ++round, split += kLanes) {
    if (split >= splits.count) break;
    const Sum weight = weight_of(own[round].max, max);
    sum += weight * own[round].sum;
    factors[split] = kSplitsHoldMeans<T>   ? weight * own[round].sum
                     : own[round].sum == 0 ? 0
                                           : weight;
  }
  __syncwarp();  // every lane reads every factor
  return {max, static_cast<float>(lane_sum<kLanes>(sum))};
}

// A warp to a row, or to a part of a wide one, which loads kAtOnce splits together. The order of
// its sums is fixed, so they repeat.
template <class T, int kAtOnce>
__global__ void __launch_bounds__(kCombineWarps* kLanes)
    combine_kernel(const __grid_constant__ KernelArgs args) {
  using Sum = std::conditional_t<sizeof(T) == 2, float, double>;
  using Part = Vector<float, kCombinedByLane>;
  __shared__ Sum factors[kCombineWarps][kMaxSplits + 1];
  const uint32_t warp = blockIdx.x * kCombineWarps + warp_index();
  const uint32_t warps_of_row = combining_warps_of_row(args);
  const uint32_t number = warp / warps_of_row;
  const int column = (warp % warps_of_row * kLanes + lane_index()) * kCombinedByLane;
  const uint32_t tokens = args.out_tokens();
  const uint32_t heads = args.size[kHead];
  const RowIndex<int> row{static_cast<int>(number / tokens / heads),
                          static_cast<int>(number / tokens % heads),
                          static_cast<int>(number % tokens)};
  ptx::await_last_kernel();
  if (number >= args.out_rows()) return;
  const RowSplits splits(args, row);
  if (splits.count == 0) return;
  Sum* own_factors = factors[warp_index()];
  const WeightSum<float> total = weigh_splits<T>(args, splits, own_factors);
  if (column >= args.value_size) return;

  const float* next = args.split_values + splits.first * args.value_size + column;
  Vector<Sum, kCombinedByLane> sums{};
  WARPMAX_NO_UNROLL
  for (int first = 0; first < splits.count; first += kAtOnce) {
    Part parts[kAtOnce];
    WARPMAX_UNROLL
    for (int n = 0; n < kAtOnce; ++n, next += splits.stride * args.value_size)
      parts[n] = ptx::load_or_zero(first + n < splits.count, reinterpret_cast<const Part*>(next));
    ptx::issue_loads_now();
    WARPMAX_UNROLL
    for (int n = 0; n < kAtOnce; ++n) {
      if (first + n >= splits.count) break;
      WARPMAX_UNROLL
      for (int e = 0; e < kCombinedByLane; ++e)
        sums.element[e] += weighted<Sum>(own_factors[first + n], parts[n].element[e]);
    }
  }

  const RowResult<float> result = finish_row(args, row.head, total);
  for (Sum& sum : sums.element) sum = weighted<Sum>(result.factor, sum);
  args.out.row<Vector<T, kCombinedByLane>>(row)[column / kCombinedByLane] = sums.template as<T>();
  if (column != 0) return;
  result.write_lse(args, row);
  write_maximum(args, row, total);
}

}  // namespace warpmax::attention
