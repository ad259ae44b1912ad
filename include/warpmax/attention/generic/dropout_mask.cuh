// Writes dropout's mask, a word to each thread.
#pragma once

#include "warpmax/attention/plan/dropout_mask.h"

namespace warpmax::attention::generic {

inline constexpr int kMaskThreads = 256;

__global__ void __launch_bounds__(kMaskThreads)
    dropout_mask_kernel(const __grid_constant__ DropoutMask mask) {
  const int64_t word = int64_t{blockIdx.x} * kMaskThreads + threadIdx.x;
  if (word < mask.words()) mask.write_word(word);
}

}  // namespace warpmax::attention::generic
