#include "attention/launchers.h"
#include "warpmax/attention/cuda.h"
#include "warpmax/attention/generic/bias_gradient.cuh"
#include "warpmax/attention/generic/dropout_mask.cuh"
#include "warpmax/attention/generic/forward.cuh"
#include "warpmax/attention/generic/merge.cuh"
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

template <class T>
cudaError_t launch_generic(const BackwardLaunch& launch) {
  const BackwardArgs& args = launch.args;
  const auto run = [&](auto kernel, dim3 grid) {
    return launch_kernel(kernel, grid, generic::kThreads, sizeof(generic::BackwardTile<T>),
                         launch.stream, args);
  };
  const auto columns = [](int features) { return ceil_div(features, kGenericValueColumns); };
  WARPMAX_TRY(run(generic::dq_kernel<T>, dim3(args.order.items(), columns(args.head_size))));
  return run(generic::dkv_kernel<T>,
             dim3(launch.plan.blocks, columns(larger(args.head_size, args.value_size)), 2));
}

template <class T>
cudaError_t launch_bias_gradient(const BackwardLaunch& launch) {
  using Acc = Accumulator<T>;
  const auto& [args, plan, stream] = launch;
  const int64_t tiles = BiasTiles::of(args, args.grad, false).total();
  const int splits = plan.dbias_splits;
  if (tiles > INT32_MAX) return cudaErrorInvalidConfiguration;
  WARPMAX_TRY(launch_kernel(generic::dbias_kernel<T>, dim3(tiles, splits), generic::kThreads,
                            sizeof(generic::BackwardTile<T>), stream, args));
  if (splits == 1) return cudaSuccess;
  return launch_kernel(generic::sum_partial_dbias_kernel<Acc>, tiles, generic::kThreads,
                       sizeof(generic::BackwardTile<Acc>), stream, args, splits);
}

cudaError_t write(const DropoutMask& mask, cudaStream_t stream) {
  const int64_t blocks = ceil_div(mask.words(), generic::kMaskThreads);
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  return launch_kernel(generic::dropout_mask_kernel, blocks, generic::kMaskThreads, 0, stream,
                       mask);
}

cudaError_t run(const Merge& merge, cudaStream_t stream) {
  const int64_t blocks = ceil_div(merge.rows(), generic::kMergeThreads);
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  bool has_vector_rows = merge.size[kKey] % generic::kMergeVector == 0;
  for (const Merge::Part& part : merge.parts) {
    const auto bytes = static_cast<int>(part.out.strides.along[kKey]);
    has_vector_rows = has_vector_rows && part.out.has_vector_rows(bytes);
  }
  return dispatch_type<__half, __nv_bfloat16>(merge.type, [&]<class T>() {
    return launch_kernel(generic::merge_kernel<T>, blocks, generic::kMergeThreads, 0, stream, merge,
                         has_vector_rows);
  });
}

template cudaError_t launch_generic<float>(const Launch&);
template cudaError_t launch_generic<double>(const Launch&);
template cudaError_t launch_probs<__half>(const Launch&);
template cudaError_t launch_probs<__nv_bfloat16>(const Launch&);
template cudaError_t launch_probs<float>(const Launch&);
template cudaError_t launch_probs<double>(const Launch&);
template cudaError_t launch_generic<float>(const BackwardLaunch&);
template cudaError_t launch_generic<double>(const BackwardLaunch&);
template cudaError_t launch_bias_gradient<__half>(const BackwardLaunch&);
template cudaError_t launch_bias_gradient<__nv_bfloat16>(const BackwardLaunch&);
template cudaError_t launch_bias_gradient<float>(const BackwardLaunch&);
template cudaError_t launch_bias_gradient<double>(const BackwardLaunch&);

}  // namespace warpmax::attention::cuda_backend
