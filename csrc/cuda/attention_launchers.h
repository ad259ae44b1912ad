// The attention launchers, which compile in parallel, a few to a file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include "warpmax/attention/kernel_args.h"

namespace warpmax::attention::cuda_backend {

struct Launch {
  const KernelArgs& args;
  const Plan& plan;
  cudaStream_t stream;
};

template <class Traits>
cudaError_t launch_sm90(const Launch& launch);

template <class Traits>
cudaError_t launch_sm80(const Launch& launch);

template <class T>
cudaError_t launch_simple(const Launch& launch);

template <class T>
cudaError_t launch_probs(const Launch& launch);

#ifdef __CUDACC__
template <class... Args>
cudaError_t launch_kernel(void (*kernel)(Args...), dim3 grid, int threads, int shared_bytes,
                          cudaStream_t stream, const Args&... args) {
  if (shared_bytes > 48 * 1024) {
    const cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (status != cudaSuccess) return status;
  }
  const void* pointers[] = {&args...};
  return cudaLaunchKernel(kernel, grid, threads, const_cast<void**>(pointers), shared_bytes,
                          stream);
}
#endif

}  // namespace warpmax::attention::cuda_backend
