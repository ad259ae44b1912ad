// The backward pass's launch plan.
#pragma once

#include "warpmax/attention/plan/bias_tiles.h"
#include "warpmax/attention/plan/plan.h"
#include "warpmax/attention/plan/splits.h"

namespace warpmax::attention {

// A query tile's dQ is shared among this many warps at most.
inline constexpr int kDqFlagsPerTile = 8;
// Where dQ is converted early there is one flag, and two of the other words count.
inline constexpr int kAdditionsWord = 1;
inline constexpr int kConvertedRowsWord = 2;
// Less than the forward pass's, because the gradients pass through L2 too.
inline constexpr int64_t kBackwardSectionBytes = kSectionBytes / 2;
inline constexpr int64_t kLongPlaneTiles = 128;  // of keys: about one for each multiprocessor

// A query tile's rows, among those of the whole call.
struct TileRows {
  uint32_t first = 0;
  int count = 0;
};

// What the dQ converter needs of a query tile. It has no registers to work that out.
struct DqTile {
  int64_t offset;  // of its first row in the gradient of q
  TileRows rows;
  uint32_t slot;
  int key_tiles;  // that add to it; 0 if the item is no tile
};

inline constexpr int kQueryBoundsBytes = 8;  // see schedule/key_work.h

// `order` is that of the query tiles, and `head_shape` counts kBackwardShapes, kShortShapes or
// kFp32Shapes.
struct BackwardPlan : Plan {
  TileOrder::Sizes key_order;
  // The main kernel converts those tiles of dQ that are complete in time.
  bool converts_dq_early = false;
  bool has_fp64_dq =
      false;                // for fp32, where so many key tiles add that their roundings would show
  int64_t step_splits = 1;  // of a key tile; `key_order` counts them among its heads
  int64_t split_steps = 1;  // a short sequence takes no more splits than have this many each
  int64_t run_sequences = 1;  // of an item of the kernel for short sequences
  int64_t dbias_splits = 0;   // of the repeatable bias gradient; 0: the main kernel adds to it

  // Byte counts. The first lies before `workspace`, and the others behind it.
  int64_t row_terms = 0;       // kTermBytes per row
  int64_t dq_flags = 0;        // who has added to each tile's dQ
  int64_t dq_tiles = 0;        // a DqTile for each item of `order`
  int64_t dq_accumulator = 0;  // dQ in fp32, with no rows between sequences
  int64_t partial_dkv = 0;     // dK and then dV in fp32, for each split
  int64_t partial_dbias = 0;
  int64_t shown_before = 0;  // an int for each byte of the mask summary
  int64_t query_bounds = 0;  // for each key tile, if the summary has spans

  // Of the Hopper and mma.sync kernels.
  constexpr int head_size() const {
    return kernel == Kernel::kFp32 ? kFp32Shapes[head_shape].head_size
                                   : kBackwardShapes[head_shape].head_size;
  }

  constexpr int64_t workspace_bytes() const {
    return workspace.bytes() + row_terms + dq_flags + dq_tiles + dq_accumulator + partial_dkv +
           partial_dbias + shown_before + query_bounds;
  }

