// Which of a head size's tiles the forward pass takes, and how many heads share one.
#pragma once

#include "warpmax/attention/plan/key_splits.h"

namespace warpmax::attention {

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

constexpr void take_head_shape(const Params& params, int head_shape, Plan& plan) {
  plan.head_shape = head_shape;
  plan.tile = tile_shape(plan.kernel, head_shape, plan.variant);
  plan.packed_heads = choose_packed_heads(params, plan.tile.rows);
  plan_order(params, plan);
}

// Such a mask may be as fine as any tile.
constexpr bool has_mask_for_each_query(const Params& params) {
  return params.hide.strides.along[kQuery] != 0 || params.hide_blocks;
}

// Otherwise the device alone knows the items' lengths, or options decide the time of a step.
constexpr bool has_predictable_time(const Params& params, const Plan& plan) {
  return plan.variant == Variant::kPlain && !params.ragged() && !params.ranges &&
         !has_mask_for_each_query(params);
}

// On Hopper, in steps of a tile of 128 by 128. The times are fitted to random calls.
constexpr double estimate_time(const Params& params, const Device& device, bool may_split,
                               const Plan& plan) {
  constexpr double kTallStep = 1.2;
  constexpr double kSideBySideStep = 1.1;
  constexpr SplitCosts kSideBySideCosts{0.5, 0, 0, 0};  // the other block works meanwhile
  const Workload load = dense_workload(params, plan, resident_blocks(device, plan));
  if (load.resident_blocks > device.multiprocessors)
    return kSideBySideStep * estimate_steps(load, kSideBySideCosts, 1);
  const SplitCosts costs = dense_split_costs(params, plan);
  const int64_t steps = may_split ? choose_dense_split_steps(load, costs) : load.longest;
  return (plan.tile.rows > 128 ? kTallStep : 1) *
         estimate_steps(load, costs, ceil_div(load.longest, steps));
}

// Runs of keys have edges as the band has.
constexpr double computed_scores(const Params& params, TileShape tile) {
  const bool has_edges = params.window.bounded() || params.ranges;
  const int64_t rows = params.ragged() ? params.size[kQuery] / 2 + tile.rows / 2
                                       : ceil_div(params.size[kQuery], tile.rows) * tile.rows;
  const int64_t keys = params.size[kKey] + (has_edges ? tile.rows + tile.keys : 0);
  return static_cast<double>(rows) * static_cast<double>(keys);
}

// Taller tiles are faster, but pad short sequences, follow a diagonal or a mask less closely, and
// make fewer items to fill the GPU with.
constexpr void try_shorter_tile(const Params& params, const Device& device, bool may_split,
                                Plan& plan) {
  const int next = plan.head_shape + 1;
  if (plan.kernel != Kernel::kSm90 || next == kHeadShapeCount ||
      tile_shape(plan.kernel, next, plan.variant).rows >= plan.tile.rows)
    return;
  Plan changed = plan;
  take_head_shape(params, next, changed);
  const bool pays =
      has_predictable_time(params, plan)
          ? estimate_time(params, device, may_split, changed) <
                estimate_time(params, device, may_split, plan)
          : has_mask_for_each_query(params) ||
                computed_scores(params, plan.tile) > 1.15 * computed_scores(params, changed.tile);
  if (pays) plan = changed;
}

// Changes to an entry whose blocks run side by side, if the call has many short items. Such blocks
// would spread over the multiprocessors that are to stay free.
constexpr bool try_side_by_side(const Params& params, const Device& device, bool may_split,
                                Plan& plan) {
  constexpr int64_t kMostKeys = 1280;
  constexpr int64_t kKeysThatAlwaysPay = 512;
  constexpr int64_t kFewestItemsForEachBlock = 2;
  if (plan.kernel != Kernel::kSm90 || device.leaves_some_free) return false;
  for (int number = plan.head_shape; number < kHeadShapeCount; ++number) {
    const TileShape tile = tile_shape(plan.kernel, number, plan.variant);
    if (blocks_side_by_side(kHeadShapes[number].head_size, tile.keys) == 1) continue;
    const int64_t keys = keys_in_band(params, tile.rows);
    if (keys > kMostKeys) return false;
    Plan changed = plan;
    take_head_shape(params, number, changed);
    const int64_t items = changed.order.items();
    const bool pays =
        has_predictable_time(params, plan)
            ? items > device.multiprocessors && estimate_time(params, device, may_split, changed) <
                                                    estimate_time(params, device, may_split, plan)
            : keys <= kKeysThatAlwaysPay &&
                  items >= kFewestItemsForEachBlock * resident_blocks(device, changed);
    if (pays) plan = changed;
    return pays;
  }
  return false;
}

}  // namespace warpmax::attention
