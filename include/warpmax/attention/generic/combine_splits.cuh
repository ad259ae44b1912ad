// Joins the results of a row whose keys were split among blocks.
#pragma once

#include "warpmax/attention/schedule/unused_rows.h"
#include "warpmax/attention/tile/row_result.h"
#include "warpmax/ptx/barrier.cuh"
#include "warpmax/ptx/early_start.cuh"

namespace warpmax::attention {

// A block to a row, and a thread to a feature. Splits are added in order, so the sum is repeatable.
template <class T>
__global__ void __launch_bounds__(kPassValueSize)
    combine_kernel(const __grid_constant__ KernelArgs args) {
  __shared__ float maxima[kMaxSplits + 1];
  __shared__ float sums[kMaxSplits + 1];
  const uint32_t tokens = args.out_tokens();
  const uint32_t heads = args.size[kHead];
  const RowIndex<uint32_t> row{blockIdx.x / tokens / heads, blockIdx.x / tokens % heads,
                               blockIdx.x % tokens};
  int splits = args.order.splits();
  int first_split = row.batch * splits;
  int query = row.query;
  ptx::await_last_kernel();
  if (args.ragged()) {
    const RaggedSide side = RaggedSide::queries(args);
    if (!side.uses(query)) return;
    const int batch = side.sequence_at(query);
    const Sequence keys = args.keys_of(batch);
    query -= side.packing.start(batch);
    splits = chunk_count(args, keys);
    first_split = first_tile(keys.start, args.chunk_keys, batch);
  }

  const int64_t first = args.split_row(first_split, {0, static_cast<int>(row.head), query});
  const int64_t rows = args.split_row(1, {});
  for (int split = threadIdx.x; split < splits; split += blockDim.x) {
    const WeightSum<float> part = args.split_sums[first + split * rows];
    maxima[split] = part.max;
    sums[split] = part.sum;
  }
  ptx::sync_threads();  // every thread reads every split's pair
  if (threadIdx.x >= args.value_size) return;

  WeightSum<float> total;
  for (int split = 0; split < splits; ++split) total.max = fmaxf(total.max, maxima[split]);
  const float* values = args.split_values + first * args.value_size + threadIdx.x;
  using Sum = std::conditional_t<sizeof(T) == 2, float, double>;
  Sum sum = 0;
  Sum value = 0;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    const Sum weight = weight_of(maxima[split], total.max);
    sum += weight * sums[split];
    const Sum factor = kSplitsHoldMeans<T> ? weight * sums[split] : sums[split] == 0 ? 0 : weight;
    value += weighted<Sum>(factor, __ldcg(values + split * rows * args.value_size));
  }
  total.sum = static_cast<float>(sum);
  const RowResult<float> result = finish_row(args, row.head, total);
  args.out.row<T>(row)[threadIdx.x] = static_cast<T>(weighted<Sum>(result.factor, value));
  if (threadIdx.x != 0) return;
  result.write_lse(args, row);
  write_maximum(args, row, total);
}

}  // namespace warpmax::attention
