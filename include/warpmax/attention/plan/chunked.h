// The launch plan of a forward pass that reads a cache, or is batch-invariant.
#pragma once

#include "warpmax/attention/plan/cache.h"
#include "warpmax/attention/plan/forward.h"

namespace warpmax::attention {

// It takes no dropout, and a cache takes no mask, bias or probs.
struct ChunkedParams : Params {
  Cache cache;
  bool batch_invariant = false;

  // Otherwise it is an ordinary call.
  constexpr bool is_chunked() const { return cache || batch_invariant; }
};

// The keys of a chunk and of a tile fix the order of a batch-invariant row's sums, and so its bits.
inline constexpr int kChunkedTileKeys = 64;  // on mma.sync
inline constexpr int kInvariantChunkKeys = 1024;

inline constexpr int kShortestChunkKeys = 128;  // in other calls

struct ChunkedShape {
  int head_size;
  int value_size;
  int rows[2];  // on mma.sync, by variant
  TileShape sm90;
};

inline constexpr ChunkedShape kChunkedShapes[] = {{64, 64, {128, 64}, {128, 128}},
                                                  {128, 128, {128, 64}, {128, 128}},
                                                  {192, 128, {64, 64}, {128, 128}},
                                                  {256, 256, {64, 64}, {128, 64}}};
inline constexpr int kChunkedShapeCount = std::extent_v<decltype(kChunkedShapes)>;
inline constexpr int kMaxChunkedHeadSize = kChunkedShapes[kChunkedShapeCount - 1].head_size;

// The products of the largest sizes hide the options' branches.
constexpr bool has_plain_variant(const ChunkedShape& shape) {
  return shape.rows[0] > shape.rows[1];
}

// A batch-invariant item needs a second set of sums. Hopper's kernel parks those in the workspace
// where shared memory has no room.
constexpr bool parks_sums_in_workspace(const ChunkedShape& shape) { return shape.head_size > 128; }

// The order's items are the first splits of all tiles. The device decides how many of the extra
// items there are, and whose further splits they take; see schedule/chunks.h.
struct ChunkedPlan : Plan {
  int64_t most_extra_items = 0;
  int64_t item_rows = 0;  // the most that one has
  int64_t resident_blocks = 1;

  // These follow the parts of `workspace`.
  int64_t refusal_bytes = 0;
  int64_t schedule_bytes = 0;
  int64_t parked_bytes = 0;  // a tile of sums for each block

  constexpr int64_t workspace_bytes() const {
    return workspace.bytes() + refusal_bytes + schedule_bytes + parked_bytes;
  }
};

// The kernels' bits differ, so a batch-invariant call's lengths must not decide between them. One
// with no keys, which TMA does not take, has no sums.
constexpr void plan_chunked_tiles(const ChunkedParams& params, const Device& device,
                                  ChunkedPlan& plan) {
  plan.head_shape = shape_for(kChunkedShapes, params.head_size, params.value_size);
  const ChunkedShape& shape = kChunkedShapes[plan.head_shape];
  const bool has_keys =
      params.size[kKey] > 0 && (params.cache ? params.cache.pages : params.key_tokens()) > 0;
  plan.kernel = has_keys ? device.half_kernel : Kernel::kSm80;
  if (plan.kernel == Kernel::kSm90) {
    if (has_plain_variant(shape)) plan.variant = choose_variant(params, true);
    plan.tile = shape.sm90;
    plan.resident_blocks = device.multiprocessors;
  } else {
    const int64_t rows = params.size[kHead] / params.key_heads * params.size[kQuery];
    if (has_plain_variant(shape) && rows > shape.rows[1]) plan.variant = choose_variant(params);
    plan.tile = {shape.rows[static_cast<int>(plan.variant)], kChunkedTileKeys};
    plan.resident_blocks = resident_blocks(device, plan);
  }
  plan.packed_heads = choose_packed_heads(params, plan.tile.rows);
  plan.chunk_keys = params.batch_invariant ? kInvariantChunkKeys : kShortestChunkKeys;
  plan.item_rows = smaller<int64_t>(plan.tile_queries(), params.size[kQuery]) * plan.packed_heads;
  plan_order(params, plan);
}

constexpr int64_t choose_most_extra_items(const ChunkedParams& params, const ChunkedPlan& plan) {
  constexpr int64_t kForEachBlock = 16;
  constexpr int64_t kMostBytes = 32 << 20;
  const int64_t items = plan.order.items();
  const bool is_even = !params.cache && !params.ragged();
  if (plan.item_rows == 0 || (is_even && items >= 4 * plan.resident_blocks)) return 0;
  const int64_t most = smaller(kForEachBlock * plan.resident_blocks,
                               kMostBytes / (plan.item_rows * params.value_size * 4));
  const int64_t chunks = ceil_div(params.size[kKey], plan.chunk_keys);
  return clamped<int64_t>(smaller(items, most) * (chunks - 1), 0, most);
}

constexpr ChunkedPlan make_chunked_plan(const ChunkedParams& params, const Device& device) {
  ChunkedPlan plan;
  plan.tile = kGenericTile;  // a call with no queries may still append
  if (params.size[kBatch] == 0) return plan;
  if (params.cache) plan.refusal_bytes = aligned(params.size[kBatch]);
  if (params.out_rows() == 0) return plan;
  if (size_of(params.type) > 2) {
    // That kernel never splits keys, and its tiles are always the same.
    static_cast<Plan&>(plan) = make_generic_plan(params, true);
    return plan;
  }
  plan.starts_early = device.runs_hopper_code();
  plan_chunked_tiles(params, device, plan);
  plan.most_extra_items = choose_most_extra_items(params, plan);
  plan.blocks = plan.order.items() + plan.most_extra_items;

  plan_mask_summary(params, plan);
  const int64_t extra_rows = plan.most_extra_items * plan.item_rows;
  int64_t rows = params.out_rows() + extra_rows;
  if (plan.kernel == Kernel::kSm90) {
    if (plan.blocks > plan.resident_blocks) plan.workspace.counter = aligned(sizeof(uint32_t));
    plan.blocks = smaller(plan.blocks, plan.resident_blocks);
    rows = 2 * extra_rows;  // see first_split_place()
    const ChunkedShape& shape = kChunkedShapes[plan.head_shape];
    if (params.batch_invariant && parks_sums_in_workspace(shape))
      plan.parked_bytes = plan.blocks * plan.tile.rows * shape.value_size * sizeof(float);
  }
  plan.workspace.split_sums = aligned(rows * sizeof(WeightSum<float>));
  plan.workspace.split_values = aligned(rows * params.value_size * sizeof(float));
  if (plan.most_extra_items > 0)
    plan.schedule_bytes = aligned((params.size[kBatch] + 2) * sizeof(uint32_t));
  return plan;
}

}  // namespace warpmax::attention
