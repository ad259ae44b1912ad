// A repeatable bias gradient, for any type. A block works out for itself the scores that add to one
// tile of it, or a split of those, which a second kernel then adds up in order.
#pragma once

#include "warpmax/attention/generic/backward.cuh"

namespace warpmax::attention::generic {

// The block's tile of the gradient, and in it the scores that are `number`th to add.
WARPMAX_DEVICE int find_bias_tile(const BackwardArgs& args, uint32_t number, Work& work) {
  int position[kAxes] = {};
  BiasTiles::of(args, args.grad, false).add_position(blockIdx.x, position);
  BiasTiles::of(args, args.grad, true).add_position(number, position);
  start_sequence(args, position[kBatch], work);
  set_query_tile(args, position[kHead], position[kQuery], work);
  return position[kKey] * kKeys;
}

// This thread's first sum in a split of the block's tile. The others follow kThreads apart.
template <class Acc>
WARPMAX_DEVICE Acc* partial_dbias(const BackwardArgs& args, int split) {
  return reinterpret_cast<Acc*>(args.partial_dbias) +
         (int64_t{split} * gridDim.x + blockIdx.x) * kRows * kKeys + threadIdx.x;
}

template <class T, class Sum>
WARPMAX_DEVICE void add_to_dbias(const BackwardArgs& args, BackwardTile<T>& shared,
                                 const Fragment<Sum, kKeys>& long_sums) {
  using Acc = Accumulator<T>;
  const int lane = lane_index();
  const int first_row = threadIdx.x / kLanes * kWarpRows;
  Work work;
  const int key = find_bias_tile(args, 0, work);
  Fragment<Acc, kKeys> sums;
  WARPMAX_UNROLL
  for (int e = 0; e < sums.kSize; ++e) sums[e] = long_sums[e];

  if (args.grad.bias.strides.along[kQuery] != 0) {
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) {
      const TileRow row = work.row(args, first_row + lane_row(lane, r));
      Acc* target = args.grad.bias.row<Acc>(row.index) + key + lane_column(lane);
      const int columns = row.exists ? work.keys.length - key - lane_column(lane) : 0;
      // Nobody else adds here, and this addition waits for no read.
      WARPMAX_UNROLL
      for (int e = 0; e < sums.kSize; ++e) {
        if (row_of(e) == r && column_of(e) < columns) atomicAdd(target + column_of(e), sums[e]);
      }
    }
    return;
  }
  sums = shared.transposed(sums);
  WARPMAX_UNROLL
  for (int r = 0; r < 2; ++r) {
    Acc sum = 0;
    WARPMAX_UNROLL
    for (int e = 0; e < sums.kSize; ++e) sum += row_of(e) == r ? sums[e] : 0;
    sum = quad_sum(sum);
    const int column = key + first_row + lane_row(lane, r);
    if (lane % 4 == 0 && column < work.keys.length)
      args.grad.bias.row<Acc>(work.row(args, 0).index)[column] += sum;
  }
}

// Blocks along y are the splits.
template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 3 : 1)
    dbias_kernel(const __grid_constant__ BackwardArgs args) {
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<BackwardTile<T>*>(memory);
  const int first_row = threadIdx.x / kLanes * kWarpRows;
  const int64_t adding = BiasTiles::of(args, args.grad, true).total();

  Fragment<std::conditional_t<sizeof(T) == 2, float, double>, kKeys> sums{};
  for (uint32_t number = blockIdx.y; number < adding; number += gridDim.y) {
    Work work;
    const int key = find_bias_tile(args, number, work);
    if (!work.seen_by_any().overlaps(key, kKeys)) continue;
    const auto grads =
        shared.find(BackwardTile<T>::Wanted::kDs, args, work, KeyTile::of(args, work, key, kKeys));
    const bool exists[2] = {work.row(args, first_row + lane_row(lane_index(), 0)).exists,
                            work.row(args, first_row + lane_row(lane_index(), 1)).exists};
    WARPMAX_UNROLL
    for (int e = 0; e < grads.kSize; ++e) sums[e] += exists[row_of(e)] ? grads[e] : 0;
  }
  if (gridDim.y == 1) return add_to_dbias(args, shared, sums);
  auto* partial = partial_dbias<Accumulator<T>>(args, blockIdx.y);
  WARPMAX_UNROLL
  for (int e = 0; e < sums.kSize; ++e) partial[e * kThreads] = sums[e];
}

// T is the type of the sums.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_partial_dbias_kernel(const __grid_constant__ BackwardArgs args, const int splits) {
  extern __shared__ __align__(128) char memory[];
  Fragment<double, kKeys> sums{};
#pragma unroll 2
  for (int split = 0; split < splits; ++split) {
    const T* partial = partial_dbias<T>(args, split);
    WARPMAX_UNROLL
    for (int e = 0; e < sums.kSize; ++e) sums[e] += partial[e * kThreads];
  }
  add_to_dbias(args, *reinterpret_cast<BackwardTile<T>*>(memory), sums);
}

}  // namespace warpmax::attention::generic
