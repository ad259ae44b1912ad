// The launch plan: which kernel a call gets, and how many threads share a row. All tuning is here.
#pragma once

#include "warpmax/softmax/plan/row_order.h"
#include "warpmax/softmax/plan/row_split.h"

namespace warpmax::softmax {

enum class Pass : uint8_t {
  kForward,
  kBackwardFromY,
  kBackwardFromX,
};

// What a kernel is compiled for. Every variant serves causal, windows, sinks and dropout. All but
// the general one need a positive scale, one element type, and x, y and their gradients aligned
// alike.
enum class Variant : uint8_t {
  kPlain = 0,
  kHide = 1,
  kBias = 2,
  kRagged = 4,    // rows have edges, or `hide` or the bias is aligned otherwise than x
  kGeneral = 15,  // anything, decided at run time
};

constexpr Variant operator|(Variant a, Variant b) {
  return static_cast<Variant>(static_cast<uint8_t>(a) | static_cast<uint8_t>(b));
}

constexpr bool has(Variant variant, Variant feature) { return (variant | feature) == variant; }

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxBlockThreads = 512;
inline constexpr int kPortableClusterBlocks = 8;
inline constexpr int kMaxClusterBlocks = 16;

// Keys per vector: 16 bytes of the wider type, but no fewer than fill a word of `hide`.
constexpr int vector_width(int y_element_size) { return larger(4, 16 / y_element_size); }

// The compile-time part of a plan.
struct Shape {
  int lanes = 0;      // of a warp, per row; 0: whole blocks
  int vectors = 0;    // per thread
  int registers = 0;  // per thread, at most, on sm_90
  bool streams = false;

  constexpr bool operator==(const Shape&) const = default;
};

// A row gets the first warp shape that holds it. A longer one gets the first block shape, or the
// second if that leaves clearly fewer threads idle; one too long for a block gets the cluster shape
// if there is one. Unused entries have no vectors.
struct Tuning {
  Shape warp[10];
  Shape block[2];
  Shape cluster;

  static constexpr int kEntries = 13;
  constexpr Shape entry(int index) const {
    if (index < 10) return warp[index];
    return index < 12 ? block[index - 10] : cluster;
  }
};

// Threads of a block, at most, until its cluster is full.
inline constexpr int kWarpShapeThreads = 64;
inline constexpr int kBlockShapeThreads = 256;
inline constexpr int kClusterShapeThreads = 128;

// Registers for a thread of 2, 3, 4, 6 and 8 vectors; 0: no such shape. ptxas takes what it is
// given, so these are the fewest that do not spill on sm_90.
struct Registers {
  int two, three, four, six = 0, eight = 0;
  int more_for_edges = 0;  // where few lanes share a row, so each has more edge keys
};

// Shapes step through the row length by half a power of two, so that at least two thirds of a
// thread's vectors are in use.
constexpr Tuning half_steps(Registers r) {
  const int more = r.more_for_edges;
  Tuning tuned{{{4, 2, r.two + more},
                {4, 3, r.three + more},
                {4, 4, r.four + more},
                {8, 3, r.three},
                {8, 4, r.four + more / 2},
                {16, 3, r.three},
                {16, 4, r.four},
                {32, 3, r.three},
                {32, 4, r.four}},
               {{0, 4, r.four}, {0, 3, r.three}},
               {}};
  if (r.six != 0) tuned.warp[9] = {32, 6, r.six};
  if (r.eight != 0) tuned.cluster = {0, 8, r.eight};
  return tuned;
}

constexpr Tuning tuning(Pass pass, Variant variant, int width) {
  if (variant == Variant::kGeneral) {
    const int vectors = 16 / width;
    const int registers = pass == Pass::kForward && width == 8 ? 96 : 128;
    return {{{8, vectors, registers}, {32, vectors, registers}}, {{0, vectors, registers}}, {}};
  }
  const bool ragged = has(variant, Variant::kRagged);
  const bool hide = has(variant, Variant::kHide);
  const bool bias = has(variant, Variant::kBias);
  if (pass == Pass::kBackwardFromY) return half_steps({48, 56, 64, 0, 0, ragged ? 16 : 0});
  if (pass == Pass::kBackwardFromX) {
    if (!ragged) return half_steps({64, 80, 96});
    return hide && bias ? half_steps({96, 128, 128}) : half_steps({80, 96, 112, 0, 0, 16});
  }
  if (hide && bias) return half_steps({64, 96, 96, 0, 0, 16});
  if (!ragged) return half_steps({48, 56, 64, bias ? 0 : 80, bias ? 0 : 96});
  if (bias) return half_steps({56, 64, 72, 0, 0, 16});
  return hide ? half_steps({48, 64, 72, 96, 112, 16}) : half_steps({48, 56, 64, 80, 96, 16});
}

inline constexpr Shape kStreamingShape{0, 2, 128, true};

struct Plan {
  Variant variant;
  Shape shape;
  int block_threads;
  int cluster_blocks = 1;

