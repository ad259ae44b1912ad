// The products of the tangent kernels on mma.sync. Each has ended when its call returns.
//
// `first_row` and `first_key` count from the tile's first to the warp's own.
#pragma once

#include "warpmax/mma/products.cuh"

namespace warpmax::attention::tangents {

struct WarpProducts {
  static constexpr int kMostSharedBytes = 99 * 1024;  // consumer GPUs give a block no more

  // Of the warps that share 16 rows of a square tile, each with a part of the columns.
  static constexpr int sharing(int /*size*/) { return 2; }

  // Between a thread's writes to shared memory and the barrier before the products that read them.
  static WARPMAX_DEVICE void publish() {}

  // result = rows·keysᵀ, or with kAdds, result += that
  template <bool kAdds = false, class Rows, class Keys, int kKeys>
  static WARPMAX_DEVICE void start_dot(const Rows& rows, int first_row, const Keys& keys,
                                       int first_key, Fragment<float, kKeys>& result) {
    if (!kAdds) result.clear();
    mma::multiply_keys(rows, first_row, keys, one_part(result), first_key);
  }

  // sums += weights·tokens
  template <int kPairs, class Tokens, int kColumns>
  static WARPMAX_DEVICE void start_sum(uint32_t (&weights)[kPairs], const Tokens& tokens,
                                       Fragment<float, kColumns>& sums) {
    mma::multiply_values(one_part(weights), tokens, one_part(sums));
  }

  // sums += scoresᵀ·tokens, for the tokens' columns from `first_column` on
  template <class Scores, class Tokens, int kColumns>
  static WARPMAX_DEVICE void start_transposed_sum(const Scores& scores, int first_key,
                                                  const Tokens& tokens, int first_column,
                                                  Fragment<float, kColumns>& sums) {
    mma::multiply_scores<true>(scores, first_key, tokens, first_column, one_part(sums), {});
  }

  // Until all products but the latest kStillRunning have ended, which gives `results`.
  template <int kStillRunning, class... Results>
  static WARPMAX_DEVICE void await(Results&... /*results*/) {}

 private:
  template <class Part>
  static WARPMAX_DEVICE auto& one_part(Part& part) {
    return reinterpret_cast<Part(&)[1]>(part);
  }
};

}  // namespace warpmax::attention::tangents
