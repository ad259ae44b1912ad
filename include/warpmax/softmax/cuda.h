// The CUDA back end's entry points. They launch on the current device and never synchronise.
#pragma once

#include <cuda_runtime_api.h>

#include "warpmax/softmax/plan/bias_grad_params.h"
#include "warpmax/softmax/plan/plan.h"

namespace warpmax::softmax::cuda_backend {

// Lowered by tests, to reach the paths that other GPUs and huge tensors take.
struct Limits {
  int cluster_blocks = kMaxClusterBlocks;
  int64_t rows_per_launch = kMaxRowsPerLaunch;
};

cudaError_t forward(const Params& params, cudaStream_t stream, Limits limits = {});
cudaError_t backward(const Params& params, cudaStream_t stream, Limits limits = {});

// Runs after backward(), whose row_dot it reads.
cudaError_t bias_grad(const Params& params, const BiasGradParams& grad_bias, cudaStream_t stream);

}  // namespace warpmax::softmax::cuda_backend
