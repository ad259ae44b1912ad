// Attention forward with mma.sync, for sm_80 and newer. A block does one item, and loads a tile's
// values while it multiplies the keys, and the next keys while it multiplies the values.
#pragma once

#include "warpmax/attention/sm80/forward_tiles.cuh"
#include "warpmax/attention/tile/long_sums.cuh"
#include "warpmax/attention/tile/results.cuh"
#include "warpmax/attention/tile/rules.cuh"

namespace warpmax::attention::sm80 {

// A warp's runs of 16 rows.
template <class Traits>
inline constexpr int kPartsOf = Traits::kRows / kWarps / kWarpRows;

template <class Traits>
using LongSumsOf =
    LongSums<typename Traits::T, Traits::kValueSize, kPartsOf<Traits>, Traits::kKeys>;

template <class Traits>
WARPMAX_DEVICE int first_row(uint32_t thread, int part) {
  return (thread / kLanes * kPartsOf<Traits> + part) * kWarpRows;
}

// Adds the key tiles of `found` to a warp's sums. `tiles` has been started with that work.
template <class Traits, class Args, class AnyTiles, int kParts>
WARPMAX_DEVICE void attend_to_tiles(const Args& args, AnyTiles& tiles, const Work& found,
                                    OnlineSoftmax<typename Traits::T> (&softmax)[kParts],
                                    Fragment<float, Traits::kValueSize> (&out)[kParts],
                                    LongSumsOf<Traits>& long_out) {
  using T = typename Traits::T;
  constexpr int kKeys = Traits::kKeys;
  constexpr Options kOptions = kOptionsOf<Traits>;
  const Work& work = tiles.work;
  KeyTiles<kKeys, Traits::kGeneral> key_tiles(args, found);
  KeyTile next;
  bool has_next = key_tiles.next(args, work, next);
  if (has_next) {
    tiles.load_queries(args);
    tiles.load_keys(args, next.key);
  }

  // In fp32, a warp whose rows are all padding only loads.
  const bool has_rows =
      sizeof(T) == 2 || uniform(found.row(args, first_row<Traits>(threadIdx.x, 0)).exists);
  while (has_next) {
    const KeyTile tile = next;
    const auto keys = [&] { return work.keys.length - tile.key; };
    // S = Q·Kᵀ
    ptx::await_copies();
    ptx::sync_threads();  // the keys are here, and the last values have been read
    tiles.load_values(args, tile.key);
    Fragment<float, kKeys> scores[kParts] = {};
    if (has_rows) {
      multiply_keys(tiles.q, first_row<Traits>(threadIdx.x, 0), tiles.k, scores, 0,
                    fresh_lane_index(), {.columns = keys(), .terms = args.head_size});
    }

    has_next = key_tiles.next(args, work, next);
    ptx::await_copies();
    ptx::sync_threads();  // the values are here, and the keys have been read
    if (has_next) tiles.load_keys(args, next.key);
    if (!has_rows) continue;

    // S = options(S), m = max(m, max S), P = exp(S − m) and l += sum P
    mma::Weights<T, kKeys> weights[kParts];
    WARPMAX_UNROLL
    for (int p = 0; p < kParts; ++p) {
      const TileRules<T, kKeys, kOptions> rules(args, work,
                                                first_row<Traits>(fresh_thread_index(), p), tile);
      rules.apply(scores[p]);
      softmax[p].update_maxima(args, scores[p],
                               [&](const auto& factors) { long_out.rescale(factors, out, p); });
      softmax[p].add_weights(args, scores[p]);
      pack_weights<T>(scores[p], weights[p]);
      rules.drop(weights[p]);
    }

    // O += P·V. The widest kernel spills if ptxas overlaps the exponentials with these products.
    if (kParts == 2 && Traits::kValueSize == 128) ptx::finish_first(softmax[kParts - 1].checksum());
    multiply_values(weights, tiles.v, out, 0, fresh_lane_index(),
                    {.columns = args.value_size, .terms = keys()});
    if (has_next) long_out.end_step(out);
  }
}

template <class Traits>
__global__ void __launch_bounds__(kThreads,
                                  sizeof(typename Traits::T) == 4 && Traits::kHeadSize <= 64 ? 3
                                                                                             : 2)
    forward_kernel(const __grid_constant__ KernelArgs args) {
  using T = typename Traits::T;
  constexpr int kParts = kPartsOf<Traits>;
  static_assert(sizeof(Tiles<Traits>) <= 99 * 1024, "consumer GPUs give a block no more");
  extern __shared__ __align__(128) char memory[];
  Tiles<Traits>& tiles = *reinterpret_cast<Tiles<Traits>*>(memory);

  if (Traits::kGeneral && blockIdx.x == 0 && threadIdx.x == 0) args.dropout.copy_seed();
  Work found;
  if (!find_split_work(args, blockIdx.x, found)) return;
  tiles.start(args, found);
  const Work& work = tiles.work;
  OnlineSoftmax<T> softmax[kParts];
  Fragment<float, Traits::kValueSize> out[kParts] = {};
  typename LongSumsOf<Traits>::Memory long_memory;
  LongSumsOf<Traits> long_out(long_memory);
  attend_to_tiles<Traits>(args, tiles, found, softmax, out, long_out);

  WARPMAX_UNROLL
  for (int p = 0; p < kParts; ++p) {
    auto final = finish_rows(args, work, first_row<Traits>(fresh_thread_index(), p), softmax[p]);
    long_out.finish(out, p, final);
    store_rows<T>(args, work, first_row<Traits>(fresh_thread_index(), p), out[p], final);
  }
}

}  // namespace warpmax::attention::sm80
