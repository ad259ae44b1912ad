// One item of the backward pass: a tile of one key head's keys, against the queries that see them.
#pragma once

#include "warpmax/attention/backward/plan.h"
#include "warpmax/attention/work.h"

namespace warpmax::attention {

// A query tile's rows, among those of the whole call.
struct TileRows {
  uint32_t first = 0;
  int count = 0;
};

struct BackwardArgs : KernelArgs {
  Gradients grad;
  TileOrder key_order;
  uint32_t plane_query_tiles = 0;
  uint32_t plane_key_tiles = 0;
  uint32_t rows_per_head = 0;
  uint32_t rows_per_batch = 0;      // 0 if ragged
  bool adds_bias_gradient = false;  // else a kernel of its own does, in a fixed order

  char* short_terms = nullptr;
  char* row_terms = nullptr;
  float* query_sums = nullptr;
  int* turns = nullptr;
  // Set if a ragged batch's offsets fall somewhere. Its sequences then overlap, and a tile could
  // wait forever for its turn.
  int* offsets_fall = nullptr;
  bool takes_turns = false;          // else the sums are added in any order
  bool first_replaces_sums = false;  // else they start as zeros
  bool rounds_early = false;         // see BackwardPlan

  // Hopper's loop for dropout saves an instruction per score by leaving keep_scale out of the
  // scores' gradients. It then joins the scale of the sums for q and k.
  Real kept_scale;  // what is left of keep_scale
  Real dot_scale;
  Real sums_scale;

  constexpr void move_to_sums(double factor) {
    kept_scale = Real(dropout.keep_scale.as<double>() / factor);
    dot_scale = Real(1 / factor);
    sums_scale = Real(scale.as<double>() * factor);
  }

  // Where a query tile is in the turns.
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
  WARPMAX_INLINE ShortTerms<Acc>* short_terms_of(const Work& work) const {
    return reinterpret_cast<ShortTerms<Acc>*>(short_terms) +
           (2 * int64_t{rows_of(work).first} - work.first_query);
  }

  template <class Acc>
  WARPMAX_INLINE RowTerms<Acc>* terms_of(const Work& work) const {
    return reinterpret_cast<RowTerms<Acc>*>(row_terms) + rows_of(work).first;
  }

  // `size` is the kernel's head size.
  WARPMAX_INLINE float* sums_of(TileRows rows, int size) const {
    return query_sums + int64_t{rows.first} * size;
  }

  WARPMAX_INLINE int* turns_of(uint32_t slot) const {
    return turns + int64_t{slot} * kTurnsPerTile;
  }
};

inline BackwardArgs make_backward_args(const Params& params, const Gradients& grad,
                                       const BackwardPlan& plan, char* workspace) {
  BackwardArgs args{make_kernel_args(params, plan, workspace + plan.row_terms), grad,
                    TileOrder(plan.key_order)};
  args.plane_query_tiles = plan.order.tiles;
  args.plane_key_tiles = plan.key_order.tiles;
  args.rows_per_head = params.out_tokens();
  args.rows_per_batch = params.ragged() ? 0 : params.size[kHead] * params.out_tokens();
  args.adds_bias_gradient = grad.bias && !grad.deterministic && plan.kernel != Kernel::kSimple;
  args.short_terms = workspace;
  const bool wide = params.type == DType::kFloat64;
  args.row_terms = workspace + 2 * params.out_rows() *
                                   (wide ? sizeof(ShortTerms<double>) : sizeof(ShortTerms<float>));
  const double keep_scale = params.dropout.keep_scale.as<double>();
  const bool moves = plan.kernel == Kernel::kSm90 && !params.bias && keep_scale != 0;
  args.move_to_sums(moves ? keep_scale : 1);
  if (plan.kernel == Kernel::kSimple) return args;
  workspace += plan.row_terms + plan.workspace.bytes();
  args.turns = reinterpret_cast<int*>(workspace);
  args.takes_turns = grad.deterministic;
  args.rounds_early = plan.rounds_early;
  args.offsets_fall = args.turns_of(plan.order.items());
  args.query_sums = reinterpret_cast<float*>(workspace + plan.turns);
  args.first_replaces_sums = plan.kernel == Kernel::kSm90 &&
                             blocks_sharing_keys(kBackwardShapes[plan.head_shape].size) == 1;
  return args;
}

struct KeyWork {
  Work work;  // the sequence and the key head
  int key;    // the first
  KeyRange<int> query_tiles;

  // The tiles of `rows` queries that the band shows some of `keys` keys from `first` on.
  WARPMAX_INLINE KeyRange<int> seeing(int first, int keys, int rows) const {
    const int last = smaller(first + keys, work.keys.length) - 1;
    const int begin = larger(first - work.band.end + 1, 0);
    const int end = smaller(last - work.band.begin + 1, work.queries.length);
    return begin < end ? KeyRange<int>{begin / rows, (end - 1) / rows + 1} : KeyRange<int>{};
  }
};

// A sequence's key tiles come in rising order. Under a causal mask that is the longest first, and a
// tile that waits for its turn only ever waits for an earlier item.
WARPMAX_INLINE bool find_key_work(const BackwardArgs& args, uint32_t item, KeyWork& found) {
  TileIndex index = args.key_order[item];
  index.tile = args.plane_key_tiles - 1 - index.tile;
  if (args.ragged()) find_sequence(args.packed_keys, args.tile_keys, args.size[kBatch], index);
  start_sequence(args, index.batch, found.work);
  const int keys = args.tile_keys.value();
  if (int64_t{index.tile} * keys >= found.work.keys.length) return false;
  found.work.key_head = index.head;
  found.key = index.tile * keys;
  found.query_tiles = found.seeing(found.key, keys, args.tile_queries.value());
  return true;
}

}  // namespace warpmax::attention
