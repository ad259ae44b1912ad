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

// A number that no other context of the process ever has. Null stands for the current context.
inline cudaError_t id_of(CUcontext context, unsigned long long& id) {
  static const auto get_id = driver_function<PFN_cuCtxGetId_v12000>("cuCtxGetId");
  return get_id(context, &id) == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidResourceHandle;
}

inline cudaError_t current_context_id(unsigned long long& id) {
  const cudaError_t status = ensure_context();
  return status == cudaSuccess ? id_of(nullptr, id) : status;
}

// Of the context that a stream's kernels run in.
inline cudaError_t context_id(cudaStream_t stream, unsigned long long& id) {
  static const auto context_of = driver_function<PFN_cuStreamGetCtx_v9020>("cuStreamGetCtx");
  if (const cudaError_t status = ensure_context(); status != cudaSuccess) return status;
  CUcontext context = nullptr;
  if (context_of(stream, &context) != CUDA_SUCCESS) return cudaErrorInvalidResourceHandle;
  return id_of(context, id);
}

}  // namespace warpmax
