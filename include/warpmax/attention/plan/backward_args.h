// A backward call's parameters, with what the host works out for its kernels.
#pragma once

#include "warpmax/attention/plan/backward.h"
#include "warpmax/attention/schedule/work.h"

namespace warpmax::attention {

struct BackwardArgs : KernelArgs {
  Gradients grad;
  TileOrder key_order;
  Divisor step_splits;  // see BackwardPlan, as for the next two
  Divisor split_steps;
  int run_sequences = 1;
  uint32_t plane_query_tiles = 0;
  uint32_t plane_key_tiles = 0;
  uint32_t rows_per_head = 0;
  uint32_t rows_per_batch = 0;      // 0 if ragged
  bool adds_bias_gradient = false;  // else a kernel of its own does, in a fixed order
  bool has_dbias_writer =
      false;  // for that; it reads dS as the products do, so not with a transform

  char* short_terms = nullptr;
  char* row_terms = nullptr;
  float* dq_accumulator = nullptr;
  int* dq_flags = nullptr;
  DqTile* dq_tiles = nullptr;  // if converts_dq_early
  View partial_dk;             // fp32, with rows of the kernel's head size; see partial_batch()
  View partial_dv;
  char* partial_dbias = nullptr;
  int* shown_before = nullptr;  // laid out as the mask summary; see link_shown_tiles_kernel()
  View query_bounds;            // optional, [batch, key head, key tile]
  // Set if a ragged batch's offsets fall somewhere. Its sequences then overlap, and a tile could
  // wait forever for its predecessor.
  int* offsets_fall = nullptr;
  bool orders_dq = false;          // else key tiles add to dQ in any order
  bool first_stores_dq = false;    // else dQ's accumulator starts as zeros
  bool converts_dq_early = false;  // see BackwardPlan, as for the next
  bool has_fp64_dq = false;

  // Hopper's loop for dropout saves an instruction per score by leaving keep_scale out of dS. It
  // then joins the scale of dQ and dK.
  Real kept_scale;  // what is left of keep_scale
  Real dot_scale;
  Real dq_dk_scale;

  constexpr void move_to_dq_dk(double factor) {
    kept_scale = Real(dropout.keep_scale.as<double>() / factor);
    dot_scale = Real(1 / factor);
    dq_dk_scale = Real(scale.as<double>() * factor);
  }

  WARPMAX_INLINE float dkv_scale(bool of_keys) const {
    return (of_keys ? dq_dk_scale : dropout.keep_scale).as<float>();
  }

  WARPMAX_INLINE int partial_batch(int split, int batch) const {
    return ragged() ? split : split * static_cast<int>(size[kBatch]) + batch;
  }

  // Where a query tile is in the dq_flags.
  WARPMAX_INLINE uint32_t slot(const Work& work) const {
    if (!ragged())
      return (work.batch * static_cast<uint32_t>(size[kHead]) + work.head) * plane_query_tiles +
             work.tile;
    return work.head * plane_query_tiles +
           first_tile(work.queries.start, tile_queries, work.batch) + work.tile;
  }

  WARPMAX_INLINE TileRows rows_of(const Work& work) const {
    return {work.batch * rows_per_batch + work.head * rows_per_head + work.queries.start +
                work.first_query,
            work.last_query + 1 - work.first_query};
  }

  // These three give a query tile's first.
  template <class Acc>
  WARPMAX_INLINE ShortTerms<Acc>* short_terms_of(TileRows rows) const {
    return reinterpret_cast<ShortTerms<Acc>*>(short_terms) + 2 * int64_t{rows.first};
  }

  template <class Acc>
  WARPMAX_INLINE RowTerms<Acc>* terms_of(TileRows rows) const {
    return reinterpret_cast<RowTerms<Acc>*>(row_terms) + rows.first;
  }

  // `size` is the kernel's head size.
  WARPMAX_INLINE float* dq_of(TileRows rows, int size) const {
    return dq_accumulator + int64_t{rows.first} * size;
  }

  WARPMAX_INLINE int* dq_flags_of(uint32_t slot) const {
    return dq_flags + int64_t{slot} * kDqFlagsPerTile;
  }
};

// Scores must be rounded as in the forward pass, where fp32 has no kernel for short sequences.
constexpr Plan as_scored(const Params& params, Plan plan) {
  if (params.type == DType::kFloat32 && plan.kernel == Kernel::kShort) plan.kernel = Kernel::kFp32;
  return plan;
}

inline BackwardArgs make_backward_args(const Params& params, const Gradients& grad,
                                       const BackwardPlan& plan, char* workspace) {
  BackwardArgs args{make_kernel_args(params, as_scored(params, plan), workspace + plan.row_terms),
                    grad, TileOrder(plan.key_order), Divisor(plan.step_splits),
                    Divisor(plan.split_steps)};
  args.run_sequences = static_cast<int>(plan.run_sequences);
  args.plane_query_tiles = plan.order.tiles;
  args.plane_key_tiles = plan.key_order.tiles;
  args.rows_per_head = params.out_tokens();
  args.rows_per_batch = params.ragged() ? 0 : params.size[kHead] * params.out_tokens();
  args.adds_bias_gradient = grad.bias && plan.dbias_splits == 0;
  args.has_dbias_writer =
      args.adds_bias_gradient && plan.kernel == Kernel::kSm90 && !params.active().transform;
  args.short_terms = workspace;
  const bool wide = params.type == DType::kFloat64;
  args.row_terms = workspace + 2 * params.out_rows() *
                                   (wide ? sizeof(ShortTerms<double>) : sizeof(ShortTerms<float>));
  const double keep_scale = params.dropout.keep_scale.as<double>();
  const bool moves = plan.kernel == Kernel::kSm90 && !params.bias && keep_scale != 0;
  args.move_to_dq_dk(moves ? keep_scale : 1);
  Carver parts{workspace + plan.row_terms + plan.workspace.bytes()};
  args.dq_flags = parts.take<int>(plan.dq_flags);
  args.dq_tiles = parts.take<DqTile>(plan.dq_tiles);
  args.dq_accumulator = parts.take<float>(plan.dq_accumulator);
  const int64_t row_bytes = plan.head_size() * sizeof(float);
  const int64_t head_bytes = params.key_tokens() * row_bytes;
  const Strides strides{{params.key_heads * head_bytes, head_bytes, row_bytes, sizeof(float)}};
  args.partial_dk = {parts.take<char>(plan.partial_dkv / 2), strides};
  args.partial_dv = {parts.take<char>(plan.partial_dkv / 2), strides};
  args.partial_dbias = parts.take<char>(plan.partial_dbias);
  args.shown_before = parts.take<int>(plan.shown_before);
  const int64_t plane_bytes = plan.key_order.tiles * kQueryBoundsBytes;
  const int64_t heads = plan.bounded_heads(params);
  args.query_bounds = {parts.take<char>(plan.query_bounds),
                       {{plan.summary.size[kBatch] > 1 ? heads * plane_bytes : 0,
                         heads > 1 ? plane_bytes : 0, kQueryBoundsBytes}}};
  if (args.dq_flags == nullptr) return args;
  args.orders_dq = grad.deterministic;
  args.converts_dq_early = plan.converts_dq_early;
  args.has_fp64_dq = plan.has_fp64_dq;
  args.offsets_fall = args.dq_flags_of(plan.order.items());
  args.first_stores_dq = plan.kernel == Kernel::kSm90 && has_dq_writers(plan.head_size());
  return args;
}

}  // namespace warpmax::attention
