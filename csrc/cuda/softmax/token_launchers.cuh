// The launches of the losses' kernels.
#pragma once

#include "softmax/launch.cuh"
#include "warpmax/softmax/kernels/token_sums.cuh"

namespace warpmax::softmax::cuda_backend {

template <class X>
cudaError_t launch_token_sums(const TokenArgs& args, const Plan& plan, cudaStream_t stream) {
  return launch(token_sums_kernel<TokenTraits<X, Pass::kTokenSums>>,
                grid_of(plan, args.rows.order.slots()), stream, args);
}

template <class X>
cudaError_t launch_token_sums_backward(const TokenArgs& args, cudaStream_t stream) {
  const int64_t threads = args.rows.order.slots() * args.row_warps.value() * kWarpSize;
  return launch(token_sums_backward_kernel<TokenTraits<X, Pass::kTokenSumsBackward>>,
                {ceil_div(threads, kTokenGradientThreads), kTokenGradientThreads}, stream, args);
}

}  // namespace warpmax::softmax::cuda_backend