  // Key heads whose tiles have bounds of their own.
  constexpr int64_t bounded_heads(const Params& params) const {
    return smaller(summary.size[kHead], params.key_heads);
  }
};

constexpr TileOrder::Sizes choose_key_order(const Params& params, const BackwardPlan& plan,
                                            bool orders_dq) {
  TileOrder::Sizes order = plan.order;
  order.heads = params.key_heads * plan.step_splits;
  order.tiles = params.ragged() ? params.packed_keys.tokens / plan.tile.keys + params.size[kBatch]
                                : ceil_div(params.size[kKey], plan.tile.keys);
  // A plane's Q, dO and dQ are used by all its blocks.
  const int64_t plane_bytes =
      ceil_div(params.size[kHead] * larger<int64_t>(params.size[kQuery], 1), order.heads) *
      (4 * params.head_size + (params.head_size + params.value_size) * size_of(params.type));
  const int64_t fitting = larger<int64_t>(kBackwardSectionBytes / plane_bytes, 1);
  // Under scattered blocks, few key tiles share a query tile. So L2 holds it only if all that are
  // being worked on are of one plane, which a long plane allows.
  const bool keeps_planes_apart = params.hide_blocks && order.tiles >= kLongPlaneTiles;
  const bool uneven = (params.window.bounded() || params.has_mask()) && !keeps_planes_apart;
  const BackwardShape& shape =
      kBackwardShapes[shape_for(kBackwardShapes, params.head_size, params.value_size)];
  const bool grouped = params.size[kHead] > order.heads;
  const int uneven_planes = grouped ? shape.uneven_grouped_planes : shape.uneven_planes;
  // Batches that share a bias share its gradient too, which is worth more of L2.
  order.section_planes = order.batch_fastest ? smaller(2 * fitting, order.batches)
                         : uneven            ? larger<int64_t>(fitting, uneven_planes)
                         : params.ragged()   ? fitting
                                             : 1;
  if (orders_dq) order.section_planes = larger<int64_t>(order.section_planes, shape.ordered_planes);
  return order;
}

constexpr int64_t row_term_bytes(const Params& params) {
  const bool wide = params.type == DType::kFloat64;
  return aligned(params.out_rows() * (wide ? kTermBytes<double> : kTermBytes<float>));
}

constexpr void plan_backward_tiles(const Params& params, BackwardPlan& plan,
                                   bool orders_dq = false) {
  plan.tile = backward_tile(plan.kernel, plan.head_shape);
  plan_order(params, plan);
  plan.key_order = choose_key_order(params, plan, orders_dq);
  plan.blocks = plan.key_order.items();
  plan.row_terms = row_term_bytes(params);
}

// The steps of the items, going by a few key tiles of the longest sequence.
constexpr Workload backward_workload(const Params& params, const BackwardPlan& plan,
                                     int64_t blocks) {
  const int64_t queries = params.size[kQuery];
  const int64_t keys = params.size[kKey];
  const Band band = Band::make(queries, keys, params.window);
  const auto steps = [&](int64_t key) {
    const int64_t begin = larger<int64_t>(key - band.end + 1, 0);
    const int64_t end = smaller(key + plan.tile.keys - band.begin, queries);
    return ceil_div(larger<int64_t>(end - begin, 1), plan.tile.rows) * params.size[kHead] /
           params.key_heads;
  };
  Workload load{plan.key_order.items(), larger(steps(0), steps(keys - 1)), 0, blocks,
                params.ragged()};
  load.mean = mean_steps(keys, plan.tile.keys, [&](int64_t key) {
    const int64_t own = steps(key);
    load.longest = larger(load.longest, own);
    return own;
  });
  if (params.ragged()) {
    load.mean *= smaller(static_cast<double>(params.out_tokens()) /
                             static_cast<double>(params.size[kBatch] * queries),
                         1.0);
  }
  return load;
}

// Splits a key tile's steps among blocks if there are too few key tiles to fill the GPU.
constexpr void split_steps(const Params& params, int64_t blocks, bool orders_dq,
                           BackwardPlan& plan) {
  constexpr int64_t kMostItems = 16;  // for each block; a ragged batch has many that are no tile
  const int64_t whole_tiles =
      params.out_batches() * params.key_heads * ceil_div(params.key_tokens(), plan.tile.keys);
  const int64_t most_splits = smaller(kBackwardSplitCosts.most_items * blocks / whole_tiles,
                                      kMostItems * blocks / plan.key_order.items());
  if (most_splits < 2) return;
  const Workload load = backward_workload(params, plan, blocks);
  plan.split_steps = choose_split_steps(load, kBackwardSplitCosts, most_splits);
  plan.step_splits = ceil_div(load.longest, plan.split_steps);
  plan.key_order = choose_key_order(params, plan, orders_dq);
  if (!load.is_even()) {
    // So few items end soon after the last section starts, so that needs two for each block.
    TileOrder::Sizes& order = plan.key_order;
    const int64_t sections = larger<int64_t>((order.items() + blocks) / (2 * blocks), 1);
    const int64_t planes = ceil_div(order.batches * order.heads, sections);
    order.section_planes =
        plan.step_splits > 1 && !orders_dq ? planes : larger(planes, order.section_planes);
  }
  if (plan.step_splits == 1) return;
  plan.partial_dkv = 2 * plan.step_splits * params.out_batches() * params.key_heads *
                     params.key_tokens() * plan.head_size() * sizeof(float);
}

// The tiles that the repeatable bias gradient has.
constexpr BackwardPlan make_generic_backward_plan(const Params& params) {
  BackwardPlan plan;
  plan_backward_tiles(params, plan);
  return plan;
}

constexpr BackwardPlan make_short_backward_plan(const Params& params, const Gradients& grad,
                                                const Device& device) {
  constexpr int64_t kBlocksOfRuns = 8;  // for each multiprocessor, which holds up to four
  BackwardPlan plan;
  plan_short_tiles(params, plan);
  const int block_items = kShortTokens / plan.tile.rows;
  if (size_of(params.type) == 2 && grad.bias && !grad.deterministic &&
      grad.bias.strides.along[kBatch] == 0 && params.size[kHead] == params.key_heads) {
    plan.run_sequences =
        smaller(ceil_div(plan.order.items(), block_items * kBlocksOfRuns * device.multiprocessors),
                params.size[kBatch]);
  }
  plan.key_order = {ceil_div(params.size[kBatch], plan.run_sequences), params.key_heads};
  plan.blocks = ceil_div(plan.key_order.items(), block_items);
  plan.row_terms = row_term_bytes(params);
  return plan;
}

// An item of the kernel for short sequences takes a group's heads in turn, and cannot be split.
constexpr bool takes_short_backward(const Params& params, const Device& device) {
  constexpr int64_t kMostHeadsInTurn = 4;
  if (!has_short_sequences(params)) return false;
  const bool has_small_groups = params.size[kHead] <= kMostHeadsInTurn * params.key_heads;
  if (params.type == DType::kFloat32) {
    // The sums over a larger group would need LongSums.
    return has_small_groups &&
           shape_for(kShortShapes, params.head_size, params.value_size) < kFp32ShortShapeCount;
  }
  return has_small_groups || params.size[kBatch] * params.key_heads >= device.multiprocessors;
}

constexpr void choose_backward_kernel(const Params& params, const Device& device,
                                      BackwardPlan& plan) {
  if (params.type == DType::kFloat32) {
    constexpr int64_t kMostFp32Additions = 512;
    plan.kernel = Kernel::kFp32;
    plan.head_shape = shape_for(kFp32Shapes, params.head_size, params.value_size);
    const int64_t keys = params.size[kKey];
    // A larger tile takes fewer instructions for each score, but has a multiprocessor to itself, so
    // nothing hides its start and its end.
    constexpr int64_t kFewestTokensForLargerTile = 192;
    if (device.runs_hopper_code() && has_larger_fp32_tile(plan.head_shape) &&
        smaller(params.size[kQuery], keys) >= kFewestTokensForLargerTile)
      ++plan.head_shape;
    const int64_t band = smaller(params.window.left, keys) + smaller(params.window.right, keys);
    plan.has_fp64_dq =
        smaller(keys, band) > kMostFp32Additions * kFp32Shapes[plan.head_shape].backward.keys;
    return;
  }
  plan.variant = choose_variant(params);
  plan.head_shape = shape_for(kBackwardShapes, params.head_size, params.value_size);
  plan.kernel = device.half_kernel;
  if (plan.kernel == Kernel::kSm90 && kBackwardShapes[plan.head_shape].sm90.rows == 0) {
    // Additions to dQ bound this size, and the next entry's tile has a quarter as many.
    plan.kernel = Kernel::kSm80;
    ++plan.head_shape;
  }
}

constexpr int blocks_of_key_tile(const BackwardPlan& plan) {
  return plan.kernel == Kernel::kSm90 ? blocks_sharing_keys(plan.head_size())
                                      : blocks_sharing_features(plan.head_size(), plan.tile.keys);
}

constexpr int64_t key_tiles_at_once(const Device& device, const BackwardPlan& plan) {
  const int resident =
      plan.kernel == Kernel::kSm90
          ? 1
          : backward_block(plan.kernel == Kernel::kFp32, plan.head_size(), plan.tile.keys).resident;
  return larger(device.multiprocessors * resident / blocks_of_key_tile(plan), 1);
}

constexpr BackwardPlan make_tiled_backward_plan(const Params& params, const Gradients& grad,
                                                const Device& device) {
  BackwardPlan plan;
  choose_backward_kernel(params, device, plan);
  plan_backward_tiles(params, plan, grad.deterministic);
  plan_mask_summary(params, plan);
  const bool persistent = plan.kernel == Kernel::kSm90;
  const int64_t at_once = key_tiles_at_once(device, plan);
  split_steps(params, at_once, grad.deterministic, plan);
  const int64_t items = plan.key_order.items();
  plan.blocks = blocks_of_key_tile(plan) * (persistent ? smaller(items, at_once) : items);
  if (persistent) {
    plan.converts_dq_early =
        has_dq_writers(plan.head_size()) && plan.summary.tiles() == 0 && !grad.bias;
  }
  if (plan.converts_dq_early) {
    plan.order.section_planes = 1;  // as the planes are finished
    plan.dq_tiles = aligned(plan.order.items() * sizeof(DqTile));
  }
  if (persistent || grad.deterministic) plan.workspace.counter = aligned(sizeof(uint32_t));
  if (grad.deterministic) plan.shown_before = aligned(plan.summary.bytes() * sizeof(int));
  plan.dq_flags = aligned((plan.order.items() * kDqFlagsPerTile + 1) * sizeof(int));
  plan.dq_accumulator =
      params.out_rows() * plan.head_size() * (plan.has_fp64_dq ? sizeof(double) : sizeof(float));
  return plan;
}

constexpr bool main_kernel_adds_dbias(const Params& params, const Gradients& grad, Kernel kernel) {
  if (kernel == Kernel::kGeneric) return false;
  if (params.type != DType::kFloat32 || grad.bias_is_fp64) return !grad.deterministic;
  return rows_sharing(params, grad.bias) <= (grad.deterministic ? 1 : kMostFp32BiasRows);
}

constexpr BackwardPlan make_backward_plan(const Params& params, const Gradients& grad,
                                          const Device& device) {
  if (!has_scores(params)) return {};
  const bool tuned =
      size_of(params.type) == 2 || suits_fp32_kernels(params, {grad.out, grad.q, grad.k, grad.v});
  BackwardPlan plan = !tuned ? make_generic_backward_plan(params)
                      : takes_short_backward(params, device)
                          ? make_short_backward_plan(params, grad, device)
                          : make_tiled_backward_plan(params, grad, device);
  plan.starts_early = device.runs_hopper_code();
  if (plan.kernel == Kernel::kGeneric && params.has_compact_mask()) plan_mask_summary(params, plan);
  if (plan.summary.has_spans) {
    plan.query_bounds = aligned(plan.summary.size[kBatch] * plan.bounded_heads(params) *
                                plan.key_order.tiles * kQueryBoundsBytes);
  }
  if (grad.bias && !main_kernel_adds_dbias(params, grad, plan.kernel)) {
    plan.dbias_splits = choose_dbias_splits(params, grad, device.multiprocessors);
    plan.partial_dbias = partial_dbias_bytes(params, grad, plan.dbias_splits);
  }
  return plan;
}

}  // namespace warpmax::attention
