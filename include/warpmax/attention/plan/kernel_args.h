// A call's parameters, with what the host works out for its kernels.
#pragma once

#include "warpmax/attention/plan/forward.h"

namespace warpmax::attention {

// The bits of a tile's byte in the mask summary.
inline constexpr uint8_t kShowsSome = 1;
inline constexpr uint8_t kHidesSome = 2;
inline constexpr uint8_t kIsFaint = 4;  // see mask/additive.cuh

struct KernelArgs : Params {
  TileOrder order;
  Divisor packed_heads;
  Divisor tile_queries;
  Divisor tile_keys;
  Divisor heads_per_key_head;
  Divisor chunk_keys;
  Numbering numbering = Numbering::kBySequence;
  int window_left = 0;  // both in 32 bits, which spares registers
  int window_right = 0;

  // Scores stay unscaled for as long as they can: times `score_unit`, they are the true ones.
  bool scales_first = false;
  Real score_unit;
  Real score_unit_log2;
  float headroom = 0;  // how far a score may pass its row's maximum before that is updated
  float headroom_above = -INFINITY;  // and what that maximum must pass to have any
  bool is_masked = false;            // has_mask(), in one load
  bool summary_has_spans = false;
  bool hide_has_vectors = false;
  bool bias_has_vectors = false;

  uint32_t* counter = nullptr;             // null: the schedule is static
  View mask_summary;                       // optional, [batch, head, query tile, cell]
  WeightSum<float>* split_sums = nullptr;  // null: not split
  float* split_values = nullptr;

  // The index into the two above, of a row in its sequence. `split` counts the whole call's.
  WARPMAX_INLINE constexpr int64_t split_row(int64_t split, RowIndex<int> row) const {
    return (split * size[kHead] + row.head) * size[kQuery] + row.query;
  }
};

// Hands out a workspace part by part. One of no bytes is null.
struct Carver {
  char* rest;

  template <class T>
  T* take(int64_t bytes) {
    return bytes == 0 ? nullptr : reinterpret_cast<T*>((rest += bytes) - bytes);
  }
};

// Whether a row's largest score is kept apart from its running maximum, which may then lag behind.
// Splits pass on only their maxima.
constexpr bool tracks_largest(const Plan& plan) {
  return plan.kernel == Kernel::kSm90 && plan.chunk_keys == kOneChunk;
}

inline KernelArgs make_kernel_args(const Params& params, const Plan& plan, char* workspace) {
  KernelArgs args{params};
  args.order = TileOrder(plan.order);
  args.packed_heads = Divisor(plan.packed_heads);
  args.tile_queries = Divisor(plan.tile_queries());
  args.tile_keys = Divisor(plan.tile.keys);
  args.heads_per_key_head = Divisor(params.size[kHead] / params.key_heads);
  args.chunk_keys = Divisor(plan.chunk_keys);
  args.numbering = plan.numbering;
  args.window_left = static_cast<int>(smaller<int64_t>(params.window.left, INT32_MAX));
  args.window_right = static_cast<int>(smaller<int64_t>(params.window.right, INT32_MAX));

  constexpr double kHeadroomLog2 = 6;  // at most doubled by rounding, and 2^12 fits fp16
  args.scales_first = !has_foldable_scale(params) || plan.kernel == Kernel::kGeneric ||
                      plan.kernel == Kernel::kFp32;
  const double unit = args.scales_first || changes_scores(params) ? 1 : params.scale.as<double>();
  args.score_unit = Real(unit);
  args.score_unit_log2 = Real(unit * M_LOG2E);
  if (!params.row_maxima || tracks_largest(plan))
    args.headroom = static_cast<float>(kHeadroomLog2 / (unit * M_LOG2E));
  if (params.row_maxima) args.headroom_above = 0;
  args.is_masked = params.has_mask();
  args.summary_has_spans = plan.summary.has_spans;
  args.hide_has_vectors = params.hide.has_vector_rows(1);
  args.bias_has_vectors = params.bias.has_vector_rows(size_of(params.bias_type));

  Carver parts{workspace};
  args.counter = parts.take<uint32_t>(plan.workspace.counter);
  args.mask_summary.data = parts.take<char>(plan.workspace.mask_summary);
  args.split_sums = parts.take<WeightSum<float>>(plan.workspace.split_sums);
  args.split_values = parts.take<float>(plan.workspace.split_values);
  if (plan.summary.has_spans) args.mask_summary.data += kSpanBytes;
  int64_t stride = plan.summary.row_bytes();
  for (const Axis axis : {kQuery, kHead, kBatch}) {
    args.mask_summary.strides.along[axis] = plan.summary.size[axis] > 1 ? stride : 0;
    stride *= plan.summary.size[axis];
  }
  return args;
}

}  // namespace warpmax::attention
