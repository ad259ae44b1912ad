// What a softmax call works on: pointers, strides and options, for either device and direction.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "warpmax/score/band.h"
#include "warpmax/score/options.h"
#include "warpmax/softmax/plan/dropout.h"

namespace warpmax::softmax {

// x, y and their gradients have adjacent keys, but for the layouts of staged_plan.h.
struct Params : ScoreParams {
  int64_t size[kAxes] = {};
  DType x_type = DType::kFloat32;  // of x and grad_x
  DType y_type = DType::kFloat32;  // of y and grad_y: x_type, or fp32 for half input

  // y holds the probabilities' logarithms. That takes no band, sink, dropout or `stats`, and its
  // backward pass is from y.
  bool logarithm = false;

  View x;      // backward: present to recompute probabilities, with `stats` and the options
  View y;      // backward: present instead of x; then only `scale` and `band` apply
  View stats;  // RowStats<Acc> per row; forward: optional

  Band band;
  Dropout dropout;

  // An element's dropout position is its index in the whole contiguous result. With dropout, y and
  // grad_x must be laid out that way from a 32-byte boundary.
  int64_t first_position = 0;
  Strides position_strides;

  View grad_y;
  View grad_x;     // optional; may be grad_y or y itself
  View row_dot;    // optional, Acc per row: the sum of y * grad_y, for the bias gradient
  View grad_sink;  // optional, Acc per row

  constexpr int64_t rows() const { return size[kBatch] * size[kHead] * size[kQuery]; }

  // Whether a score is just x times a positive scale.
  WARPMAX_INLINE constexpr bool has_plain_scores() const {
    const ActiveOptions on = active();
    return scale.as<float>() > 0 && !on.transform && !on.bias && !on.position_term && !on.hide;
  }

  template <class Index>
  WARPMAX_INLINE constexpr int64_t position(RowIndex<Index> row) const {
    return first_position + position_strides.offset(row);
  }

  WARPMAX_INLINE constexpr RowIndex<int64_t> row_index(int64_t row) const {
    const int64_t plane = row / size[kQuery];
    return {plane / size[kHead], plane % size[kHead], row % size[kQuery]};
  }

  // The same call on entries [first, first + count) of a row axis.
  constexpr Params slice(Axis axis, int64_t first, int64_t count) const {
    Params part = *this;
    part.size[axis] = count;
    part.first_position += first * position_strides.along[axis];
    if (axis == kQuery) part.band = band.for_queries(first, count, size[kKey]);
    const auto skip = [&](View& view) {
      if (view) view.data += first * view.strides.along[axis];
    };
    part.for_each_view(skip);
    for (View* view : {&part.x, &part.y, &part.stats, &part.grad_y, &part.grad_x, &part.row_dot,
                       &part.grad_sink})
      skip(*view);
    return part;
  }
};

// Calls run<X, Y>() with the call's element types, given a back end's two half types.
template <class Float16, class BFloat16, class Run>
auto dispatch_types(const Params& params, Run run) {
  const bool widens = params.y_type != params.x_type;
  if (params.x_type == DType::kFloat16) {
    return widens ? run.template operator()<Float16, float>()
                  : run.template operator()<Float16, Float16>();
  }
  if (params.x_type == DType::kBFloat16) {
    return widens ? run.template operator()<BFloat16, float>()
                  : run.template operator()<BFloat16, BFloat16>();
  }
  return params.x_type == DType::kFloat32 ? run.template operator()<float, float>()
                                          : run.template operator()<double, double>();
}

}  // namespace warpmax::softmax
