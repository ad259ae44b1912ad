// The forward pass's launch plan.
#pragma once

#include "warpmax/attention/plan/plan.h"
#include "warpmax/attention/plan/splits.h"
#include "warpmax/score/probability.h"

namespace warpmax::attention {

// The most keys that a tile of queries sees.
constexpr int64_t keys_in_band(const Params& params, int tile_queries) {
  const int64_t keys = params.size[kKey];
  const int64_t band = smaller(params.window.left, keys) + smaller(params.window.right, keys);
  return smaller(keys, band + tile_queries);
}

// Taller tiles are faster, but pad short sequences and follow a diagonal or a mask less closely.
constexpr int choose_head_shape(const Params& params, Kernel kernel, Variant variant) {
  const int first = shape_for(kHeadShapes, params.head_size, params.value_size);
  const int second = smaller(first + 1, kHeadShapeCount - 1);
  if (kHeadShapes[second].head_size != kHeadShapes[first].head_size ||
      kHeadShapes[second].value_size != kHeadShapes[first].value_size)
    return first;
  // Runs of keys have edges as the band has. Other masks may be as fine as any tile.
  const bool has_edges = params.window.bounded() || params.ranges;
  if (params.hide.strides.along[kQuery] != 0 || params.hide_blocks) return second;
  const auto computed_scores = [&](int shape) {
    const TileShape tile = tile_shape(kernel, shape, variant);
    const int64_t rows = params.ragged() ? params.size[kQuery] / 2 + tile.rows / 2
                                         : ceil_div(params.size[kQuery], tile.rows) * tile.rows;
    const int64_t keys = params.size[kKey] + (has_edges ? tile.rows + tile.keys : 0);
    return 1.0 * rows * keys;
  };
  return computed_scores(first) > 1.15 * computed_scores(second) ? second : first;
}

// Packing fills tiles that few queries would leave empty, and a tile of fewer queries follows a
// diagonal more closely. It slows the reading of a mask or a bias. Dropout and the mask summary
// need a tile's rows to be consecutive queries of heads that share the mask.
constexpr int choose_packed_heads(const Params& params, int rows) {
  const int64_t group = params.size[kHead] / params.key_heads;
  if (group > rows || params.dropout.seed != nullptr) return 1;
  if (params.mask_differs_along(kHead)) return 1;
  const int64_t packed_tiles = ceil_div(params.size[kQuery], rows / group);
  const int64_t tiles = group * ceil_div(params.size[kQuery], rows);
  const bool pays =
      params.has_mask() || params.bias ? 4 * packed_tiles <= 3 * tiles : packed_tiles <= tiles;
  return pays ? static_cast<int>(group) : 1;
}

// Where the items fill the GPU, a split only evens out the last wave, and the rows to be joined are
// many. That kernel has a block for each, and on Hopper eight of them take as long as a step.
constexpr SplitCosts dense_split_costs(const Params& params, int64_t blocks, const Plan& plan) {
  constexpr double kRowSteps = 0.125;
  SplitCosts costs = kForwardSplitCosts;
  if (plan.kernel == Kernel::kSm90 && plan.order.items() > blocks)
    costs.combine +=
        kRowSteps * static_cast<double>(params.out_rows()) / static_cast<double>(blocks);
  return costs;
}

// Cuts the keys into chunks if a dense call has too few query tiles to fill the GPU.
constexpr void split_dense_keys(const Params& params, int64_t blocks, Plan& plan) {
  const int64_t keys = params.size[kKey];
  const int64_t tiles = ceil_div(keys_in_band(params, plan.tile_queries()), plan.tile.keys);
  const int64_t steps =
      choose_split_steps({plan.order.items(), tiles, static_cast<double>(tiles), blocks},
                         dense_split_costs(params, blocks, plan),
                         kForwardSplitCosts.most_items * blocks / plan.order.items());
  if (steps == tiles) return;
  plan.chunk_keys = steps * plan.tile.keys;
  // A window may start anywhere in a chunk.
  plan.order.splits = smaller(ceil_div(tiles, steps) + 1, ceil_div(keys, plan.chunk_keys));
}

// The same for a ragged batch, whose items then follow the chunks of each sequence's own keys.
constexpr void split_ragged_keys(const Params& params, int64_t blocks, Plan& plan) {
  constexpr int64_t kMostItems = 32;  // for each block; many may be empty
  constexpr int64_t kMostBytes = 128 << 20;
  const int64_t batches = params.size[kBatch];
  const int64_t query_tiles = ceil_div(params.size[kQuery], plan.tile_queries());
  const int64_t longest = ceil_div(params.size[kKey], plan.tile.keys);
  const int64_t all_tiles = ceil_div(params.key_tokens(), plan.tile.keys);
  const int64_t items = plan.order.heads * query_tiles * batches;
  if (items == 0 || items > kMostItems * blocks) return;
  double mean = static_cast<double>(all_tiles) / static_cast<double>(batches);
  int64_t most_items = kForwardSplitCosts.most_items;
  if (params.packed_keys.used.data != nullptr && plan.kernel == Kernel::kDecode) {
    // The slots of a cache say little about its lengths, and this kernel's empty items are cheap.
    mean /= 8;
    most_items = kMostItems;
  }
  const int64_t steps = choose_split_steps(
      {items, longest, mean, blocks, true}, kForwardSplitCosts,
      most_items * blocks * longest / (plan.order.heads * query_tiles * all_tiles));
  const int64_t chunks = params.key_tokens() / (steps * plan.tile.keys) + batches;
  const int64_t chunk_bytes = params.size[kHead] * params.size[kQuery] * params.value_size * 4;
  if (steps == longest || chunks > kMostBytes / chunk_bytes) return;
  plan.numbering = Numbering::kByKeyChunk;
  plan.chunk_keys = steps * plan.tile.keys;
  plan.order.batches = 1;
  plan.order.tiles = query_tiles;
  plan.order.splits = chunks;
}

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

constexpr void take_head_shape(const Params& params, int head_shape, Plan& plan) {
  plan.head_shape = head_shape;
  plan.tile = tile_shape(plan.kernel, head_shape, plan.variant);
  plan.packed_heads = choose_packed_heads(params, plan.tile.rows);
  plan_order(params, plan);
}

constexpr void plan_tiles(const Params& params, Kernel kernel, Plan& plan) {
  plan.kernel = kernel;
  if (kernel == Kernel::kFp32) {
    take_head_shape(params, shape_for(kFp32Shapes, params.head_size, params.value_size), plan);
    return;
  }
  const HeadShape& sizes = kHeadShapes[shape_for(kHeadShapes, params.head_size, params.value_size)];
  plan.variant = choose_variant(params, plain_takes_mask(kernel, sizes.value_size));
  take_head_shape(params, choose_head_shape(params, kernel, plan.variant), plan);
}

// Changes to an entry whose blocks run side by side, if the call has many short items. Such blocks
// would spread over the multiprocessors that are to stay free.
constexpr bool try_side_by_side(const Params& params, const Device& device, Plan& plan) {
  constexpr int64_t kMostKeys = 512;
  constexpr int64_t kFewestItemsForEachBlock = 2;
  if (plan.kernel != Kernel::kSm90 || device.leaves_some_free) return false;
  for (int number = plan.head_shape; number < kHeadShapeCount; ++number) {
    const TileShape tile = tile_shape(plan.kernel, number, plan.variant);
    if (blocks_side_by_side(kHeadShapes[number].head_size, tile.keys) == 1) continue;
    Plan changed = plan;
    take_head_shape(params, number, changed);
    if (keys_in_band(params, tile.rows) > kMostKeys ||
        changed.order.items() < kFewestItemsForEachBlock * resident_blocks(device, changed))
      return false;
    plan = changed;
    return true;
  }
  return false;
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

  const bool has_short_items = try_side_by_side(params, device, plan);
  const int64_t blocks = resident_blocks(device, plan);
  // A mask makes the items uneven, which more of them even out.
  const int64_t wanted = decodes && params.has_mask() ? 4 * blocks : blocks;
  if (has_workspace && has_keys && !params.tokens_are_a_bound && !has_short_items)
    (params.ragged() ? split_ragged_keys : split_dense_keys)(params, wanted, plan);
  plan.blocks = plan.order.items();
  if (plan.kernel == Kernel::kSm90) plan.blocks = smaller(plan.blocks, blocks);
  if (has_workspace) plan_workspace(params, plan);
  return plan;
}

}  // namespace warpmax::attention
