// Loads of keys and values that may lie in pages. A slot that no query of the item sees may hold
// NaN, or lie in no page, so it is never read, and counts as zeros.
#pragma once

#include "warpmax/attention/generic/products.cuh"
#include "warpmax/attention/schedule/chunks.h"
#include "warpmax/attention/sm80/forward_tiles.cuh"

namespace warpmax::attention {

// For the mma.sync kernel.
template <class Traits>
struct PagedTiles : sm80::Tiles<Traits> {
  using sm80::Tiles<Traits>::work;

  KeyRange<int> readable;

  WARPMAX_DEVICE void start(const ChunkedArgs& args, const Work& found) {
    if (threadIdx.x == 0) readable = {found.seen_by_any().begin, found.keys.length};
    sm80::Tiles<Traits>::start(args, found);
  }

  WARPMAX_DEVICE void load_keys(const ChunkedArgs& args, int key) {
    load(this->k, args.cache, args.k, args.head_size, key);
  }

  WARPMAX_DEVICE void load_values(const ChunkedArgs& args, int key) {
    load(this->v, args.cache, args.v, args.value_size, key);
  }

 private:
  template <class Tile>
  WARPMAX_DEVICE void load(Tile& tile, const Cache& cache, const View& view, int features,
                           int key) const {
    uint32_t entry = work.keys.start + key;
    const uint32_t in_page = cache.page_size.take_digit(entry);
    if (key >= readable.begin && in_page + Traits::kKeys <= cache.page_size.value()) {
      return tile.load(view.row(cache.locate(work.key_token(key))), view.strides.along[kQuery],
                       readable.end - key, features);
    }
    // All the lookups come before the first copy, so that they wait for memory together.
    constexpr int kOwnRows = Traits::kKeys / Tile::kRowsAtOnce;
    const uint32_t thread = fresh_thread_index();
    const int first = thread / Tile::kRowThreads;
    const char* sources[kOwnRows];
    WARPMAX_UNROLL
    for (int n = 0; n < kOwnRows; ++n) {
      const int own =
          clamped(key + first + n * Tile::kRowsAtOnce, readable.begin, readable.end - 1);
      sources[n] = view.row(cache.locate(work.key_token(own)));
    }
    WARPMAX_UNROLL
    for (int n = 0; n < kOwnRows; ++n) {
      const int row = first + n * Tile::kRowsAtOnce;
      tile.load_row(thread, row, sources[n], readable.contains(key + row) ? features : 0);
    }
  }
};

// For the generic kernel.
struct PagedTokens {
  const Cache& cache;
  const View& view;
  const Work& work;
  int first_key;
  int features;

  WARPMAX_DEVICE bool has(int token) const {
    return work.seen_by_any().contains(first_key + token);
  }

  WARPMAX_DEVICE const char* row(int token) const {
    return view.row(cache.locate(work.key_token(first_key + token)));
  }
};

WARPMAX_DEVICE PagedTokens key_tokens(const ChunkedArgs& args, const View& view, int features,
                                      const Work& work, int key) {
  return {args.cache, view, work, key, features};
}

}  // namespace warpmax::attention
