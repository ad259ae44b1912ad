// The launchers of the tangent kernels, with a file for each type and kind of product.
#pragma once

#include "attention/launchers.h"
#include "warpmax/attention/plan/tangents.h"

namespace warpmax::attention::cuda_backend {

struct TangentLaunch {
  const TangentArgs& args;
  const BackwardPlan& plan;
  TangentPass pass;
  cudaStream_t stream;
};

template <class T, Kernel kKernel>
cudaError_t launch_tangents(const TangentLaunch& launch);

}  // namespace warpmax::attention::cuda_backend
