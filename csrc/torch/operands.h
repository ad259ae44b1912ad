// From ATen's types to the torch-free layers'.
#pragma once

#include "score_options.h"
#include "warpmax/core/band.h"
#include "warpmax/core/score_params.h"
#ifdef WARPMAX_WITH_CUDA
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace warpmax::ops {

DType dtype_of(at::ScalarType type);
Window window_of(const ScoreOptions& options);

// Null without dropout.
const uint64_t* seed_of(const ScoreOptions& options);

// Sets all but the views.
void set_scalars(ScoreParams& params, const ScoreOptions& options);

// An undefined tensor stays so.
Tensor converted(const Tensor& tensor, at::ScalarType type);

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
