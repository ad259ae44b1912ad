#include "attention_launchers.h"
#include "warpmax/attention/simple/forward.cuh"
#include "warpmax/attention/simple/probs.cuh"

namespace warpmax::attention::cuda_backend {

template <class T>
cudaError_t launch_simple(const Launch& launch) {
  const dim3 grid(launch.plan.blocks, ceil_div(launch.args.value_size, kSimpleValueColumns));
  return launch_kernel(simple::forward_kernel<T>, grid, simple::kThreads,
                       sizeof(simple::Products<T>), launch.stream, launch.args);
}

template <class T>
cudaError_t launch_probs(const Launch& launch) {
  return launch_kernel(simple::probs_kernel<T>, launch.plan.blocks, simple::kThreads,
                       sizeof(simple::Products<T>), launch.stream, launch.args);
}

template cudaError_t launch_simple<float>(const Launch&);
template cudaError_t launch_simple<double>(const Launch&);
template cudaError_t launch_probs<__half>(const Launch&);
template cudaError_t launch_probs<__nv_bfloat16>(const Launch&);
template cudaError_t launch_probs<float>(const Launch&);
template cudaError_t launch_probs<double>(const Launch&);

}  // namespace warpmax::attention::cuda_backend
