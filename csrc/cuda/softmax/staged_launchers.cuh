// From a staged plan to the compiled kernel that it names.
#pragma once

#include "softmax/launch.cuh"
#include "warpmax/softmax/kernels/columns.cuh"
#include "warpmax/softmax/kernels/held_rows.cuh"

namespace warpmax::softmax::cuda_backend {

using StagedKernel = void (*)(StagedArgs);

// Searches kHeldKeys from kEntry on.
template <class X, class Y, size_t kEntry = 0>
StagedKernel staged_kernel(bool forward, int held_keys) {
  if constexpr (std::is_same_v<X, double> || kEntry == kHeldKeys.size()) {
    return forward ? column_forward_kernel<X, Y> : column_backward_kernel<X, Y>;
  } else {
    constexpr int kKeys = kHeldKeys[kEntry];
    if (held_keys == kKeys && forward) return held_forward_kernel<X, Y, kKeys>;
    if constexpr (kKeys <= most_held_keys(Pass::kBackwardFromY)) {
      if (held_keys == kKeys) return held_backward_kernel<X, Y, kKeys>;
    }
    return staged_kernel<X, Y, kEntry + 1>(forward, held_keys);
  }
}

template <class X, class Y>
cudaError_t launch_staged(Pass pass, const StagedArgs& args, cudaStream_t stream) {
  const StagedPlan& plan = args.plan;
  return launch(staged_kernel<X, Y>(pass == Pass::kForward, plan.held_keys),
                {plan.blocks(), plan.block_threads, plan.cluster_blocks, plan.shared_bytes}, stream,
                args);
}

}  // namespace warpmax::softmax::cuda_backend
