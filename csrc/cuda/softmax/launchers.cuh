// From a plan to the compiled kernel that it names. The plan's tables decide what is compiled.
#pragma once

#include "softmax/launchers.h"
#include "warpmax/softmax/kernels/backward.cuh"
#include "warpmax/softmax/kernels/bias_grad.cuh"
#include "warpmax/softmax/kernels/forward.cuh"

namespace warpmax::softmax::cuda_backend {

using RowKernel = void (*)(KernelArgs);

template <class X, class Y, Pass kPass>
using StreamingTraits = KernelTraits<X, Y, kPass, Variant::kGeneral, 0, kStreamingShape.vectors,
                                     true, kStreamingShape.registers>;

template <class X, class Y, Pass kPass>
RowKernel streaming_kernel() {
  if constexpr (kPass == Pass::kForward) {
    return streaming_forward_kernel<StreamingTraits<X, Y, kPass>>;
  } else {
    return streaming_backward_kernel<StreamingTraits<X, Y, kPass>>;
  }
}

// Searches the variant's shapes from kEntry on.
template <class X, class Y, Pass kPass, Variant kVariant, int kEntry = 0>
RowKernel resident_kernel(Shape shape) {
  if constexpr (kEntry == std::tuple_size_v<Tuning>) {
    return nullptr;
  } else {
    constexpr Shape kShape = tuning(kPass, kVariant, vector_width(sizeof(Y)))[kEntry];
    if constexpr (kShape.vectors != 0) {
      using Traits = KernelTraits<X, Y, kPass, kVariant, kShape.lanes, kShape.vectors, false,
                                  kShape.registers>;
      if constexpr (kPass == Pass::kForward) {
        if (shape == kShape) return forward_kernel<Traits>;
      } else {
        if (shape == kShape) return backward_kernel<Traits>;
      }
    }
    return resident_kernel<X, Y, kPass, kVariant, kEntry + 1>(shape);
  }
}

// Searches the variants from kNumber on.
template <class X, class Y, Pass kPass, int kNumber = 0>
RowKernel find_kernel(const Plan& plan) {
  constexpr auto kVariant = static_cast<Variant>(kNumber);
  if constexpr (std::is_same_v<X, double> || kVariant > Variant::kGeneral) {
    return streaming_kernel<X, Y, kPass>();
  } else {
    if constexpr (is_compiled(kVariant, std::is_same_v<X, Y>)) {
      if (plan.variant == kVariant && !plan.shape.streams) {
        return resident_kernel<X, Y, kPass, kVariant>(plan.shape);
      }
    }
    return find_kernel<X, Y, kPass, kNumber + 1>(plan);
  }
}

inline cudaError_t launch_kernel(RowKernel kernel, const KernelArgs& args, const Plan& plan,
                                 cudaStream_t stream) {
  if (plan.cluster_blocks > kPortableClusterBlocks) {
    const cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    if (status != cudaSuccess) return status;
  }
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(plan.cluster_blocks), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(plan.blocks(args.order.slots()));
  config.blockDim = dim3(plan.block_threads);
  config.stream = stream;
  config.attrs = &cluster;
  config.numAttrs = plan.cluster_blocks > 1 ? 1 : 0;
  return cudaLaunchKernelEx(&config, kernel, args);
}

template <class X, class Y, Pass kPass>
cudaError_t launch_rows(const KernelArgs& args, const Plan& plan, cudaStream_t stream) {
  return launch_kernel(find_kernel<X, Y, kPass>(plan), args, plan, stream);
}

template <class X, class Y, Pass kPass>
cudaError_t launch_bias_grad(const Params& params, const BiasGradParams& grad_bias,
                             cudaStream_t stream) {
  using Traits = StreamingTraits<X, Y, kPass>;
  constexpr int kBlockThreads = 128;
  const bool vectors = params.size[kKey] % Traits::kWidth == 0;
  const int64_t threads =
      BiasGradTask::count(params, grad_bias) * (params.size[kKey] / (vectors ? Traits::kWidth : 1));
  const KernelArgs args{params, {}, Accesses::of(params, {}, Traits::kWidth), false};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(ceil_div(threads, kBlockThreads));
  config.blockDim = dim3(kBlockThreads);
  config.stream = stream;
  return cudaLaunchKernelEx(
      &config, vectors ? bias_grad_kernel<Traits, Traits::kWidth> : bias_grad_kernel<Traits, 1>,
      args, grad_bias, threads);
}

}  // namespace warpmax::softmax::cuda_backend
