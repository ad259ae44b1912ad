// Adding one more chunk to a row's sums. Two kernels do it, and must give the same bits, so every
// rounding is spelled out and none is left for the compiler to fuse.
#pragma once

#include "warpmax/score/probability.h"

namespace warpmax::attention::chunked {

// A chunk with nothing visible changes nothing, and nor does starting from no chunks.
class Fold {
 public:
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

}  // namespace warpmax::attention::chunked
