// The launch plan: which kernel a call takes, how its work is cut up, and the workspace it needs.
#pragma once

#include <initializer_list>

#include "warpmax/attention/plan/params.h"
#include "warpmax/attention/plan/tile_shapes.h"
#include "warpmax/attention/schedule/tile_order.h"
#include "warpmax/score/probability.h"

namespace warpmax::attention {

inline constexpr int kMaxSplits = 128;
inline constexpr int64_t kSectionBytes = 24 << 20;  // of L2, for the planes in use at once
inline constexpr int64_t kSectionPlanes = 24;       // more would not even out the work further

struct Device {
  Kernel half_kernel = Kernel::kSm80;  // what fp16 and bf16 take
  int multiprocessors = 1;
};

// Byte counts. The parts lie in this order.
struct Workspace {
  int64_t counter = 0;       // the next item of a persistent grid
  int64_t mask_summary = 0;  // a byte per tile of `hide`
  int64_t split_sums = 0;    // WeightSum<float> per split and row
  int64_t split_values = 0;  // fp32 per split, row and feature

  constexpr int64_t bytes() const { return counter + mask_summary + split_sums + split_values; }
};

struct Plan {
  Kernel kernel = Kernel::kGeneric;
  Variant variant = Variant::kGeneral;
  int head_shape = 0;
  TileShape tile{};
  int packed_heads = 1;  // query heads of one key head that share a tile
  TileOrder::Sizes order;
  int64_t blocks = 0;
  int64_t summary_size[kAxes] = {};  // in tiles; 1 where `hide` is broadcast
  Workspace workspace;