  // Vectors of a row that are in registers at once.
  constexpr int64_t capacity() const {
    return int64_t{shape.vectors} *
           (shape.lanes != 0 ? shape.lanes : block_threads * cluster_blocks);
  }

  constexpr int64_t blocks(int64_t row_slots) const {
    return shape.lanes == 0 ? row_slots * cluster_blocks
                            : ceil_div(row_slots, block_threads / shape.lanes);
  }
};

// The fewest blocks of up to `block_threads` that hold `vectors`; larger ones in a full cluster.
constexpr Plan block_plan(Variant variant, Shape shape, int64_t vectors, int block_threads,
                          int max_cluster_blocks) {
  const int64_t warps = ceil_div(vectors, int64_t{shape.vectors} * kWarpSize);
  const int64_t blocks =
      smaller<int64_t>(ceil_div(warps * kWarpSize, block_threads), max_cluster_blocks);
  const int64_t threads = smaller<int64_t>(ceil_div(warps, blocks) * kWarpSize, kMaxBlockThreads);
  return {variant, shape, static_cast<int>(threads), static_cast<int>(blocks)};
}

constexpr Plan best_block_plan(Variant variant, const Tuning& tuned, int64_t vectors,
                               int max_cluster_blocks) {
  const auto plan = [&](Shape shape, int threads) {
    return block_plan(variant, shape, vectors, threads, max_cluster_blocks);
  };
  // Idle threads keep registers from rows whose loads could be in flight.
  const auto tighter = [&](Plan first, Plan second) {
    return second.capacity() >= vectors && second.capacity() * 10 < first.capacity() * 9 ? second
                                                                                         : first;
  };
  if (tuned.cluster.vectors != 0 &&
      vectors > int64_t{tuned.block[0].vectors} * kBlockShapeThreads) {
    return tighter(plan(tuned.cluster, kClusterShapeThreads),
                   plan(tuned.cluster, kClusterShapeThreads + kWarpSize));
  }
  const Plan first = plan(tuned.block[0], kBlockShapeThreads);
  return tuned.block[1].vectors == 0 ? first
                                     : tighter(first, plan(tuned.block[1], kBlockShapeThreads));
}

// `max_cluster_blocks` is 1 on a GPU without clusters.
constexpr Plan make_plan(Pass pass, Variant variant, DType y_type, int64_t keys,
                         int max_cluster_blocks) {
  const int width = vector_width(size_of(y_type));
  const int64_t vectors = larger<int64_t>(keys / width, 1);

  // fp64 is not tuned: it streams rows of every length.
  if (y_type != DType::kFloat64) {
    const Tuning tuned = tuning(pass, variant, width);
    for (const Shape& shape : tuned.warp) {
      const Plan plan{variant, shape, kWarpShapeThreads};
      if (plan.capacity() >= vectors) return plan;
    }
    const Plan best = best_block_plan(variant, tuned, vectors, max_cluster_blocks);
    if (best.capacity() >= vectors) return best;
  }
  return block_plan(Variant::kGeneral, kStreamingShape, vectors, kMaxBlockThreads,
                    smaller(max_cluster_blocks, kPortableClusterBlocks));
}

}  // namespace warpmax::softmax
