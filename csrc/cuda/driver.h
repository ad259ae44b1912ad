// The few functions of CUDA's driver that its runtime has no twin of.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

namespace warpmax {

// Looked up, not linked, so that the library loads where there is no driver. Null if it is missing.
template <class Function>
Function driver_function(const char* name) {
  void* found = nullptr;
  cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault);
  return reinterpret_cast<Function>(found);
}

// The driver needs a context on this thread, which the runtime binds only when it first needs one.
// One that is there stays, as it may be a green context that the caller has set.
inline cudaError_t ensure_context() {
  static const auto current = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  if (current == nullptr) return cudaErrorInsufficientDriver;
  if (CUcontext context = nullptr; current(&context) == CUDA_SUCCESS && context != nullptr)
    return cudaSuccess;
  int device = 0;
  const cudaError_t status = cudaGetDevice(&device);
  return status == cudaSuccess ? cudaSetDevice(device) : status;
}

// A number, never used twice in a process, for the context that a stream's kernels run in.
inline cudaError_t context_id(cudaStream_t stream, unsigned long long& id) {
  static const auto context_of = driver_function<PFN_cuStreamGetCtx_v9020>("cuStreamGetCtx");
  static const auto id_of = driver_function<PFN_cuCtxGetId_v12000>("cuCtxGetId");
  if (const cudaError_t status = ensure_context(); status != cudaSuccess) return status;
  CUcontext context = nullptr;
  const bool found =
      context_of(stream, &context) == CUDA_SUCCESS && id_of(context, &id) == CUDA_SUCCESS;
  return found ? cudaSuccess : cudaErrorInvalidResourceHandle;
}

}  // namespace warpmax
