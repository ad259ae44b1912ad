// What the host works out about a call's memory, once, for all its threads.
#pragma once

#include "warpmax/softmax/plan/bias_grad_params.h"
#include "warpmax/softmax/plan/plan.h"

namespace warpmax::softmax {

struct Accesses {
  Access x, y, grad_y, hide, bias;

  // For vectors of `width` keys that start where `anchor` is a multiple of it.
  static Accesses of(const Params& params, const Phases& anchor, int width) {
    const auto access = [&](const View& view, int element_size) {
      if (!view) return Access::kAligned;
      if (view.strides.along[kKey] != element_size) return Access::kStrided;
      return Phases::of(view, element_size).match(anchor, params, width) ? Access::kAligned
                                                                         : Access::kShifted;
    };
    return {access(params.x, size_of(params.x_type)), access(params.y, size_of(params.y_type)),
            access(params.grad_y, size_of(params.y_type)), access(params.hide, 1),
            access(params.bias, size_of(params.bias_type))};
  }
};

struct KernelArgs {
  Params params;
  RowOrder order;
  Accesses access;
  bool has_edges;
  int row_lanes = 0;  // from the plan
};

inline Phases position_phases(const Params& params) {
  return {params.first_position, params.position_strides};
}

// Rows are cut where the result is aligned, so the order of a sum does not depend on where the
// inputs happen to lie. The token sums have no such result, and go by x.
inline Phases result_phases(const Params& params, Pass pass) {
  if (pass == Pass::kForward) return Phases::of(params.y, size_of(params.y_type));
  if (pass == Pass::kTokenSums) return Phases::of(params.x, size_of(params.x_type));
  return params.grad_x ? Phases::of(params.grad_x, size_of(params.x_type))
                       : position_phases(params);
}

inline KernelArgs make_kernel_args(const Params& params, Pass pass) {
  const int width = vector_width(size_of(params.y_type));
  const Phases anchor = result_phases(params, pass);
  const bool whole_vectors = params.size[kKey] % width == 0 && anchor.match({}, params, width);
  return {params, RowOrder(params, run_length(params)), Accesses::of(params, anchor, width),
          !whole_vectors};
}

inline Variant choose_variant(const KernelArgs& args, Pass pass) {
  const Params& params = args.params;
  const Accesses& access = args.access;
  if (access.x != Access::kAligned || access.y != Access::kAligned ||
      access.grad_y != Access::kAligned) {
    return Variant::kGeneral;
  }
  Variant features = Variant::kPlain;
  const auto add = [&](bool is_needed, Variant feature) {
    if (is_needed) features = features | feature;
  };
  add(args.has_edges || access.hide == Access::kShifted || access.bias == Access::kShifted,
      Variant::kUnaligned);
  add(params.logarithm, Variant::kLogarithm);
  if (pass != Pass::kBackwardFromY) {
    const ActiveOptions active = params.active();
    add(active.hide, Variant::kHide);
    add(active.bias, Variant::kBias);
    add(active.transform, Variant::kTransform);
    add(active.position_term, Variant::kPositionTerm);
    add(params.scale.as<float>() <= 0 || access.hide == Access::kStrided ||
            access.bias == Access::kStrided || (active.bias && params.bias_type != params.x_type),
        Variant::kGeneral);
  }
  return variant_with(features, pass, params.x_type == params.y_type);
}

// Whether the backward kernel can sum the bias's gradient on its way.
inline bool can_sum_bias_grad(const KernelArgs& args, const BiasGradParams& grad_bias) {
  const Params& params = args.params;
  const int64_t vectors = params.size[kKey] / vector_width(size_of(params.y_type));
  return !params.x && params.y_type != DType::kFloat64 &&
         choose_variant(args, Pass::kBackwardFromY) == Variant::kPlain &&
         summing_plan(vectors).capacity() >= vectors &&
         grad_bias.sums.has_vector_rows(sizeof(float)) && grad_bias.split_stride % 16 == 0;
}

}  // namespace warpmax::softmax
