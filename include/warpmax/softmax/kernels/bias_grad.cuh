// The bias gradient. A thread owns some keys of one task, and walks its rows in order.
#pragma once

#include "warpmax/softmax/kernels/backward.cuh"
#include "warpmax/softmax/plan/bias_grad_params.h"

namespace warpmax::softmax {

// The whole backward pass from y, for rows of whole vectors that one block holds. A group has a
// task.
template <class Traits>
__global__ __maxnreg__(Traits::kRegisters) void summing_backward_kernel(
    const __grid_constant__ KernelArgs args, const __grid_constant__ BiasGradParams grad_bias,
    uint32_t tasks) {
  using Acc = typename Traits::Acc;
  constexpr int kWidth = Traits::kWidth;
  typename Traits::Group group(args.row_lanes);
  const RowIndex<uint32_t> no_row{0, 0, static_cast<uint32_t>(args.params.size[kQuery])};
  const bool has_task = group.slot() < tasks;
  const Acc scale = args.params.scale.as<Acc>();

  Acc sum[Traits::kVectors][kWidth] = {};
  BiasGradTask task(args.params, grad_bias, has_task ? group.slot() : 0);
  // Groups in one warp shuffle together, so one that has finished goes on with idle rows.
  for (; __any_sync(kAllLanes, has_task && !task.done()); task.advance()) {
    const Row<Traits> row(args, has_task && !task.done() ? task.row<uint32_t>() : no_row);
    Fragment<Traits, GradientTerms> fragment(row, {row, group});
    const Acc dot = group.total(lane_sum<group.kLanes>(partial_dot(fragment, row)));
    fragment.for_each([&](auto& part, auto span) {
      Acc probability[kWidth], grad[kWidth];
      part.terms(row, span, probability, grad);
      for_each_key(grad, [&](int k) {
        const Acc of_score = score_gradient(probability[k], grad[k], dot);
        sum[span.offset / (group.kLanes * kWidth)][k] += of_score;
        grad[k] = scale * of_score;
      });
      if (row.has_result()) store(row.result, span, grad);
    });
    group.prepare_next_total();
  }

  const Row<Traits> any_row(args, has_task ? RowIndex<uint32_t>{} : no_row);
  const Share<Traits> share(any_row, group);
  Acc* sums = reinterpret_cast<Acc*>(task.sums());
  for_each_key(sum, [&](int v) {
    const auto span = share.vector(v);
    uint32_t before[kWidth] = {};
    ptx::load_if<sizeof(before)>(span.offset < span.inside.end,
                                 reinterpret_cast<const char*>(sums + span.key()), before);
    for_each_key(before, [&](int k) { sum[v][k] += __uint_as_float(before[k]); });
  });
  for_each_key(sum, [&](int v) { store(sums, share.vector(v), sum[v]); });
}

// For any other call, after its backward kernel. A thread has a vector, if those divide the row.
template <class Traits, int kKeys, bool kWhole>
__global__ __maxnreg__(Traits::kRegisters) void bias_grad_kernel(
    const __grid_constant__ KernelArgs args, const __grid_constant__ BiasGradParams grad_bias,
    int64_t threads) {
  using Acc = typename Traits::Acc;
  using KeySpan = Span<kKeys, kWhole, int64_t>;
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (thread >= threads) return;
  const int64_t spans = ceil_div(args.params.size[kKey], kKeys);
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
  for_each_key(sum, [&](int k) {
    if (kWhole || key + k < args.params.size[kKey]) sums[k] += sum[k];
  });
}

}  // namespace warpmax::softmax
