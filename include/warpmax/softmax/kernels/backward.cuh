// The backward kernels: grad_x = scale * p * (grad - dot), where dot is the row's sum of p * grad.
// For the logarithm, grad_x = scale * (grad - exp(y) * dot), where dot is the row's sum of grad.
#pragma once

#include "warpmax/softmax/rows/fragment.cuh"
#include "warpmax/softmax/rows/gradient_rule.cuh"
#include "warpmax/softmax/rows/gradient_terms.cuh"

namespace warpmax::softmax {

// Prepares a loaded fragment and returns its share of the row's dot.
template <class Traits>
WARPMAX_DEVICE auto partial_dot(Fragment<Traits, GradientTerms>& fragment, const Row<Traits>& row) {
  using Acc = typename Traits::Acc;
  prepare_terms(row, fragment);
  Acc dot = 0;
  fragment.for_each([&](auto& part, auto span) {
    Acc probability[span.kKeys], grad[span.kKeys];
    part.terms(row, span, probability, grad);
    add_to_dot(row.takes_logarithm(), probability, grad, dot);
    if constexpr (Traits::kPass == Pass::kBackwardFromX) part.chain_through_transform(row);
  });
  return dot;
}

template <class Traits, class Acc>
WARPMAX_DEVICE void write_row_gradients(const Row<Traits>& row, int rank, Acc dot) {
  const Params& params = row.params;
  if (rank != 0 || row.idle()) return;
  if (params.row_dot) *params.row_dot.row<Acc>(row.index) = dot;
  if (Traits::kPass == Pass::kBackwardFromX && params.grad_sink) {
    *params.grad_sink.row<Acc>(row.index) =
        score_gradient(probability_of(row.sink(), row.stats), Acc(0), dot);
  }
}

template <class Traits, class Acc>
WARPMAX_DEVICE void write_grad_x(Fragment<Traits, GradientTerms>& fragment, const Row<Traits>& row,
                                 Acc dot) {
  const Acc scale = row.params.scale.template as<Acc>();
  fragment.for_each([&](auto& part, auto span) {
    Acc probability[span.kKeys], grad[span.kKeys];
    part.terms(row, span, probability, grad);
    to_input_gradient(row.takes_logarithm(), probability, grad, dot, scale);
    store(row.result, span, grad);
  });
}

template <class Traits>
__global__ __maxnreg__(Traits::kRegisters) void backward_kernel(
    const __grid_constant__ KernelArgs args) {
  typename Traits::Group group(args.row_lanes);
  const Row<Traits> row(args, args.order.row(group.slot()));
  if (leave_if_hidden(row, group)) return;

  Fragment<Traits, GradientTerms> fragment(row, {row, group});
  const auto dot = group.total(lane_sum<group.kLanes>(partial_dot(fragment, row)));
  write_row_gradients(row, group.rank(), dot);
  if (row.has_result()) write_grad_x(fragment, row, dot);
}

// A warp has no loads in flight while it computes, so L2 fetches its next stretch meanwhile.
template <class Traits>
WARPMAX_DEVICE void prefetch_stretch(const Row<Traits>& row, const typename Traits::Group& group,
                                     int64_t tile_offset) {
  if constexpr (Traits::kPass == Pass::kBackwardFromY && !Traits::kGeneral) {
    constexpr int kSize = sizeof(typename Traits::Y);
    constexpr int kKeys = Share<Traits>::kStretchKeys;
    const int64_t key = uniform(Share<Traits>::stretch_begin(row, group)) + tile_offset;
    if (lane_index() != 0 || !row.visible.contains(key, kKeys)) return;
    ptx::prefetch(row.y.row + key * kSize, kKeys * kSize);
    ptx::prefetch(row.grad_y.row + key * kSize, kKeys * kSize);
  }
}

template <class Traits>
__global__ __maxnreg__(Traits::kRegisters) void streaming_backward_kernel(
    const __grid_constant__ KernelArgs args) {
  using Acc = typename Traits::Acc;
  typename Traits::Group group(/*row_lanes=*/0);
  const Row<Traits> row(args, args.order.row(group.slot()));

  double own_dot = 0;
  const int64_t tile_keys = Share<Traits>::tile_keys(group);
  int64_t offset = 0;
  for (; offset < row.keys; offset += tile_keys) {
    Fragment<Traits, GradientTerms> tile(row, {row, group, offset});
    prefetch_stretch(row, group, offset + tile_keys);
    own_dot += partial_dot(tile, row);
  }
  const Acc dot = group.total(lane_sum<group.kLanes>(static_cast<Acc>(own_dot)));
  write_row_gradients(row, group.rank(), dot);
  if (!row.has_result()) return;

  // Last tile first, since that is what L2 still holds.
  while ((offset -= tile_keys) >= 0) {
    Fragment<Traits, GradientTerms> tile(row, {row, group, offset});
    partial_dot(tile, row);
    write_grad_x(tile, row, dot);
  }
}

}  // namespace warpmax::softmax
