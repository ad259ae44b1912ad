// From ATen's types to the torch-free layers'.
#pragma once

#include <ATen/core/Tensor.h>

#include "warpmax/core/dtype.h"
#ifdef WARPMAX_WITH_CUDA
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace warpmax::ops {

using at::Tensor;

DType dtype_of(at::ScalarType type);

Tensor allocate(const Tensor& like, c10::SymIntArrayRef shape, at::ScalarType type);

// Results were just allocated or passed mutable_data_ptr(), so none is still copy-on-write.
inline char* address_of(const Tensor& tensor) {
  return const_cast<char*>(static_cast<const char*>(tensor.const_data_ptr()));
}

// Raises for a GPU in a CPU-only build.
void check_back_end(at::Device device);

#ifdef WARPMAX_WITH_CUDA
void check_launch(cudaError_t status);
#endif

}  // namespace warpmax::ops
