// What the host works out about a call's memory, once, for all its threads.
#pragma once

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
};

inline Phases position_phases(const Params& params) {
  return {params.first_position, params.position_strides};
}

// Rows are cut where the result is aligned, so the order of a sum does not depend on where the
// inputs happen to lie.
inline Phases result_phases(const Params& params, Pass pass) {
  if (pass == Pass::kForward) return Phases::of(params.y, size_of(params.y_type));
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

// Variants with time to spare do without an aligned twin, which saves compiling it.
constexpr bool is_always_ragged(Variant variant, Pass pass) {
  if (has(variant, Variant::kHide | Variant::kBias)) return true;
  return pass == Pass::kBackwardFromX && !has(variant, Variant::kBias);
}

// The variants that choose_variant() can return.
constexpr bool is_compiled(Variant variant, Pass pass, bool one_type) {
  if (variant == Variant::kGeneral) return true;
  if (!one_type || variant > (Variant::kHide | Variant::kBias | Variant::kRagged)) return false;
  if (pass == Pass::kBackwardFromY) return has(Variant::kRagged, variant);
  return has(variant, Variant::kRagged) || !is_always_ragged(variant, pass);
}

inline Variant choose_variant(const KernelArgs& args, Pass pass) {
  const Params& params = args.params;
  const Accesses& access = args.access;
  if (params.x_type != params.y_type || access.x != Access::kAligned ||
      access.y != Access::kAligned || access.grad_y != Access::kAligned) {
    return Variant::kGeneral;
  }
  const bool ragged =
      args.has_edges || access.hide == Access::kShifted || access.bias == Access::kShifted;
  if (pass == Pass::kBackwardFromY) return ragged ? Variant::kRagged : Variant::kPlain;

  if (params.scale.as<float>() <= 0 || params.softcap.as<double>() != 0 || params.alibi_slopes ||
      access.hide == Access::kStrided || access.bias == Access::kStrided ||
      (params.bias && params.bias_type != params.x_type)) {
    return Variant::kGeneral;
  }
  const Variant operands = (params.hide ? Variant::kHide : Variant::kPlain) |
                           (params.bias ? Variant::kBias : Variant::kPlain);
  return ragged || is_always_ragged(operands, pass) ? operands | Variant::kRagged : operands;
}

}  // namespace warpmax::softmax
