// The bias gradient. A thread owns kKeys keys of one task, and walks its rows in order.
#pragma once

#include "warpmax/softmax/plan/bias_grad_params.h"
#include "warpmax/softmax/rows/fragment.cuh"
#include "warpmax/softmax/rows/gradient_terms.cuh"

namespace warpmax::softmax {

// kKeys divides the row length: it is the vector width, or 1.
template <class Traits, int kKeys>
__global__ __maxnreg__(Traits::kRegisters) void bias_grad_kernel(
    const __grid_constant__ KernelArgs args, const __grid_constant__ BiasGradParams grad_bias,
    int64_t threads) {
  using Acc = typename Traits::Acc;
  using KeySpan = Span<kKeys, (kKeys > 1), int64_t>;
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (thread >= threads) return;
  const int64_t spans = args.params.size[kKey] / kKeys;
  const int64_t key = thread % spans * kKeys;

  Acc sum[kKeys] = {};
  BiasGradTask task(args.params, grad_bias, thread / spans);
  for (; !task.done(); task.advance()) {
    const Row<Traits, int64_t> row(args, task.row());
    if (!row.visible.overlaps(key, kKeys)) continue;
    const KeySpan span{key, 0, {}, {row.visible.begin - key, row.visible.end - key}};
    OnePart<Traits, GradientTerms, KeySpan> one(row, span);
    const Acc dot = *args.params.row_dot.row<Acc>(row.index);
    prepare_terms(row, one);
    Acc probability[kKeys], grad[kKeys];
    one.part.terms(row, span, probability, grad);
    for_each_key(sum, [&](int k) { sum[k] += score_gradient(probability[k], grad[k], dot); });
  }
  Acc* sums = reinterpret_cast<Acc*>(task.sums()) + key;
  for_each_key(sum, [&](int k) { sums[k] += sum[k]; });
}

}  // namespace warpmax::softmax
