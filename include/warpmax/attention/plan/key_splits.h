// How the forward pass cuts up the keys of a call whose tiles of queries would not fill the GPU.
#pragma once

#include "warpmax/attention/plan/plan.h"
#include "warpmax/attention/plan/splits.h"

namespace warpmax::attention {

// The most keys that a tile of queries sees.
constexpr int64_t keys_in_band(const Params& params, int tile_queries) {
  const int64_t keys = params.size[kKey];
  const int64_t band = smaller(params.window.left, keys) + smaller(params.window.right, keys);
  return smaller(keys, band + tile_queries);
}

// A mask may hide nothing, so it does not count. The band counts only for Hopper's kernel, to whose
// times the estimate of uneven items is fitted.
constexpr Workload dense_workload(const Params& params, const Plan& plan, int64_t blocks) {
  const int tile_queries = plan.tile_queries();
  const int64_t keys = params.size[kKey];
  const int64_t longest = ceil_div(keys_in_band(params, tile_queries), plan.tile.keys);
  Workload load{plan.order.items(), longest, static_cast<double>(longest), blocks};
  if (plan.kernel != Kernel::kSm90 || !params.window.bounded()) return load;
  const Band band = Band::make(params.size[kQuery], keys, params.window);
  load.mean = mean_steps(plan.order.tiles * tile_queries, tile_queries, [&](int64_t query) {
    const int64_t begin = larger<int64_t>(query + band.begin, 0);
    const int64_t end = smaller(query + tile_queries - 1 + band.end, keys);
    return ceil_div(larger<int64_t>(end - begin, 1), plan.tile.keys);
  });
  return load;
}

// Hopper's steps are quick enough for the sums of a split to count. To write those of a full tile
// and to read them again takes as long as the products with 384 keys.
constexpr SplitCosts dense_split_costs(const Params& params, const Plan& plan) {
  constexpr double kKeysOfEqualTime = 384;
  SplitCosts costs = kForwardSplitCosts;
  if (plan.kernel != Kernel::kSm90) return costs;
  const double filled = static_cast<double>(params.out_rows()) /
                        static_cast<double>(plan.order.items() * plan.tile.rows);
  const double values = 2.0 * params.value_size / (params.head_size + params.value_size);
  costs.partial = filled * values * kKeysOfEqualTime / plan.tile.keys;
  return costs;
}

constexpr int64_t choose_dense_split_steps(const Workload& load, const SplitCosts& costs) {
  return choose_split_steps(load, costs, costs.most_items * load.resident_blocks / load.items);
}

constexpr void split_dense_keys(const Params& params, int64_t blocks, Plan& plan) {
  const Workload load = dense_workload(params, plan, blocks);
  const int64_t steps = choose_dense_split_steps(load, dense_split_costs(params, plan));
  if (steps == load.longest) return;
  plan.chunk_keys = steps * plan.tile.keys;
  // A window may start anywhere in a chunk.
  plan.order.splits =
      smaller(ceil_div(load.longest, steps) + 1, ceil_div(params.size[kKey], plan.chunk_keys));
}

// A ragged batch's items then follow the chunks of each sequence's own keys.
constexpr void split_ragged_keys(const Params& params, int64_t blocks, Plan& plan) {
  constexpr int64_t kMostItems = 32;  // for each block; many may be empty
  constexpr int64_t kMostBytes = 128 << 20;
  const int64_t batches = params.size[kBatch];
  const int64_t query_tiles = ceil_div(params.size[kQuery], plan.tile_queries());
  const int64_t longest = ceil_div(params.size[kKey], plan.tile.keys);
  const int64_t all_tiles = ceil_div(params.key_tokens(), plan.tile.keys);
  const int64_t items = plan.order.heads * query_tiles * batches;
  if (items == 0 || items > kMostItems * blocks) return;
  if (params.out_rows() > INT32_MAX) return;  // the combining kernel numbers its warps in 32 bits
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

}  // namespace warpmax::attention
