// Joins the results of a row whose keys were split among blocks.
#pragma once

#include "warpmax/attention/schedule/unused_rows.h"
#include "warpmax/attention/tile/row_result.h"
#include "warpmax/ptx/barrier.cuh"

namespace warpmax::attention {

// A block to a row, and a thread to a feature. Splits are added in order, so the sum is repeatable.
template <class T>
__global__ void __launch_bounds__(kMaxHeadSize)
    combine_kernel(const __grid_constant__ KernelArgs args) {
  __shared__ float maxima[kMaxSplits];
  __shared__ float sums[kMaxSplits];
  const uint32_t tokens = args.out_tokens();
  const uint32_t heads = args.size[kHead];
  const RowIndex<uint32_t> row{blockIdx.x / tokens / heads, blockIdx.x / tokens % heads,
                               blockIdx.x % tokens};
  if (args.ragged() && !RaggedSide::queries(args).uses(row.query)) return;

  const int splits = args.splits.value();
  const int64_t rows = gridDim.x;
  for (int split = threadIdx.x; split < splits; split += blockDim.x) {
    const WeightSum<float> part = args.split_sums[split * rows + blockIdx.x];
    maxima[split] = part.max;
    sums[split] = part.sum;
  }
  ptx::sync_threads();  // every thread reads every split's pair
  if (threadIdx.x >= args.value_size) return;

  WeightSum<float> total;
  for (int split = 0; split < splits; ++split) total.max = fmaxf(total.max, maxima[split]);
  const float* values = args.split_values + blockIdx.x * int64_t{args.value_size} + threadIdx.x;
  float value = 0;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    const float weight = weight_of(maxima[split], total.max);
    total.sum += weight * sums[split];
    value +=
        weighted(sums[split] == 0 ? 0 : weight, __ldg(values + split * rows * args.value_size));
  }
  const RowResult<float> result = finish_row(args, row.head, total);
  args.out.row<T>(row)[threadIdx.x] = static_cast<T>(weighted(result.factor, value));
  if (threadIdx.x == 0) result.write_lse(args, row);
}

}  // namespace warpmax::attention
