// The launch plan of the kernels that give the tangents of both passes.
#pragma once

#include "warpmax/attention/plan/backward_args.h"

namespace warpmax::attention {

// Each has the axes of what it is the tangent of.
struct Tangents {
  View q;  // these three are the direction; one that is absent is zero
  View k;
  View v;
  View out;
  View lse;  // optional
};

// Of a row: the tangents of its lse and of Δ.
struct alignas(8) RowTangents {
  float lse = 0;
  float dot = 0;
};

// In the order in which they run.
enum class TangentPass : uint8_t { kForward, kDq, kDkv };
inline constexpr int kTangentPasses = 3;

struct TangentShape {
  int head_size;
  int value_size;
  TileShape sm90[kTangentPasses];
  TileShape sm80[kTangentPasses];
};

// clang-format off
inline constexpr TangentShape kTangentShapes[] = {
    { 64,  64, {{128, 64}, {128, 64}, {64, 64}}, {{64, 64}, {64, 32}, {32, 32}}},
    {128, 128, {{128, 64}, {128, 64}, {64, 64}}, {{64, 32}, {64, 16}, {32, 32}}},
};
// clang-format on
inline constexpr int kTangentShapeCount = std::extent_v<decltype(kTangentShapes)>;
inline constexpr int kMaxTangentHeadSize = kTangentShapes[kTangentShapeCount - 1].head_size;

constexpr TileShape tangent_tile(Kernel kernel, int shape, TangentPass pass) {
  const TangentShape& tiles = kTangentShapes[shape];
  return (kernel == Kernel::kSm90 ? tiles.sm90 : tiles.sm80)[static_cast<int>(pass)];
}

template <class T, Kernel kKernel, int kShape, TangentPass kPass, Variant kVariant>
using TangentTraitsOf =
    Traits<T, kTangentShapes[kShape].head_size, kTangentShapes[kShape].value_size,
           tangent_tile(kKernel, kShape, kPass).rows, tangent_tile(kKernel, kShape, kPass).keys,
           kVariant>;

// The passes share one workspace: the rows' terms, and then each one's mask summary in turn.
struct TangentPlan {
  BackwardPlan passes[kTangentPasses];
  int pass_count = 1;

  constexpr int64_t workspace_bytes() const {
    int64_t bytes = 0;
    for (const BackwardPlan& pass : passes) bytes = larger(bytes, pass.workspace_bytes());
    return bytes;
  }
};

// For a half type, sizes up to kMaxTangentHeadSize and has_scores(). With `grad.out` the backward
// pass's tangents are wanted too, and then there must be no transform.
constexpr TangentPlan make_tangent_plan(const Params& params, const Gradients& grad,
                                        const Device& device) {
  TangentPlan whole{.pass_count = grad.out ? kTangentPasses : 1};
  for (int number = 0; number < whole.pass_count; ++number) {
    const auto pass = static_cast<TangentPass>(number);
    BackwardPlan& plan = whole.passes[number];
    plan.kernel = device.half_kernel;
    plan.variant = choose_variant(params);
    plan.head_shape = shape_for(kTangentShapes, params.head_size, params.value_size);
    plan.tile = tangent_tile(plan.kernel, plan.head_shape, pass);
    plan_order(params, plan);
    plan_mask_summary(params, plan);
    if (pass == TangentPass::kDkv) plan.key_order = choose_key_order(params, plan, false);
    plan.blocks = (pass == TangentPass::kDkv ? plan.key_order : plan.order).items();
    if (grad.out) plan.row_terms = row_term_bytes(params);
  }
  return whole;
}

// `grad.out` and `grad.lse` are constants. The other gradients stand for their tangents.
struct TangentArgs : BackwardArgs {
  Tangents tangent;

  // A query tile's first. They take the room of the ShortTerms, whose layout follows the tiles.
  WARPMAX_INLINE RowTangents* row_tangents_of(TileRows rows) const {
    return reinterpret_cast<RowTangents*>(short_terms) + rows.first;
  }
};

inline TangentArgs make_tangent_args(const Params& params, const Tangents& tangent,
                                     const Gradients& grad, const BackwardPlan& plan,
                                     char* workspace) {
  TangentArgs args{make_backward_args(params, grad, plan, workspace), tangent};
  // A row's largest weight is then 1. So P ∘ Ṡ overflows no sooner than Ṡ, and where one key has
  // all the weight, no rounding of it is left in a difference that should vanish.
  args.headroom = 0;
  return args;
}

}  // namespace warpmax::attention
