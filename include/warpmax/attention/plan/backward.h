// The backward pass's launch plan.
#pragma once

#include "warpmax/attention/plan/forward.h"
#include "warpmax/attention/plan/gradients.h"

namespace warpmax::attention {

// A query tile's dQ is shared among this many warps at most.
inline constexpr int kDqFlagsPerTile = 8;
// Where dQ is converted early there is one flag, and two of the other words count.
inline constexpr int kAdditionsWord = 1;
inline constexpr int kConvertedRowsWord = 2;
// Less than the forward pass's, because the gradients pass through L2 too.
inline constexpr int64_t kBackwardSectionBytes = kSectionBytes / 2;

// `order` is that of the query tiles, and `head_shape` counts kBackwardShapes.
struct BackwardPlan : Plan {
  TileOrder::Sizes key_order;
  // The main kernel converts those tiles of dQ that are complete in time.
  bool converts_dq_early = false;

  // Byte counts. The first lies before `workspace`, and the others behind it.
  int64_t row_terms = 0;       // kTermBytes per row
  int64_t dq_flags = 0;        // who has added to each tile's dQ
  int64_t dq_accumulator = 0;  // dQ in fp32, with no rows between sequences

  constexpr int64_t workspace_bytes() const {
    return workspace.bytes() + row_terms + dq_flags + dq_accumulator;
  }
};

constexpr TileOrder::Sizes choose_key_order(const Params& params, const Plan& plan,
                                            bool orders_dq) {
  TileOrder::Sizes order = plan.order;
  order.heads = params.key_heads;
  order.tiles = params.ragged() ? params.packed_keys.tokens / plan.tile.keys + params.size[kBatch]
                                : ceil_div(params.size[kKey], plan.tile.keys);
  // A plane's Q, dO and dQ are used by all its blocks.
  const int64_t plane_bytes = params.size[kHead] / params.key_heads *
                              larger<int64_t>(params.size[kQuery], 1) *
                              (6 * params.head_size + 2 * params.value_size);
  const int64_t fitting = larger<int64_t>(kBackwardSectionBytes / plane_bytes, 1);
  const bool uneven = params.window.bounded() || params.hide;
  const BackwardShape& shape = kBackwardShapes[plan.head_shape];
  const bool grouped = params.size[kHead] > params.key_heads;
  const int uneven_planes = grouped ? shape.uneven_grouped_planes : shape.uneven_planes;
  // Batches that share a bias share its gradient too, which is worth more of L2.
  order.section_planes = order.batch_fastest ? smaller(2 * fitting, order.batches)
                         : uneven            ? larger<int64_t>(fitting, uneven_planes)
                         : params.ragged()   ? fitting
                                             : 1;
  if (orders_dq) order.section_planes = larger<int64_t>(order.section_planes, shape.ordered_planes);
  return order;
}

constexpr void plan_backward_tiles(const Params& params, BackwardPlan& plan,
                                   bool orders_dq = false) {
  plan.tile = backward_tile(plan.kernel, plan.head_shape);
  plan.order = choose_order(params, plan);
  plan.key_order = choose_key_order(params, plan, orders_dq);
  plan.blocks = plan.key_order.items();
  const bool wide = params.type == DType::kFloat64;
  plan.row_terms = aligned(params.out_rows() * (wide ? kTermBytes<double> : kTermBytes<float>));
}

// Its workspace is never larger than make_backward_plan()'s.
constexpr BackwardPlan make_generic_backward_plan(const Params& params) {
  BackwardPlan plan;
  plan_backward_tiles(params, plan);
  return plan;
}

constexpr BackwardPlan make_backward_plan(const Params& params, const Gradients& grad,
                                          const Device& device) {
  if (!has_scores(params)) return {};
  if (size_of(params.type) > 2) return make_generic_backward_plan(params);
  BackwardPlan plan;
  plan.kernel = device.half_kernel;
  plan.variant = choose_variant(params);
  while (kBackwardShapes[plan.head_shape].size < larger(params.head_size, params.value_size))
    ++plan.head_shape;
  plan_backward_tiles(params, plan, grad.deterministic);
  if (plan.kernel == Kernel::kSm90) {
    const int sharing = blocks_sharing_keys(kBackwardShapes[plan.head_shape].size);
    plan.blocks =
        sharing * smaller<int64_t>(plan.blocks, ceil_div(device.multiprocessors, sharing));
    plan.converts_dq_early = sharing == 1 && !params.hide && !grad.bias;
    if (plan.converts_dq_early) plan.order.section_planes = 1;  // as the planes are finished
  }
  if (plan.kernel == Kernel::kSm90 || grad.deterministic)
    plan.workspace.counter = aligned(sizeof(uint32_t));
  plan_mask_summary(params, plan);
  plan.dq_flags = aligned((plan.order.items() * kDqFlagsPerTile + 1) * sizeof(int));
  plan.dq_accumulator = params.out_rows() * kBackwardShapes[plan.head_shape].size * sizeof(float);
  return plan;
}

}  // namespace warpmax::attention
