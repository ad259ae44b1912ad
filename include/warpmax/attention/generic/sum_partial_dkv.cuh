// Adds up dK and dV of the key tiles whose steps were split among blocks.
#pragma once

#include "warpmax/attention/tile/gradient_results.cuh"

namespace warpmax::attention {

inline constexpr int kSummedKeys = 16;  // by one block
inline constexpr int kSummingThreads = kSummedKeys * 16;

// Blocks along y share a tile's keys, and those along z do dK and dV. Splits are added in order, so
// the sums are repeatable.
template <class T>
__global__ void __launch_bounds__(kSummingThreads)
    sum_partial_dkv_kernel(const __grid_constant__ BackwardArgs args) {
  KeyWork item;
  const uint32_t heads = args.key_heads;
  const uint32_t tiles = args.plane_key_tiles;
  const TileIndex index{blockIdx.x / heads / tiles, blockIdx.x % heads, blockIdx.x / heads % tiles};
  if (!start_key_tile(args, index, item) || item.splits == 1) return;
  const int key = item.key + blockIdx.y * kSummedKeys + threadIdx.x / 16;
  if (key >= item.work.keys.length) return;
  const bool of_keys = blockIdx.z == 0;
  const View& partial = of_keys ? args.partial_dk : args.partial_dv;
  const float* first = partial.row<float>(DkvRows::of(args, item.work, key).first);
  const int64_t stride = args.out_batches() * partial.strides.along[kBatch] / sizeof(float);
  T* target = (of_keys ? args.grad.k : args.grad.v).row<T>(item.work.key_token(key));
  const float factor = args.dkv_scale(of_keys);

  const int features = of_keys ? args.head_size : args.value_size;
  for (int column = threadIdx.x % 16 * 4; column < features; column += 16 * 4) {
    float4 sum{};
#pragma unroll 4
    for (int split = 0; split < item.splits; ++split) {
      const float4 part = __ldcs(reinterpret_cast<const float4*>(first + split * stride + column));
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    if constexpr (sizeof(T) == 2) {
      *reinterpret_cast<uint2*>(target + column) = {ptx::pack_scaled<T>(sum.x, sum.y, factor),
                                                    ptx::pack_scaled<T>(sum.z, sum.w, factor)};
    } else {
      *reinterpret_cast<float4*>(target + column) = {
          weighted(factor, sum.x), weighted(factor, sum.y), weighted(factor, sum.z),
          weighted(factor, sum.w)};
    }
  }
}

}  // namespace warpmax::attention
