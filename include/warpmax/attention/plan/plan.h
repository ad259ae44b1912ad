// What a launch plan says, in either pass: which kernel a call takes, how its work is cut up, and
// the workspace it needs.
#pragma once

#include "warpmax/attention/plan/masks.h"
#include "warpmax/attention/plan/tile_shapes.h"
#include "warpmax/attention/schedule/tile_order.h"
#include "warpmax/mma/fragment.h"

namespace warpmax::attention {

inline constexpr int64_t kOneChunk = 2 * kMaxLength;
inline constexpr int64_t kSectionBytes = 24 << 20;  // of L2, for the planes in use at once
inline constexpr int64_t kSectionPlanes = 24;       // more would not even out the work further

struct Device {
  Kernel half_kernel = Kernel::kSm80;  // what fp16 and bf16 take
  int multiprocessors = 1;             // those that persistent kernels may fill
  bool leaves_some_free = false;

  // Only then may a kernel start early. Code for an older GPU has no wait for the kernel before.
  constexpr bool runs_hopper_code() const { return half_kernel == Kernel::kSm90; }
};

// Byte counts. The parts lie in this order.
struct Workspace {
  int64_t counter = 0;       // the next item of a persistent grid
  int64_t mask_summary = 0;  // see SummaryShape
  int64_t split_sums = 0;    // WeightSum<float> per split and row
  int64_t split_values = 0;  // fp32 per split, row and feature

  constexpr int64_t bytes() const { return counter + mask_summary + split_sums + split_values; }
};

// How an item's number leads to its sequence.
enum class Numbering : uint8_t {
  kBySequence,   // each has as many items
  kByQueryTile,  // the tiles run through a ragged batch's queries; see first_tile()
  kByKeyChunk,   // the splits run through its keys in the same way
};

struct Plan {
  Kernel kernel = Kernel::kGeneric;
  Variant variant = Variant::kGeneral;
  int head_shape = 0;
  TileShape tile{};
  int packed_heads = 1;  // query heads of one key head that share a tile
  TileOrder::Sizes order;
  Numbering numbering = Numbering::kBySequence;
  int64_t chunk_keys = kOneChunk;  // of a split; whole tiles
  int64_t blocks = 0;
  bool starts_early = false;  // see Device::runs_hopper_code()
  SummaryShape summary;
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
  const bool plain = !changes_scores(params) && (takes_mask || !params.has_mask()) &&
                     params.dropout.seed == nullptr;
  return plain ? Variant::kPlain : Variant::kGeneral;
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
    const bool uneven = params.window.bounded() || params.has_mask();
    order.section_planes = sharing * (uneven ? larger<int64_t>(fitting, 1) : 1);
  }
  return order;
}

constexpr void plan_order(const Params& params, Plan& plan) {
  plan.order = choose_order(params, plan);
  plan.numbering = params.ragged() ? Numbering::kByQueryTile : Numbering::kBySequence;
}

constexpr int64_t aligned(int64_t bytes) { return ceil_div(bytes, 256) * 256; }

// As many as keep the GPU busy in a forward pass.
constexpr int64_t resident_blocks(const Device& device, const Plan& plan) {
  const int64_t count = device.multiprocessors;
  if (plan.kernel == Kernel::kSm90)
    return count * blocks_side_by_side(kHeadShapes[plan.head_shape].head_size, plan.tile.keys);
  return count * (plan.kernel == Kernel::kSm80 || plan.kernel == Kernel::kFp32 ? 2 : 1);
}

constexpr void plan_mask_summary(const Params& params, Plan& plan) {
  plan.summary = choose_summary(params, plan.packed_heads, plan.tile_queries(), plan.tile.keys);
  plan.workspace.mask_summary = aligned(plan.summary.bytes());
}

// The half types' kernels require the same of their callers.
constexpr bool suits_fp32_kernels(const Params& params, std::initializer_list<View> more = {}) {
  bool suits = params.type == DType::kFloat32 && (params.head_size | params.value_size) % 8 == 0 &&
               shape_for(kFp32Shapes, params.head_size, params.value_size) < kFp32ShapeCount;
  for (const View& view : {params.q, params.k, params.v, params.out})
    suits &= !view || view.has_vector_rows(4);
  for (const View& view : more) suits &= !view || view.has_vector_rows(4);
  return suits;
}

constexpr bool has_short_sequences(const Params& params) {
  return params.size[kKey] > 0 && larger(params.size[kQuery], params.size[kKey]) <= kShortTokens &&
         shape_for(kShortShapes, params.head_size, params.value_size) < kShortShapeCount;
}

// What both passes of such a call share. Each head of each sequence is an item, even in a ragged
// batch.
constexpr void plan_short_tiles(const Params& params, Plan& plan) {
  const int tokens = clamped(1 << ceil_log2(larger(params.size[kQuery], params.size[kKey])),
                             kWarpRows, kShortTokens);
  plan.kernel = Kernel::kShort;
  plan.head_shape = shape_for(kShortShapes, params.head_size, params.value_size);
  plan.tile = {tokens, tokens};
  plan.order = {params.size[kBatch], params.size[kHead]};
}

}  // namespace warpmax::attention
