// The forward pass's launch plan.
#pragma once

#include "warpmax/attention/plan/key_splits.h"
#include "warpmax/attention/plan/tile_choice.h"
#include "warpmax/score/probability.h"

namespace warpmax::attention {

constexpr void plan_workspace(const Params& params, Plan& plan) {
  Workspace& workspace = plan.workspace;
  if (plan.order.items() > plan.blocks) workspace.counter = aligned(sizeof(uint32_t));
  plan_mask_summary(params, plan);
  if (plan.chunk_keys != kOneChunk) {
    const int64_t rows =
        plan.order.batches * plan.order.splits * params.size[kHead] * params.size[kQuery];
    workspace.split_sums = aligned(rows * sizeof(WeightSum<float>));
    workspace.split_values = aligned(rows * params.value_size * sizeof(float));
  }
}

// With options, a long sequence against a few keys is faster on the short kernel than in a tile
// that is mostly padding.
constexpr bool has_few_keys_and_options(const Params& params) {
  constexpr int kFewKeys = 32;
  constexpr int kLargestSize = 64;
  return !params.ragged() && params.size[kKey] > 0 && params.size[kKey] <= kFewKeys &&
         larger(params.head_size, params.value_size) <= kLargestSize &&
         choose_variant(params, true) == Variant::kGeneral;
}

constexpr Plan make_short_plan(const Params& params) {
  Plan plan;
  plan_short_tiles(params, plan);
  plan.order.tiles = larger<int64_t>(ceil_div(params.size[kQuery], plan.tile.rows), 1);
  plan.blocks = ceil_div(plan.order.items(), kShortTokens / plan.tile.rows);
  return plan;
}

constexpr Plan make_generic_plan(const Params& params, bool has_workspace = false) {
  Plan plan;
  plan.tile = kGenericTile;
  plan_order(params, plan);
  plan.blocks = plan.order.items();
  if (has_workspace && params.has_compact_mask()) plan_mask_summary(params, plan);
  return plan;
}

// Whether all the rows of a key head are one warp's. Dropout keeps heads apart.
constexpr bool has_few_rows(const Params& params) {
  const int64_t group = params.dropout.seed != nullptr ? 1 : params.size[kHead] / params.key_heads;
  return group * larger<int64_t>(params.size[kQuery], 1) <= kWarpRows;
}

constexpr void plan_decode_tiles(const Params& params, Plan& plan) {
  plan.kernel = Kernel::kDecode;
  plan.head_shape = shape_for(kDecodeShapes, params.head_size, params.value_size);
  plan.tile = {kWarpRows, kDecodeShapes[plan.head_shape].keys};
  if (params.dropout.seed == nullptr)
    plan.packed_heads = static_cast<int>(params.size[kHead] / params.key_heads);
  plan.order = {params.size[kBatch], params.size[kHead] / plan.packed_heads};
}

constexpr void plan_tiles(const Params& params, Kernel kernel, Plan& plan) {
  plan.kernel = kernel;
  if (kernel == Kernel::kFp32) {
    take_head_shape(params, shape_for(kFp32Shapes, params.head_size, params.value_size), plan);
    return;
  }
  const HeadShape& sizes = kHeadShapes[shape_for(kHeadShapes, params.head_size, params.value_size)];
  plan.variant = choose_variant(params, plain_takes_mask(kernel, sizes.value_size));
  take_head_shape(params, shape_for(kHeadShapes, params.head_size, params.value_size), plan);
}

// The part of a call that one launch of a tuned kernel does. All parts follow the first one's plan.
constexpr Params value_pass(Params params, int first_value) {
  params.value_size = smaller(params.value_size - first_value, kPassValueSize);
  for (View* view : {&params.v, &params.out}) {
    if (*view) view->data += int64_t{first_value} * size_of(params.type);
  }
  return params;
}

// Without a workspace, keys are not split, blocks have fixed items, and every tile of a mask is
// read.
constexpr Plan make_plan(const Params& params, const Device& device, bool has_workspace = true) {
  if (params.out_rows() == 0 || params.size[kBatch] == 0) return {};
  const bool half = size_of(params.type) == 2;
  if (!half && !suits_fp32_kernels(params)) return make_generic_plan(params, has_workspace);
  if (params.value_size > kPassValueSize)
    return make_plan(value_pass(params, 0), device, has_workspace);
  const bool decodes =
      half && has_few_rows(params) &&
      shape_for(kDecodeShapes, params.head_size, params.value_size) < kDecodeShapeCount;
  const bool grouped = params.size[kHead] > params.key_heads;
  const bool is_short = has_short_sequences(params) || has_few_keys_and_options(params);
  if (half && is_short && !(decodes && grouped)) return make_short_plan(params);
  Plan plan;
  plan.starts_early = device.runs_hopper_code();
  const bool has_keys = params.size[kKey] > 0 && params.key_tokens() > 0;
  if (decodes) {
    plan_decode_tiles(params, plan);
  } else if (!half) {
    plan_tiles(params, Kernel::kFp32, plan);
  } else {
    // TMA takes no empty tensor.
    plan_tiles(params, has_keys ? device.half_kernel : Kernel::kSm80, plan);
  }

  const bool may_split = has_workspace && has_keys && !params.tokens_are_a_bound;
  try_shorter_tile(params, device, may_split, plan);
  const bool has_short_items = try_side_by_side(params, device, may_split, plan);
  const int64_t blocks = resident_blocks(device, plan);
  // A mask makes the items uneven, which more of them even out.
  const int64_t wanted = decodes && params.has_mask() ? 4 * blocks : blocks;
  if (may_split && !has_short_items)
    (params.ragged() ? split_ragged_keys : split_dense_keys)(params, wanted, plan);
  plan.blocks = plan.order.items();
  if (plan.kernel == Kernel::kSm90) plan.blocks = smaller(plan.blocks, blocks);
  if (has_workspace) plan_workspace(params, plan);
  return plan;
}

}  // namespace warpmax::attention
