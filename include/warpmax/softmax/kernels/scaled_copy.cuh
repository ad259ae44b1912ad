// Scales fp32 sums by a number in device memory, and rounds them once. `linear_cross_entropy` ends
// with this, over a whole weight's gradient, and PyTorch's kernel for it takes twice as long.
#pragma once

#include "warpmax/softmax/rows/chunk.cuh"

namespace warpmax::softmax {

inline constexpr int kScaledCopyKeys = 8;  // of a thread

// Both arrays start on 16-byte boundaries.
template <class T>
__global__ void scaled_copy_kernel(const float* sums, const float* factor, T* result,
                                   int64_t count) {
  const int64_t first = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * kScaledCopyKeys;
  const KeyRange<int64_t> left{0, count - first};
  const auto copy = [&](auto span) {
    const Source<Access::kAligned> source{reinterpret_cast<const char*>(sums)};
    Chunk<float, decltype(span)> chunk;
    chunk.load(source, span);
    float values[kScaledCopyKeys];
    chunk.unpack(source, span, values);
    for_each_key(values, [&, by = *factor](int k) { values[k] *= by; });
    store(result, span, values);
  };
  if (left.end >= kScaledCopyKeys) {
    copy(Span<kScaledCopyKeys, true, int64_t>{first, 0, left, left});
  } else {
    copy(Span<kScaledCopyKeys, false, int64_t>{first, 0, left, left});
  }
}

}  // namespace warpmax::softmax
