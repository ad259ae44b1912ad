// The launchers that the files *.cu.in compile, for each type of scores.
#pragma once

#include <cuda_runtime_api.h>

#include "warpmax/softmax/plan/staged_plan.h"
#include "warpmax/softmax/plan/token_plan.h"

namespace warpmax::softmax::cuda_backend {

// The largest cluster that this build's kernels can have on a stream.
cudaError_t max_cluster_blocks(cudaStream_t stream, int& blocks);

template <class X, class Y, Pass kPass>
cudaError_t launch_rows(const KernelArgs& args, const Plan& plan, cudaStream_t stream);

template <class X, class Y, Pass kPass>
cudaError_t launch_bias_grad(const Params& params, const BiasGradParams& grad_bias,
                             cudaStream_t stream);

template <class X>
cudaError_t launch_summing_backward(const KernelArgs& args, const Plan& plan,
                                    const BiasGradParams& grad_bias, cudaStream_t stream);

template <class X, class Y>
cudaError_t launch_staged(Pass pass, const StagedArgs& args, cudaStream_t stream);

template <class X>
cudaError_t launch_token_sums(const TokenArgs& args, const Plan& plan, cudaStream_t stream);

template <class X>
cudaError_t launch_token_sums_backward(const TokenArgs& args, cudaStream_t stream);

}  // namespace warpmax::softmax::cuda_backend
