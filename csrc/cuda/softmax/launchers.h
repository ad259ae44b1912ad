// The launchers that instance.cu.in compiles, a file to each type pair and pass.
#pragma once

#include <cuda_runtime_api.h>

#include "warpmax/softmax/plan/bias_grad_params.h"
#include "warpmax/softmax/plan/kernel_args.h"

namespace warpmax::softmax::cuda_backend {

// The largest cluster that this build's kernels can have on a stream.
cudaError_t max_cluster_blocks(cudaStream_t stream, int& blocks);

template <class X, class Y, Pass kPass>
cudaError_t launch_rows(const KernelArgs& args, const Plan& plan, cudaStream_t stream);

template <class X, class Y, Pass kPass>
cudaError_t launch_bias_grad(const Params& params, const BiasGradParams& grad_bias,
                             cudaStream_t stream);

}  // namespace warpmax::softmax::cuda_backend
