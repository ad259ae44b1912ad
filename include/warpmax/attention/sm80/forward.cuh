// Attention forward with mma.sync, for sm_80 and newer. A block does one item, and loads a tile's
// values while it multiplies the keys, and the next keys while it multiplies the values.
#pragma once

#include "warpmax/attention/results.cuh"
#include "warpmax/attention/sm80/shared_tile.cuh"
#include "warpmax/attention/tile_rules.cuh"

namespace warpmax::attention::sm80 {

template <class Traits>
struct Tiles {
  using T = typename Traits::T;

  SharedTile<T, Traits::kRows, Traits::kHeadSize> q;
  SharedTile<T, Traits::kKeys, Traits::kHeadSize> k;
  SharedTile<T, Traits::kKeys, Traits::kValueSize> v;

  WARPMAX_DEVICE void load_queries(const KernelArgs& args, const Work& work) {
    WARPMAX_NO_UNROLL
    for (int number = threadIdx.x / 8; number < Traits::kRows; number += q.kRowsAtOnce) {
      const TileRow row = work.row(args, number);
      q.load_row(threadIdx.x, number, args.q.row(work.token(row.index)),
                 row.exists ? args.head_size : 0);
    }
  }

  WARPMAX_DEVICE void load_keys(const KernelArgs& args, const Work& work, int key) {
    k.load(args.k.row(work.key_token(key)), args.k.strides.along[kQuery], work.keys.length - key,
           args.head_size);
  }

  WARPMAX_DEVICE void load_values(const KernelArgs& args, const Work& work, int key) {
    v.load(args.v.row(work.key_token(key)), args.v.strides.along[kQuery], work.keys.length - key,
           args.value_size);
  }
};

// Kernels with two parts to a warp have shared memory to spare, and no registers.
template <bool kInSharedMemory>
WARPMAX_DEVICE const Work& keep(const Work& work) {
  if constexpr (kInSharedMemory) {
    __shared__ __align__(alignof(Work)) char kept[sizeof(Work)];
    if (threadIdx.x == 0) *reinterpret_cast<Work*>(kept) = work;
    __syncthreads();  // it is written
    return *reinterpret_cast<Work*>(kept);
  } else {
    return work;
  }
}

template <class Traits>
__global__ void __launch_bounds__(kThreads, 2)
    forward_kernel(const __grid_constant__ KernelArgs args) {
  using T = typename Traits::T;
  constexpr int kKeys = Traits::kKeys;
  constexpr int kParts = Traits::kRows / kWarps / kWarpRows;  // a warp's runs of 16 rows
  static_assert(sizeof(Tiles<Traits>) + (kParts > 1) * sizeof(Work) <= 99 * 1024,
                "consumer GPUs give a block no more");
  extern __shared__ __align__(16) char memory[];
  Tiles<Traits>& tiles = *reinterpret_cast<Tiles<Traits>*>(memory);

  Work found;
  if (!find_work(args, blockIdx.x, found)) return;
  const Work& work = keep<(kParts > 1)>(found);
  const int first_row = warp_index() * kParts * kWarpRows;
  KeyTiles<kKeys, Traits::kGeneral> key_tiles(args, work);
  KeyTile next;
  bool has_next = key_tiles.next(args, next);
  if (has_next) {
    tiles.load_queries(args, work);
    tiles.load_keys(args, work, next.key);
  }

  OnlineSoftmax<T> softmax[kParts];
  Fragment<float, Traits::kValueSize> out[kParts] = {};
  while (has_next) {
    const KeyTile tile = next;
    ptx::await_copies();
    __syncthreads();  // the keys are here, and the last values have been read
    tiles.load_values(args, work, tile.key);
    Fragment<float, kKeys> scores[kParts] = {};
    multiply_keys(tiles.q, first_row, tiles.k, scores);

    has_next = key_tiles.next(args, next);
    ptx::await_copies();
    __syncthreads();  // the values are here, and the keys have been read
    if (has_next) tiles.load_keys(args, work, next.key);

    uint32_t weights[kParts][kKeys / 4];
    WARPMAX_UNROLL
    for (int p = 0; p < kParts; ++p) {
      const TileRules<T, kKeys, Traits::kGeneral> rules(args, work, first_row + p * kWarpRows,
                                                        tile);
      rules.apply(scores[p]);
      softmax[p].add(args, scores[p]).apply(out[p]);
      rules.drop(scores[p]);
      pack_weights<T>(scores[p], weights[p]);
    }
    multiply_values(weights, tiles.v, out);
  }

  WARPMAX_UNROLL
  for (int p = 0; p < kParts; ++p) {
    const auto final = finish_rows(args, work, first_row + p * kWarpRows, softmax[p]);
    store_rows<T>(args, work, first_row + p * kWarpRows, out[p], final);
  }
}

}  // namespace warpmax::attention::sm80
