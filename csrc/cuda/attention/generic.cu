#include "attention/launchers.h"
#include "warpmax/attention/generic/forward.cuh"
#include "warpmax/attention/generic/probs.cuh"

namespace warpmax::attention::cuda_backend {

template <class T>
cudaError_t launch_generic(const Launch& launch) {
  const dim3 grid(launch.plan.blocks, ceil_div(launch.args.value_size, kGenericValueColumns));
  return launch_kernel(generic::forward_kernel<T>, grid, generic::kThreads,
                       sizeof(generic::Products<T>), launch.stream, launch.args);
}

template <class T>
cudaError_t launch_probs(const Launch& launch) {
  return launch_kernel(generic::probs_kernel<T>, launch.plan.blocks, generic::kThreads,
                       sizeof(generic::Products<T>), launch.stream, launch.args);
}

template cudaError_t launch_generic<float>(const Launch&);
template cudaError_t launch_generic<double>(const Launch&);
template cudaError_t launch_probs<__half>(const Launch&);
template cudaError_t launch_probs<__nv_bfloat16>(const Launch&);
template cudaError_t launch_probs<float>(const Launch&);
template cudaError_t launch_probs<double>(const Launch&);

}  // namespace warpmax::attention::cuda_backend