  constexpr int tile_queries() const { return tile.rows / packed_heads; }
};

// Whether the scale can be folded into a later multiplication, with no overflow or lost -inf.
constexpr bool has_foldable_scale(const Params& params) {
  const double scale = params.scale.as<double>();
  return scale > 0x1p-30 && scale < 0x1p30 && !params.active().transform;
}

// Whether kernels must turn products into true scores. Otherwise the scale waits for the
// exponential.
constexpr bool changes_scores(const Params& params) {
  return !has_foldable_scale(params) || params.active().bias || params.active().position_term;
}

constexpr Variant choose_variant(const Params& params, bool takes_mask = false) {
  const bool plain = !changes_scores(params) && (takes_mask || !params.active().hide) &&
                     params.dropout.seed == nullptr;
  return plain ? Variant::kPlain : Variant::kGeneral;
}

// Taller tiles are faster, but pad short sequences and follow a diagonal or a mask less closely.
constexpr int choose_head_shape(const Params& params, Kernel kernel, Variant variant) {
  const int first = head_shape_for(params.head_size, params.value_size);
  const int second = smaller(first + 1, kHeadShapeCount - 1);
  if (kHeadShapes[second].head_size != kHeadShapes[first].head_size) return first;
  if (params.hide && params.hide.strides.along[kQuery] != 0) return second;
  const auto computed_scores = [&](int shape) {
    const TileShape tile = tile_shape(kernel, shape, variant);
    const int64_t rows = params.ragged() ? params.size[kQuery] / 2 + tile.rows / 2
                                         : ceil_div(params.size[kQuery], tile.rows) * tile.rows;
    const int64_t keys = params.size[kKey] + (params.window.bounded() ? tile.rows + tile.keys : 0);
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
  if (params.hide && params.hide.strides.along[kHead] != 0) return 1;
  const int64_t packed_tiles = ceil_div(params.size[kQuery], rows / group);
  const int64_t tiles = group * ceil_div(params.size[kQuery], rows);
  const bool pays =
      params.hide || params.bias ? 4 * packed_tiles <= 3 * tiles : packed_tiles <= tiles;
  return pays ? static_cast<int>(group) : 1;
}

// Splits the keys among blocks when there are too few query tiles to fill the GPU.
constexpr int64_t choose_splits(int64_t items, int64_t key_tiles, int64_t resident_blocks) {
  constexpr int64_t kItemCost = 2;  // both in key tiles
  constexpr int64_t kCombineCost = 3;
  int64_t best = 1;
  int64_t best_cost = ceil_div(items, resident_blocks) * (key_tiles + kItemCost);
  const int64_t most =
      smaller<int64_t>(smaller(key_tiles, 4 * resident_blocks / items), kMaxSplits);
  for (int64_t splits = 2; splits <= most; ++splits) {
    const int64_t waves = ceil_div(items * splits, resident_blocks);
    const int64_t cost = waves * (ceil_div(key_tiles, splits) + kItemCost) + kCombineCost;
    if (10 * cost >= 9 * best_cost && (best == 1 || cost >= best_cost)) continue;
    best = splits;
    best_cost = cost;
  }
  return best;
}

constexpr TileOrder::Sizes choose_order(const Params& params, const Plan& plan) {
  TileOrder::Sizes order;
  order.heads = params.size[kHead] / plan.packed_heads;
  const int64_t token_bytes = (params.head_size + params.value_size) * size_of(params.type);
  const int64_t plane_bytes = larger<int64_t>(params.size[kKey], 1) * token_bytes;
  const int64_t sharing = order.heads / params.key_heads;
  if (params.ragged()) {
    order.tiles = params.packed_queries.tokens / plan.tile_queries() +
                  params.size[kBatch];  // see first_tile()
    // Two sequences are in use at once.
    order.section_planes =
        smaller(order.heads, sharing * larger<int64_t>(kSectionBytes / 2 / plane_bytes, 1));
    return order;
  }
  order.batches = params.size[kBatch];
  order.tiles = ceil_div(params.size[kQuery], plan.tile_queries());
  const int64_t* bias = params.bias.strides.along;
  order.batch_fastest = params.bias && bias[kBatch] == 0 && bias[kHead] != 0 && bias[kQuery] != 0;

  const int64_t fitting = smaller(kSectionBytes / plane_bytes, kSectionPlanes);
  if (order.batch_fastest) {
    order.section_planes = clamped<int64_t>(fitting, 1, order.batches);
  } else {
    // Tiles of equal length need no mixing, and then fewer keys are in use at once.
    const bool uneven = params.window.bounded() || params.hide;
    order.section_planes = sharing * (uneven ? larger<int64_t>(fitting, 1) : 1);
  }
  return order;
}

constexpr int64_t visible_key_tiles(const Params& params, const Plan& plan) {
  const int64_t keys = params.size[kKey];
  const int64_t band = smaller(params.window.left, keys) + smaller(params.window.right, keys);
  return ceil_div(smaller(keys, band + plan.tile_queries()), plan.tile.keys);
}

constexpr int64_t aligned(int64_t bytes) { return ceil_div(bytes, 256) * 256; }

constexpr void plan_mask_summary(const Params& params, Plan& plan) {
  if (!params.hide || params.size[kKey] == 0) return;
  const int64_t tiles[kAxes] = {params.size[kBatch], params.size[kHead], plan.order.tiles,
                                ceil_div(params.size[kKey], plan.tile.keys)};
  int64_t bytes = 1;
  for (const Axis axis : {kBatch, kHead, kQuery, kKey}) {
    const bool shared = axis != kKey && params.hide.strides.along[axis] == 0;
    bytes *= plan.summary_size[axis] = shared ? 1 : tiles[axis];
  }
  plan.workspace.mask_summary = aligned(bytes);
}

constexpr void plan_workspace(const Params& params, const Device& device, Plan& plan) {
  Workspace& workspace = plan.workspace;
  const bool uneven = params.window.bounded() || params.hide || params.ragged();
  if (plan.kernel == Kernel::kSm90 && uneven && plan.order.items() > device.multiprocessors) {
    workspace.counter = aligned(sizeof(uint32_t));
  }
  plan_mask_summary(params, plan);
  if (plan.order.splits > 1) {
    const int64_t rows = plan.order.splits * params.out_rows();
    workspace.split_sums = aligned(rows * sizeof(WeightSum<float>));
    workspace.split_values = aligned(rows * params.value_size * sizeof(float));
  }
}

constexpr Plan make_generic_plan(const Params& params) {
  Plan plan;
  plan.tile = kGenericTile;
  plan.order = choose_order(params, plan);
  plan.blocks = plan.order.items();
  return plan;
}

// Without a workspace, keys are not split and every tile of a mask is read.
constexpr Plan make_plan(const Params& params, const Device& device, bool has_workspace = true) {
  if (params.out_rows() == 0 || params.size[kBatch] == 0) return {};
  if (size_of(params.type) > 2) return make_generic_plan(params);
  Plan plan;
  const bool has_keys = params.size[kKey] > 0 && params.key_tokens() > 0;
  plan.kernel = has_keys ? device.half_kernel : Kernel::kSm80;  // TMA takes no empty tensor
  const HeadShape& sizes = kHeadShapes[head_shape_for(params.head_size, params.value_size)];
  plan.variant = choose_variant(params, plain_takes_mask(plan.kernel, sizes.value_size));
  plan.head_shape = choose_head_shape(params, plan.kernel, plan.variant);
  plan.tile = tile_shape(plan.kernel, plan.head_shape, plan.variant);
  plan.packed_heads = choose_packed_heads(params, plan.tile.rows);
  plan.order = choose_order(params, plan);

  const bool persistent = plan.kernel == Kernel::kSm90;
  if (has_workspace && !params.tokens_are_a_bound) {
    plan.order.splits = choose_splits(plan.order.items(), visible_key_tiles(params, plan),
                                      device.multiprocessors * (persistent ? 1 : 2));
  }
  plan.blocks =
      smaller<int64_t>(plan.order.items(), persistent ? device.multiprocessors : INT32_MAX);
  if (has_workspace) plan_workspace(params, device, plan);
  return plan;
}

}  // namespace warpmax::attention
