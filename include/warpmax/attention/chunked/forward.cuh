// The mma.sync forward pass over a cache, or batch-invariant. A block does one item, and leaves its
// rows' sums unrounded for finish_kernel().
//
// What a row gets from a tile depends on no other row, and a tile that it does not see changes
// nothing. So with tiles and chunks at fixed places, its bits are the same in every call.
#pragma once

#include "warpmax/attention/chunked/fold.cuh"
#include "warpmax/attention/chunked/paged_tiles.cuh"
#include "warpmax/attention/sm80/forward.cuh"
#include "warpmax/ptx/early_start.cuh"

namespace warpmax::attention::chunked {

// Folds a chunk into the item's sums for a warp's 16 rows. Those wait in global memory, as
// registers have no room for a second set.
template <class T, int kColumns>
WARPMAX_DEVICE void keep_chunk(const ChunkedArgs& args, const Work& work, int first_row,
                               const OnlineSoftmax<T>& softmax, Fragment<float, kColumns>& out,
                               bool is_first) {
  const int lane = fresh_lane_index();
  const auto place = [&](const TileRow& row) {
    return partial_row(args, work.queries, row.index, work.split);
  };
  WARPMAX_UNROLL
  for (int r = 0; r < 2; ++r) {
    const TileRow row = work.row(args, first_row + lane_row(lane, r));
    WeightSum<float> total = softmax.total(args, r);
    if (!is_first && row.exists) {
      const Fold fold(args.split_sums[place(row)], total);
      total = fold.total();
      const float* values = args.split_values + place(row) * args.value_size + lane_column(lane);
      WARPMAX_UNROLL
      for (int e = 2 * r; e < out.kSize; e += 4) {
        const float2 so_far = ptx::load_or_zero(
            column_of(e) < args.value_size, reinterpret_cast<const float2*>(values + column_of(e)));
        out[e] = fold.add(so_far.x, out[e]);
        out[e + 1] = fold.add(so_far.y, out[e + 1]);
      }
    }
    __syncwarp();  // the quad has read the row's sum
    if (row.exists && lane % 4 == 0) args.split_sums[place(row)] = total;
  }
  store_partial(args, work, first_row, out);
}

template <class Traits>
struct Shared {
  PagedTiles<Traits> tiles;  // whose work has one chunk's tiles at a time
  KeyRange<int> item_tiles;
};

// Only a batch-invariant item starts its sums anew in each chunk.
WARPMAX_DEVICE KeyRange<int> last_chunk(const ChunkedArgs& args, KeyRange<int> tiles) {
  constexpr int kTiles = kInvariantChunkKeys / kChunkedTileKeys;
  if (!args.batch_invariant) return tiles;
  return {larger(tiles.begin, (tiles.end - 1) / kTiles * kTiles), tiles.end};
}

// So that chunks which the masks hide are not folded.
WARPMAX_DEVICE KeyRange<int> up_to_last_shown(const ChunkedArgs& args, Work work,
                                              KeyRange<int> tiles) {
  work.key_tiles = tiles;
  KeyTile last;
  const bool exists = KeyTiles<kChunkedTileKeys, true>(args, work).next(args, work, last);
  return {tiles.begin, exists ? last.key / kChunkedTileKeys + 1 : tiles.begin};
}

template <class Traits>
__global__ void __launch_bounds__(mma::kThreads, 2)
    forward_kernel(const __grid_constant__ ChunkedArgs args) {
  constexpr int kParts = sm80::kPartsOf<Traits>;
  static_assert(Traits::kKeys == kChunkedTileKeys);
  static_assert(sizeof(Shared<Traits>) <= 99 * 1024, "consumer GPUs give a block no more");
  extern __shared__ __align__(128) char memory[];
  auto& [tiles, item_tiles] = *reinterpret_cast<Shared<Traits>*>(memory);

  ptx::await_last_kernel();
  Work found;
  if (!find_split_work(args, blockIdx.x, found)) return;
  if (threadIdx.x == 0) item_tiles = found.key_tiles;
  found.key_tiles = last_chunk(args, found.key_tiles);
  tiles.start(args, found);
  Work& work = tiles.work;

  while (true) {
    OnlineSoftmax<typename Traits::T> softmax[kParts];
    Fragment<float, Traits::kValueSize> out[kParts] = {};
    typename sm80::LongSumsOf<Traits>::Memory no_memory;  // a half type needs none
    sm80::LongSumsOf<Traits> long_out(no_memory);
    sm80::attend_to_tiles<Traits>(args, tiles, work, softmax, out, long_out);
    WARPMAX_UNROLL
    for (int p = 0; p < kParts; ++p) {
      keep_chunk(args, work, sm80::first_row<Traits>(fresh_thread_index(), p), softmax[p], out[p],
                 work.key_tiles.end == item_tiles.end);
    }

    const auto rest = [&] { return KeyRange<int>{item_tiles.begin, work.key_tiles.begin}; };
    const KeyRange<int> shown = Traits::kGeneral ? up_to_last_shown(args, work, rest()) : rest();
    if (shown.end == shown.begin) return;
    ptx::sync_threads();  // this chunk's range has been read, and its sums are written
    // The plain kernel has no register to keep `shown` in.
    if (threadIdx.x == 0) work.key_tiles = last_chunk(args, Traits::kGeneral ? shown : rest());
    ptx::sync_threads();  // the next one's is written
  }
}

}  // namespace warpmax::attention::chunked
