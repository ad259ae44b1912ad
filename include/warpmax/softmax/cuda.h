// The CUDA back end's entry points. They launch on the current device and never synchronise.
#pragma once

#include <cuda_runtime_api.h>

#include "warpmax/softmax/plan/bias_grad_params.h"
#include "warpmax/softmax/plan/plan.h"
#include "warpmax/softmax/plan/token_params.h"

namespace warpmax::softmax::cuda_backend {

// Lowered by tests, to reach the paths that other GPUs and huge tensors take.
struct Limits {
  int cluster_blocks = kMaxClusterBlocks;
  int64_t rows_per_launch = kMaxRowsPerLaunch;
};

cudaError_t forward(const Params& params, cudaStream_t stream, Limits limits = {});
cudaError_t backward(const Params& params, cudaStream_t stream, Limits limits = {});

// With the bias's gradient. `row_dot` must be present, as workspace.
cudaError_t backward(const Params& params, const BiasGradParams& grad_bias, cudaStream_t stream,
                     Limits limits = {});

// `params` has x, whose type y_type repeats, a scale and a softcap; going backward, also grad_x.
cudaError_t token_sums(const Params& params, const TokenParams& tokens, cudaStream_t stream,
                       Limits limits = {});
cudaError_t token_sums_backward(const Params& params, const TokenParams& tokens,
                                cudaStream_t stream, Limits limits = {});

// result = sums * *factor, in a half type. Both arrays start on 16-byte boundaries.
cudaError_t scaled_copy(const float* sums, const float* factor, void* result, DType type,
                        int64_t count, cudaStream_t stream);

}  // namespace warpmax::softmax::cuda_backend
