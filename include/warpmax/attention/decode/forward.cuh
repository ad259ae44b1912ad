// Attention forward for up to 16 rows, as decoding has. It is bound by memory. The warps of a block
// have the same rows and each its own part of every key tile, and they merge their results at the
// end. A tile's keys and its values are loaded again as soon as each has been read.
#pragma once

#include "warpmax/attention/sm80/forward_tiles.cuh"
#include "warpmax/attention/tile/results.cuh"
#include "warpmax/attention/tile/rules.cuh"
#include "warpmax/ptx/early_start.cuh"

namespace warpmax::attention::decode {

using mma::kThreads;
using mma::kWarps;

// What the other warps hand to the first, lane by lane. It lies where the tiles were.
template <class T, int kSize>
struct Handover {
  float out[kSize / 2][kLanes];
  OnlineSoftmax<T> softmax[kLanes];
};

// Afterwards the first warp has the results over all the block's keys.
template <class T, int kSize>
WARPMAX_DEVICE void merge_warps(const KernelArgs& args, Handover<T, kSize>* others,
                                OnlineSoftmax<T>& softmax, Fragment<float, kSize>& out) {
  const int lane = lane_index();
  const int warp = warp_index();
  if (warp > 0) {
    others[warp - 1].softmax[lane] = softmax;
    WARPMAX_UNROLL
    for (int e = 0; e < out.kSize; ++e) others[warp - 1].out[e][lane] = out[e];
  }
  ptx::sync_threads();  // they are written
  WARPMAX_NO_UNROLL
  for (int other = 0; warp == 0 && other < kWarps - 1; ++other) {
    const auto [own, theirs] = softmax.merge(args, others[other].softmax[lane]);
    WARPMAX_UNROLL
    for (int e = 0; e < out.kSize; ++e)
      out[e] =
          fma(others[other].out[e][lane], theirs.factor[row_of(e)], out[e] * own.factor[row_of(e)]);
  }
}

template <class Traits, int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks)
    forward_kernel(const __grid_constant__ KernelArgs args) {
  using T = typename Traits::T;
  using Tiles = sm80::Tiles<Traits>;
  using Others = Handover<T, Traits::kValueSize>;
  constexpr int kOwnKeys = Traits::kKeys / kWarps;
  static_assert(Traits::kRows == kWarpRows &&
                (kWarps - 1) * sizeof(Others) <= sizeof(Tiles::k) + sizeof(Tiles::v));
  extern __shared__ __align__(128) char memory[];
  Tiles& tiles = *reinterpret_cast<Tiles*>(memory);

  ptx::await_last_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) args.dropout.copy_seed();
  Work found;
  if (!find_split_work(args, blockIdx.x, found)) return;
  tiles.start(args, found);
  const Work& work = tiles.work;
  const int own_key = warp_index() * kOwnKeys;
  KeyTiles<Traits::kKeys, true> key_tiles(args, found);
  KeyTile next;
  bool has_next = key_tiles.next(args, work, next);
  // Keys and values are groups of copies in turn, also where there are none left to copy.
  const auto load_next_keys = [&] {
    if (has_next) tiles.load_keys(args, next.key);
    ptx::commit_copies();
  };
  const auto load_next_values = [&] {
    if (has_next) tiles.load_values(args, next.key);
    ptx::commit_copies();
  };
  if (has_next) tiles.load_queries(args);
  load_next_keys();
  load_next_values();

  OnlineSoftmax<T> softmax;
  Fragment<float, Traits::kValueSize> out[1] = {};
  while (has_next) {
    const TileRules<T, kOwnKeys, kAnyOptions, kOwnKeys> rules(args, work, 0,
                                                              {next.key + own_key, next.flags});
    has_next = key_tiles.next(args, work, next);
    // S = Q·Kᵀ
    ptx::await_copies_but<1>();
    ptx::sync_threads();  // the keys are here
    Fragment<float, kOwnKeys> scores[1] = {};
    multiply_keys(tiles.q, 0, tiles.k, scores, own_key);
    ptx::sync_threads();  // and have been read
    load_next_keys();

    // S = options(S), m = max(m, max S), P = exp(S − m) and l += sum P
    rules.apply(scores[0]);
    softmax.update_maxima(args, scores[0], [&](const auto& factors) { factors.apply(out[0]); });
    softmax.add_weights(args, scores[0]);
    uint32_t weights[1][kOwnKeys / 4];
    pack_weights<T>(scores[0], weights[0]);
    rules.drop(weights[0]);

    // O += P·V
    ptx::await_copies_but<1>();
    ptx::sync_threads();  // the values are here
    multiply_values(weights, tiles.v, out, own_key);
    ptx::sync_threads();  // and have been read
    load_next_values();
  }

  merge_warps(args, reinterpret_cast<Others*>(memory), softmax, out[0]);
  if (warp_index() == 0) store_rows<T>(args, work, 0, out[0], finish_rows(args, work, 0, softmax));
}

}  // namespace warpmax::attention::decode
