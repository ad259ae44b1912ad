// Adding one more chunk to a row's sums. Several kernels do it, and must give the same bits, so
// every rounding is spelled out and none is left for the compiler to fuse.
#pragma once

#include "warpmax/attention/schedule/chunks.h"
#include "warpmax/attention/tile/results.cuh"

namespace warpmax::attention::chunked {

// A chunk with nothing visible changes nothing, and nor does starting from no chunks.
class Fold {
 public:
  Fold() = default;

  WARPMAX_DEVICE Fold(WeightSum<float> so_far, WeightSum<float> chunk) {
    total_.max = fmaxf(so_far.max, chunk.max);
    of_earlier_ = weight(so_far.max);
    of_chunk_ = weight(chunk.max);
    total_.sum = add(so_far.sum, chunk.sum);
  }

  WARPMAX_DEVICE WeightSum<float> total() const { return total_; }

  WARPMAX_DEVICE float add(float so_far, float chunk) const {
    return __fmaf_rn(so_far, of_earlier_, __fmul_rn(chunk, of_chunk_));
  }

 private:
  WARPMAX_DEVICE float weight(float max) const {
    return ptx::exp2(__fmul_rn(__fsub_rn(max, total_.max), static_cast<float>(M_LOG2E)));
  }

  WeightSum<float> total_;
  float of_earlier_;
  float of_chunk_;
};

// Whether a sum is -0 or 0 depends on the empty chunks before it.
WARPMAX_DEVICE float without_negative_zero(float sum) { return __fadd_rn(sum, 0); }

// Leaves the sums of values of a warp's 16 rows for a later fold.
template <int kColumns>
WARPMAX_DEVICE void store_partial(const ChunkedArgs& args, const Work& work, int first_row,
                                  const Fragment<float, kColumns>& out) {
  store_unrounded(out, args.value_size, [&](int number) -> float* {
    const TileRow row = work.row(args, first_row + number);
    if (!row.exists) return nullptr;
    return args.split_values +
           partial_row(args, work.queries, row.index, work.split) * args.value_size;
  });
}

}  // namespace warpmax::attention::chunked
