// The single-threaded CPU kernels, of which there is a set for each instruction set.
#pragma once

#include <atomic>

#include "cpu/capability.h"
#include "warpmax/attention/plan/chunked_args.h"
#include "warpmax/attention/plan/gradients.h"
#include "warpmax/attention/schedule/work.h"

namespace warpmax::attention::cpu_backend {

inline constexpr int kTileKeys = 256;  // longer sums would round worse than a plain product's

// An item of the backward pass is one key head of one sequence, or all that add to the same part of
// the bias's gradient. So each sum has one owner, and is repeatable.
class BackwardItems {
 public:
  BackwardItems(const Params& params, const Gradients& grad)
      : batches_(params.size[kBatch]),
        key_heads_(params.key_heads),
        joins_batches_(grad.bias && grad.bias.strides.along[kBatch] == 0),
        joins_heads_(grad.bias && grad.bias.strides.along[kHead] == 0) {}

  int64_t count() const {
    return (joins_batches_ ? 1 : batches_) * (joins_heads_ ? 1 : key_heads_);
  }

  template <class Step>
  void for_each_plane(int64_t item, Step step) const {
    const int64_t batch = joins_heads_ ? item : item / key_heads_;
    const int64_t head = joins_heads_ ? 0 : item % key_heads_;
    for (int64_t b = 0; b < (joins_batches_ ? batches_ : 1); ++b) {
      for (int64_t h = 0; h < (joins_heads_ ? key_heads_ : 1); ++h) step(batch + b, head + h);
    }
  }

 private:
  int64_t batches_;
  int64_t key_heads_;
  bool joins_batches_;
  bool joins_heads_;
};

// Each takes items until none is left.
struct Kernels {
  void (*forward)(const ChunkedArgs&, std::atomic<uint32_t>& next_item);
  void (*backward)(const KernelArgs&, const Gradients&, std::atomic<uint32_t>& next_item);
};

WARPMAX_DECLARE_KERNELS(Kernels)

}  // namespace warpmax::attention::cpu_backend
