#include "softmax/launch.cuh"
#include "warpmax/softmax/cuda.h"
#include "warpmax/softmax/kernels/scaled_copy.cuh"

namespace warpmax::softmax::cuda_backend {

cudaError_t scaled_copy(const float* sums, const float* factor, void* result, DType type,
                        int64_t count, cudaStream_t stream) {
  constexpr int kBlockThreads = 256;
  if (count == 0) return cudaSuccess;
  const Grid grid{ceil_div(count, int64_t{kBlockThreads} * kScaledCopyKeys), kBlockThreads};
  const auto into = [&]<class T>(T* typed) {
    return launch(scaled_copy_kernel<T>, grid, stream, sums, factor, typed, count);
  };
  return type == DType::kFloat16 ? into(static_cast<__half*>(result))
                                 : into(static_cast<__nv_bfloat16*>(result));
}

}  // namespace warpmax::softmax::cuda_backend
