// The kernels for short sequences give each item one, two or four warps of a block. A warp has 16
// of its queries, and loads those and 16 of its keys.
#pragma once

#include "warpmax/attention/schedule/key_tiles.cuh"
#include "warpmax/attention/tile/results.cuh"
#include "warpmax/mma/products.cuh"

namespace warpmax::attention::short_sequences {

using mma::kThreads;
static_assert(kShortTokens == mma::kWarps * kWarpRows);

template <class T, int kColumns>
using Tile = mma::SharedTile<T, kShortTokens, kColumns>;

// Short sequences are bound by instructions too, so rows are found from the first.
struct WarpTokens {
  char* first;
  int64_t stride;
  int count;  // may be more than 16

  template <class T, int kSize>
  WARPMAX_DEVICE void store(const Fragment<float, kSize>& values, const RowFactors<float>& final,
                            int features) const {
    store_fragment<T>(values, final, features, [&](int row) {
      return row < count ? reinterpret_cast<T*>(first + row * stride) : nullptr;
    });
  }
};

// A warp's place in its block.
struct Seat {
  uint32_t item;  // heads are fastest
  int item_row;   // where the item starts in the block's tiles
  int first_row;  // the warp's, in the item

  WARPMAX_DEVICE explicit Seat(const KernelArgs& args) {
    const int row = warp_index() * kWarpRows;
    item = blockIdx.x * args.tile_keys.quotient(kShortTokens) + args.tile_keys.quotient(row);
    first_row = row & (args.tile_keys.value() - 1);
    item_row = row - first_row;
  }

  WARPMAX_DEVICE int row() const { return item_row + first_row; }

  // Of a tensor that is laid out as q is.
  WARPMAX_DEVICE WarpTokens queries(const Work& work, const View& view) const {
    const int first = work.first_query + first_row;
    return {view.row(work.token({work.batch, work.head, first})), view.strides.along[kQuery],
            work.queries.length - first};
  }

  WARPMAX_DEVICE WarpTokens keys(const Work& work, const View& view) const {
    return {view.row(work.key_token(first_row)), view.strides.along[kQuery],
            work.keys.length - first_row};
  }

  template <class T, int kSize>
  WARPMAX_DEVICE void load(const WarpTokens& tokens, int features, Tile<T, kSize>& tile) const {
    tile.load_warp_rows(row(), tokens.first, tokens.stride, tokens.count, features);
  }

  // The warp's rows * the item's keys from `first_key` on, transposed. The tile's later keys are
  // another item's, and give zeros. fp32 has one product for all keys, to split its rows only once.
  template <int kKeys, class T, int kSize>
  WARPMAX_DEVICE Fragment<float, kKeys> dot(const Work& work, const Tile<T, kSize>& rows,
                                            const Tile<T, kSize>& keys, int first_key,
                                            int features = kSize) const {
    if constexpr (sizeof(T) == 4) {
      Fragment<float, kKeys> products[1] = {};
      mma::multiply_keys(rows, row(), keys, products, item_row + first_key, lane_index(),
                         {.columns = work.keys.length - first_key, .terms = features});
      return products[0];
    } else {
      Fragment<float, kKeys> products;
      WARPMAX_UNROLL
      for (int key = 0; key < kKeys; key += 16) {
        Fragment<float, 16> run[1] = {};
        if (first_key + key < work.keys.length)
          mma::multiply_keys(rows, row(), keys, run, item_row + first_key + key, lane_index());
        WARPMAX_UNROLL
        for (int e = 0; e < run->kSize; ++e) products[key / 2 + e] = run[0][e];
      }
      return products;
    }
  }
};

}  // namespace warpmax::attention::short_sequences
