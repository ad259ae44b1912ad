// What WarpProducts does, on wgmma. A SharedTile on a 1024-byte boundary has the layout that it
// takes. A warpgroup's four warps have consecutive rows, and start each product together.
#pragma once

#include "warpmax/attention/sm90/panels.cuh"
#include "warpmax/mma/shared_tile.cuh"

namespace warpmax::attention::tangents {

struct WarpgroupProducts {
  static constexpr int kMostSharedBytes = 227 * 1024;

  static constexpr int sharing(int size) { return size / sm90::kPanelColumns; }

  static WARPMAX_DEVICE void publish() { ptx::publish_shared(); }

  template <bool kAdds = false, class T, int kRows, int kSize, class Keys, int kKeys>
  static WARPMAX_DEVICE void start_dot(const mma::SharedTile<T, kRows, kSize>& rows, int first_row,
                                       const Keys& keys, int first_key,
                                       Fragment<float, kKeys>& result) {
    const ptx::SharedMatrix left = matrix(rows, first_row & -ptx::kWarpgroupRows);
    sm90::start_dot<T, kSize>(left, matrix(keys, first_key), result, kAdds);
  }

  template <int kPairs, class T, int kKeys, int kColumns>
  static WARPMAX_DEVICE void start_sum(uint32_t (&weights)[kPairs],
                                       const mma::SharedTile<T, kKeys, kColumns>& tokens,
                                       Fragment<float, kColumns>& sums) {
    ptx::pin(weights);
    sm90::start_weighted_sum<T>(weights, matrix(tokens), 0, true, sums);
  }

  template <class T, class Tokens, int kColumns, int kTokens = ptx::kWarpgroupRows>
  static WARPMAX_DEVICE void start_transposed_sum(
      const mma::SharedTile<T, kTokens, kTokens>& scores, int /*first_key*/, const Tokens& tokens,
      int first_column, Fragment<float, kColumns>& sums) {
    static_assert(kTokens == ptx::kWarpgroupRows && kColumns == sm90::kPanelColumns);
    constexpr ptx::Sum kDown = ptx::Sum::kDownColumns;
    const ptx::SharedMatrix left = matrix(scores);
    // Panels lie one under another.
    const ptx::SharedMatrix right = matrix(tokens, first_column / kColumns * kTokens);
    ptx::begin_products();
    WARPMAX_UNROLL
    for (int row = 0; row < kTokens; row += 16) {
      ptx::Product<kColumns>::template from_shared<T, kDown, kDown>(sums.value, left.at(row, 0),
                                                                    right.at(row, 0), true);
    }
    ptx::commit_products();
  }

  template <int kStillRunning, class... Results>
  static WARPMAX_DEVICE void await(Results&... results) {
    ptx::await_products<kStillRunning>();
    (ptx::pin(results.value), ...);
  }

 private:
  template <class T, int kRows, int kColumns>
  static WARPMAX_DEVICE ptx::SharedMatrix matrix(const mma::SharedTile<T, kRows, kColumns>& tile,
                                                 int first_row = 0) {
    static_assert(kColumns % sm90::kPanelColumns == 0 && sizeof(tile) % 1024 == 0);
    return {ptx::shared_address(&tile) + first_row * sm90::kRowBytes, kRows};
  }
};

}  // namespace warpmax::attention::tangents
