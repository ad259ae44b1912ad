// A merge, with 16 rows to a warp. A lane works out one row's shares, and all then read that row.
#pragma once

#include "warpmax/attention/plan/merge.h"
#include "warpmax/mma/warp.cuh"
#include "warpmax/ptx/memory.cuh"

namespace warpmax::attention::generic {

inline constexpr int kMergeThreads = 128;
inline constexpr int kMergeRows = kMergeThreads / kLanes * kWarpRows;

template <class T>
__global__ void __launch_bounds__(kMergeThreads) merge_kernel(const __grid_constant__ Merge merge) {
  using Acc = Accumulator<T>;
  const int lane = lane_index();
  const int64_t first = int64_t{blockIdx.x} * kMergeRows + warp_index() * kWarpRows;
  Merge::Row<Acc> own{};
  RowIndex<int64_t> at{};
  if (lane < kWarpRows && first + lane < merge.rows()) {
    at = merge.index(first + lane);
    own = merge.read<Acc>(at);
    merge.write(at, own);
  }
  const int64_t own_sums = merge.sums.strides.offset(at);
  const int64_t own_out = merge.out.strides.offset(at);
  const auto from = [](int row, auto value) { return __shfl_sync(kAllLanes, value, row); };
  const auto sums_of = [&](int row) {
    return reinterpret_cast<Acc*>(merge.sums.data + from(row, own_sums));
  };

  for (int start = 0; start < merge.size[kKey]; start += kLanes) {
    const int feature = start + lane;
    const auto exists = [&](int row) {
      return feature < merge.size[kKey] && first + row < merge.rows();
    };
    // All loads come before the first store, so that they are on their way at once.
    Acc sums[kWarpRows];
    T outs[kWarpRows];
    WARPMAX_UNROLL
    for (int row = 0; row < kWarpRows; ++row) {
      const auto* out = reinterpret_cast<const T*>(merge.out.data + from(row, own_out));
      sums[row] = ptx::load_or_zero(exists(row), sums_of(row) + feature);
      outs[row] = ptx::load_or_zero(exists(row), out + feature);
    }
    WARPMAX_UNROLL
    for (int row = 0; row < kWarpRows; ++row) {
      const Merge::Row<Acc> shares{0, 0, from(row, own.old_share), from(row, own.new_share)};
      Acc* target = sums_of(row) + feature;
      if (exists(row)) *target = shares.merged(sums[row], static_cast<Acc>(outs[row]));
    }
  }
}

}  // namespace warpmax::attention::generic
