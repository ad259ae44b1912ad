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
  kHideOrBias = 3,  // neither, either or both, decided at run time
  kGeneral = 7,     // anything, decided at run time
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
  int lanes = 0;      // of a warp, per row; 0: whole warps
  int vectors = 0;    // per thread, at most
  int registers = 0;  // per thread, at most, on sm_90
  bool streams = false;

  constexpr bool operator==(const Shape&) const = default;
};

// A tuned shape also works with a quarter of its vectors left out. So capacities step by half a
// power of two, and at least two thirds of what a thread computes is in the row.
WARPMAX_INLINE constexpr int least_vectors(int vectors) { return vectors - vectors / 4; }

// A row gets the first shape of a few lanes that holds it, then one warp, then more. Unused entries
// have no vectors.
struct Tuning {
  Shape lanes[4];
  Shape warps;
  Shape long_rows;  // twice the vectors, so that fewer warps exchange their sums

  static constexpr int kEntries = 6;
  constexpr Shape entry(int index) const {
    if (index < 4) return lanes[index];
    return index == 4 ? warps : long_rows;
  }
};

// Threads of a block, at most, until its cluster is full.
inline constexpr int kWarpShapeThreads = 64;
inline constexpr int kBlockShapeThreads = 256;
inline constexpr int kClusterShapeThreads = 128;

// Registers for a thread of 2, 4 and 8 vectors; 0: no such shape. ptxas takes what it is given, so
// these are the fewest that do not spill on sm_90. Fewer lanes have more edge keys each.
constexpr Tuning with_registers(int two, int four, int eight = 0) {
  return {
      {{4, 2, two}, {4, 4, smaller(four + 16, 128)}, {8, 4, smaller(four + 8, 128)}, {16, 4, four}},
      {0, 4, four},
      {0, eight != 0 ? 8 : 0, eight}};
}

constexpr Tuning tuning(Pass pass, Variant variant, int width) {
  if (variant == Variant::kGeneral) {
    const int vectors = 16 / width;
    const int registers = pass == Pass::kForward && width == 8 ? 96 : 128;
    return {{{8, vectors, registers}}, {0, vectors, registers}, {}};
  }
  if (pass == Pass::kBackwardFromY) return with_registers(56, 64);
  if (pass == Pass::kBackwardFromX) return with_registers(96, 128);
  if (variant == Variant::kHideOrBias) return with_registers(80, 96);
  if (variant == Variant::kBias) return with_registers(64, 80);
  return variant == Variant::kHide ? with_registers(56, 72, 112) : with_registers(56, 64, 104);
}

inline constexpr Shape kStreamingShape{0, 2, 128, true};

struct Plan {
  Variant variant;
  Shape shape;
  int vectors;    // per thread, in use
  int row_lanes;  // 0: a row has whole blocks
  int block_threads = kWarpShapeThreads;
  int cluster_blocks = 1;

  // Vectors of a row that are in registers at once.
  constexpr int64_t capacity() const {
    return int64_t{vectors} * (row_lanes != 0 ? row_lanes : block_threads * cluster_blocks);
  }

  constexpr int64_t blocks(int64_t row_slots) const {
    return row_lanes == 0 ? row_slots * cluster_blocks
                          : ceil_div(row_slots, block_threads / row_lanes);
  }
};

// Gives `plan` the fewest blocks of up to `block_threads` that hold `vectors`; larger ones in a
// full cluster.
constexpr Plan with_blocks(Plan plan, int64_t vectors, int block_threads, int max_cluster_blocks) {
  const int64_t warps = ceil_div(vectors, int64_t{plan.vectors} * kWarpSize);
  const int64_t blocks =
      smaller<int64_t>(ceil_div(warps * kWarpSize, block_threads), max_cluster_blocks);
  const int64_t threads = smaller<int64_t>(ceil_div(warps, blocks) * kWarpSize, kMaxBlockThreads);
  plan.block_threads = static_cast<int>(threads);
  plan.cluster_blocks = static_cast<int>(blocks);
  return plan;
}

constexpr int fewest_vectors(Variant variant, Shape shape) {
  return variant == Variant::kGeneral ? shape.vectors : least_vectors(shape.vectors);
}

constexpr Plan best_block_plan(Variant variant, const Tuning& tuned, int64_t vectors,
                               int max_cluster_blocks) {
  const auto plan = [&](Shape shape, int in_use, int threads) {
    return with_blocks({variant, shape, in_use, 0}, vectors, threads, max_cluster_blocks);
  };
  // Idle threads keep registers from rows whose loads could be in flight.
  const auto tighter = [&](Plan first, Plan second) {
    return second.capacity() >= vectors && second.capacity() * 10 < first.capacity() * 9 ? second
                                                                                         : first;
  };
  if (const Shape shape = tuned.long_rows;
      shape.vectors != 0 && vectors > int64_t{tuned.warps.vectors} * kBlockShapeThreads) {
    return tighter(plan(shape, shape.vectors, kClusterShapeThreads),
                   plan(shape, shape.vectors, kClusterShapeThreads + kWarpSize));
  }
  return tighter(plan(tuned.warps, tuned.warps.vectors, kBlockShapeThreads),
                 plan(tuned.warps, fewest_vectors(variant, tuned.warps), kBlockShapeThreads));
}

// `max_cluster_blocks` is 1 on a GPU without clusters.
constexpr Plan make_plan(Pass pass, Variant variant, DType y_type, int64_t keys,
                         int max_cluster_blocks) {
  const int width = vector_width(size_of(y_type));
  const int64_t vectors = larger<int64_t>(keys / width, 1);

  // fp64 is not tuned: it streams rows of every length.
  if (y_type != DType::kFloat64) {
    const Tuning tuned = tuning(pass, variant, width);
    for (int entry = 0; entry < Tuning::kEntries; ++entry) {
      const Shape shape = tuned.entry(entry);
      Plan plan{variant, shape, fewest_vectors(variant, shape),
                shape.lanes != 0 ? shape.lanes : kWarpSize};
      if (plan.capacity() < vectors && shape != tuned.long_rows) plan.vectors = shape.vectors;
      if (plan.capacity() >= vectors) return plan;
    }
    const Plan best = best_block_plan(variant, tuned, vectors, max_cluster_blocks);
    if (best.capacity() >= vectors) return best;
  }
  return with_blocks({Variant::kGeneral, kStreamingShape, kStreamingShape.vectors, 0}, vectors,
                     kMaxBlockThreads, smaller(max_cluster_blocks, kPortableClusterBlocks));
}

}  // namespace warpmax::softmax
