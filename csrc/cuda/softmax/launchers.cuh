// From a plan to the compiled kernel that it names. The plan's tables decide what is compiled.
#pragma once

#include "softmax/launch.cuh"
#include "warpmax/softmax/kernels/backward.cuh"
#include "warpmax/softmax/kernels/bias_grad.cuh"
#include "warpmax/softmax/kernels/forward.cuh"

namespace warpmax::softmax::cuda_backend {

using RowKernel = void (*)(KernelArgs);

template <class X, class Y, Pass kPass, Variant kVariant, Shape kShape>
using TraitsOf = KernelTraits<X, Y, kPass, kVariant, kShape.lanes, kShape.vectors, kShape.streams,
                              kShape.registers>;

template <class X, class Y, Pass kPass, Variant kVariant>
using StreamingTraits = TraitsOf<X, Y, kPass, kVariant, streaming_shape(kPass, kVariant)>;

template <class X, class Y, Pass kPass, Variant kVariant>
RowKernel streaming_kernel() {
  if constexpr (kPass == Pass::kForward) {
    return streaming_forward_kernel<StreamingTraits<X, Y, kPass, kVariant>>;
  } else {
    return streaming_backward_kernel<StreamingTraits<X, Y, kPass, kVariant>>;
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
      using Traits = TraitsOf<X, Y, kPass, kVariant, kShape>;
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
    return streaming_kernel<X, Y, kPass, Variant::kGeneral>();
  } else {
    if constexpr (is_compiled(kPass, kVariant, std::is_same_v<X, Y>)) {
      if (plan.variant == kVariant && !plan.shape.streams) {
        return resident_kernel<X, Y, kPass, kVariant>(plan.shape);
      }
      if constexpr (kPass != Pass::kBackwardFromX && streaming_variant(kVariant) == kVariant) {
        if (plan.variant == kVariant) return streaming_kernel<X, Y, kPass, kVariant>();
      }
    }
    return find_kernel<X, Y, kPass, kNumber + 1>(plan);
  }
}

template <class X, class Y, Pass kPass>
cudaError_t launch_rows(const KernelArgs& args, const Plan& plan, cudaStream_t stream) {
  return launch(find_kernel<X, Y, kPass>(plan), grid_of(plan, args.order.slots()), stream, args);
}

template <class X, class Y, Pass kPass>
cudaError_t launch_bias_grad(const Params& params, const BiasGradParams& grad_bias,
                             cudaStream_t stream) {
  using Traits = StreamingTraits<X, Y, kPass, Variant::kGeneral>;
  constexpr int kBlockThreads = 128;
  constexpr int kLooseKeys = kPass == Pass::kBackwardFromY ? 4 : 1;  // dropout draws aligned runs
  const bool vectors = params.size[kKey] % Traits::kWidth == 0;
  const int64_t threads = BiasGradTask::count(params, grad_bias) *
                          ceil_div(params.size[kKey], vectors ? Traits::kWidth : kLooseKeys);
  const KernelArgs args{params, {}, Accesses::of(params, {}, Traits::kWidth), false};
  return launch(vectors ? bias_grad_kernel<Traits, Traits::kWidth, true>
                        : bias_grad_kernel<Traits, kLooseKeys, false>,
                {ceil_div(threads, kBlockThreads), kBlockThreads}, stream, args, grad_bias,
                threads);
}

template <class X, size_t kEntry = 0>
auto summing_kernel(Shape shape) {
  using Traits = TraitsOf<X, X, Pass::kBackwardFromY, Variant::kPlain, kSummingShapes[kEntry]>;
  if constexpr (kEntry + 1 < kSummingShapes.size()) {
    if (shape != kSummingShapes[kEntry]) return summing_kernel<X, kEntry + 1>(shape);
  }
  return summing_backward_kernel<Traits>;
}

template <class X>
cudaError_t launch_summing_backward(const KernelArgs& args, const Plan& plan,
                                    const BiasGradParams& grad_bias, cudaStream_t stream) {
  if constexpr (std::is_same_v<X, double>) {
    return cudaErrorNotSupported;
  } else {
    const int64_t tasks = BiasGradTask::count(args.params, grad_bias);
    return launch(summing_kernel<X>(plan.shape), grid_of(plan, tasks), stream, args, grad_bias,
                  static_cast<uint32_t>(tasks));
  }
}

}  // namespace warpmax::softmax::cuda_backend
