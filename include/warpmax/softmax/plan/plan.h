// The launch plan: which kernel a call gets, and how many threads share a row. All tuning is here.
#pragma once

#include <array>

#include "warpmax/softmax/plan/row_order.h"
#include "warpmax/softmax/plan/row_split.h"

namespace warpmax::softmax {

enum class Pass : uint8_t {
  kForward,
  kBackwardFromY,
  kBackwardFromX,
  kTokenSums,
  kTokenSumsBackward,
};

// What a kernel is compiled for. Every variant serves causal, windows, sinks and dropout. All but
// the general one need a positive scale, and x, y and their gradients aligned alike.
enum class Variant : uint8_t {
  kPlain = 0,
  kHide = 1,
  kBias = 2,
  kUnaligned = 4,  // rows have edges, or `hide` or the bias is aligned otherwise than x
  kLogarithm = 8,
  kTransform = 16,
  kPositionTerm = 32,
  kGeneral = 63,  // anything, decided at run time
};

constexpr Variant operator|(Variant a, Variant b) {
  return static_cast<Variant>(static_cast<uint8_t>(a) | static_cast<uint8_t>(b));
}

constexpr bool has(Variant variant, Variant feature) { return (variant | feature) == variant; }

inline constexpr Variant kLogVariant = Variant::kLogarithm | Variant::kUnaligned;

// Any score rule but a bias, decided at run time.
inline constexpr Variant kRulesVariant =
    Variant::kUnaligned | Variant::kHide | Variant::kTransform | Variant::kPositionTerm;

// Whether a number names a variant that this pass and these element types can take.
constexpr bool is_compiled(Pass pass, Variant variant, bool one_type) {
  if (variant == Variant::kGeneral) return true;
  if (!one_type && pass != Pass::kForward) return false;
  if (variant == kLogVariant) return pass != Pass::kBackwardFromX;
  if (variant == kRulesVariant) return pass != Pass::kBackwardFromY;
  if (!one_type) return (variant | Variant::kHide) == (Variant::kHide | Variant::kUnaligned);
  return has(Variant::kHide | Variant::kBias | Variant::kUnaligned, variant);
}

// The simplest compiled variant that has these features.
constexpr Variant variant_with(Variant features, Pass pass, bool one_type) {
  for (const Variant variant :
       {features, features | Variant::kUnaligned, features | kRulesVariant}) {
    if (is_compiled(pass, variant, one_type)) return variant;
  }
  return Variant::kGeneral;
}

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxBlockThreads = 512;
inline constexpr int kPortableClusterBlocks = 8;
inline constexpr int kMaxClusterBlocks = 16;

// Keys per vector: 16 bytes of the wider type, but no fewer than fill a word of `hide`.
constexpr int vector_width(int y_element_size) { return larger(4, 16 / y_element_size); }

// The compile-time part of a plan.
struct Shape {
  int lanes = 0;      // of a warp, per row; 0: whole warps
  int vectors = 0;    // per thread
  int registers = 0;  // per thread, at most, on sm_90
  bool streams = false;

  constexpr bool operator==(const Shape&) const = default;
};

// The shapes that are compiled for a variant, by rising capacity. Unused entries have no vectors.
// Capacities step by half a power of two, so that two thirds of a thread's vectors are in use.
using Tuning = std::array<Shape, 9>;
inline constexpr int kThreeVectorWarps = 5;  // entries
inline constexpr int kFourVectorWarps = 6;
inline constexpr int kEightVectorWarps = 8;

// A shape of 8 lanes serves rows of 16 too, and one of whole warps serves rows of one warp.
WARPMAX_INLINE constexpr int most_lanes(int shape_lanes) {
  return shape_lanes == 0 ? kWarpSize : shape_lanes == 8 ? 16 : shape_lanes;
}

// Threads of a block, at most, until its cluster is full.
inline constexpr int kWarpShapeThreads = 64;
inline constexpr int kBlockShapeThreads = 256;
inline constexpr int kClusterShapeThreads = 128;

// Registers for a thread of 2, 3, 4, 6 and 8 vectors; 0: no such shape. ptxas takes what it is
// given, so these are the fewest that do not spill on sm_90.
struct Registers {
  int two, three, four, six = 0, eight = 0;
  int more_for_edges = 0;  // where few lanes share a row, so each has more edge keys
  int eight_lanes = 0;     // at least, where those share a row
};

constexpr Tuning shapes_with(Registers r) {
  const int more = r.more_for_edges;
  return {{{4, 2, r.two + more},
           {4, 3, r.three + more},
           {4, 4, r.four + more},
           {8, 3, larger(r.three, r.eight_lanes)},
           {8, 4, larger(r.four + more / 2, r.eight_lanes)},
           {0, 3, r.three},
           {0, 4, r.four},
           {0, r.six != 0 ? 6 : 0, r.six},
           {0, r.eight != 0 ? 8 : 0, r.eight}}};
}

constexpr Registers registers_of(Pass pass, Variant variant) {
  const bool unaligned = has(variant, Variant::kUnaligned);
  const bool hide = has(variant, Variant::kHide);
  const bool bias = has(variant, Variant::kBias);
  if (variant == kRulesVariant)
    return pass == Pass::kForward ? Registers{56, 0, 72, 0, 0, 16} : Registers{96, 0, 128};
  if (pass == Pass::kBackwardFromY) return {48, 56, 64, 0, 0, unaligned ? 16 : 0};
  if (pass == Pass::kBackwardFromX) {
    if (!unaligned) return {64, 80, 96};
    return hide && bias ? Registers{96, 128, 128} : Registers{80, 96, 112, 0, 0, 16};
  }
  if (hide && bias) return {64, 96, 96, 0, 0, 16};
  if (bias)
    return unaligned ? Registers{56, 64, 72, 0, 0, 16, 72} : Registers{48, 56, 64, 0, 0, 0, 72};
  if (!unaligned) return {48, 56, 64, 80, 96};
  return hide ? Registers{48, 64, 72, 96, 112, 16} : Registers{48, 56, 64, 80, 96, 16};
}

// Whether a kernel is faster than the next best by enough to be worth compiling. A row whose own
// is missing takes the unaligned variant, or the next shape. fp32 has twice the time for each
// score.
constexpr bool earns_its_build_time(Pass pass, Variant variant, Shape shape, bool is_half) {
  const bool hide = has(variant, Variant::kHide);
  const bool bias = has(variant, Variant::kBias);
  if (variant == kRulesVariant) {  // with four lanes of four vectors, the backward pass spills
    return shape.vectors != 3 && (pass == Pass::kForward || shape.lanes != 4 || shape.vectors != 4);
  }
  if (pass == Pass::kBackwardFromY && (hide || bias)) return false;
  if (pass == Pass::kBackwardFromX && !hide && !bias) return false;
  if (shape.vectors == 3 && ((hide && bias) || !is_half || variant == kLogVariant)) return false;
  if (has(variant, Variant::kUnaligned)) return true;
  if (!is_half) return hide && shape.vectors == 8;
  if (hide) return !bias && pass == Pass::kForward;
  if (bias) return shape.vectors != 3;
  return shape.lanes != 0;  // in a whole warp, the edges are one key for each lane
}

constexpr Tuning tuning(Pass pass, Variant variant, int width) {
  if (variant == Variant::kGeneral) {
    const int registers = pass == Pass::kForward && width == 8 ? 96 : 128;
    Tuning tuned{{{8, 16 / width, registers}}};
    tuned[kFourVectorWarps] = {0, 16 / width, registers};
    return tuned;
  }
  Tuning tuned = shapes_with(registers_of(pass, variant));
  for (Shape& shape : tuned) {
    if (!earns_its_build_time(pass, variant, shape, width == 8)) shape = {};
  }
  return tuned;
}

// Rows with no option but the logarithm have streaming kernels of their own.
constexpr Variant streaming_variant(Variant variant) {
  return has(kLogVariant, variant) ? variant | Variant::kUnaligned : Variant::kGeneral;
}

constexpr Shape streaming_shape(Pass pass, Variant variant) {
  if (variant == Variant::kGeneral) return {0, 2, 128, true};
  return {0, 4, pass == Pass::kForward ? 80 : 96, true};
}

struct Plan {
  Variant variant;
  Shape shape;
  int row_lanes;  // 0: a row has whole blocks
  int block_threads = kWarpShapeThreads;
  int cluster_blocks = 1;

  // Vectors of a row that are in registers at once.
  constexpr int64_t capacity() const {
    return int64_t{shape.vectors} * (row_lanes != 0 ? row_lanes : block_threads * cluster_blocks);
  }

  constexpr int64_t blocks(int64_t row_slots) const {
    return row_lanes == 0 ? row_slots * cluster_blocks
                          : ceil_div(row_slots, block_threads / row_lanes);
  }
};

// The fewest blocks of up to `block_threads` that hold `vectors`; larger ones in a full cluster.
constexpr Plan block_plan(Variant variant, Shape shape, int64_t vectors, int block_threads,
                          int max_cluster_blocks) {
  const int64_t warps = ceil_div(vectors, int64_t{shape.vectors} * kWarpSize);
  const int64_t blocks =
      smaller<int64_t>(ceil_div(warps * kWarpSize, block_threads), max_cluster_blocks);
  const int64_t threads = smaller<int64_t>(ceil_div(warps, blocks) * kWarpSize, kMaxBlockThreads);
  return {variant, shape, 0, static_cast<int>(threads), static_cast<int>(blocks)};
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
  const Shape three = tuned[kThreeVectorWarps];
  const Shape four = tuned[kFourVectorWarps];
  // With twice the vectors, fewer warps exchange their sums.
  if (const Shape eight = tuned[kEightVectorWarps];
      eight.vectors != 0 && vectors > int64_t{four.vectors} * kBlockShapeThreads) {
    return tighter(plan(eight, kClusterShapeThreads),
                   plan(eight, kClusterShapeThreads + kWarpSize));
  }
  const Plan first = plan(four, kBlockShapeThreads);
  return three.vectors == 0 ? first : tighter(first, plan(three, kBlockShapeThreads));
}

// The first shape that holds a row in one warp, or else blocks, which may be too few.
constexpr Plan resident_plan(Variant variant, const Tuning& tuned, int64_t vectors,
                             int max_cluster_blocks) {
  for (int lanes = 4; lanes <= kWarpSize; lanes *= 2) {
    for (int entry = 0; entry < kEightVectorWarps; ++entry) {
      const Plan plan{variant, tuned[entry], lanes};
      const bool fits = lanes == plan.shape.lanes || lanes == most_lanes(plan.shape.lanes);
      if (fits && plan.capacity() >= vectors) return plan;
    }
  }
  return best_block_plan(variant, tuned, vectors, max_cluster_blocks);
}

// Of the backward kernels that also sum a bias's gradient. Those hold a row in one block.
inline constexpr std::array<Shape, 3> kSummingShapes{{{4, 2, 96}, {8, 4, 128}, {0, 4, 128}}};

constexpr Plan summing_plan(int64_t vectors) {
  Tuning tuned{{kSummingShapes[0], kSummingShapes[1]}};
  tuned[kFourVectorWarps] = kSummingShapes[2];
  return resident_plan(Variant::kPlain, tuned, vectors, 1);
}

// `max_cluster_blocks` is 1 on a GPU without clusters.
constexpr Plan make_plan(Pass pass, Variant variant, DType y_type, int64_t keys,
                         int max_cluster_blocks) {
  const int width = vector_width(size_of(y_type));
  const int64_t vectors = larger<int64_t>(keys / width, 1);

  // fp64 is not tuned: it streams rows of every length.
  if (y_type != DType::kFloat64) {
    // Going backward from x, the kernels for `hide` have the registers to do without it too.
    if (pass == Pass::kBackwardFromX && !has(variant, Variant::kBias))
      variant = variant | Variant::kHide;
    const Variant unaligned = variant | Variant::kUnaligned;
    Plan plan =
        resident_plan(unaligned, tuning(pass, unaligned, width), vectors, max_cluster_blocks);
    for (const Shape& own : tuning(pass, variant, width)) {
      if (own.lanes != plan.shape.lanes || own.vectors != plan.shape.vectors) continue;
      plan.variant = variant;
      plan.shape = own;
    }
    if (plan.capacity() >= vectors) return plan;
  }
  variant = y_type == DType::kFloat64 ? Variant::kGeneral : streaming_variant(variant);
  Plan plan = block_plan(variant, streaming_shape(pass, variant), vectors, kMaxBlockThreads,
                         max_cluster_blocks);
  // With so few registers, a multiprocessor holds more threads in two blocks than in one.
  if (plan.shape.registers <= 80) plan.block_threads = smaller(plan.block_threads, 384);
  return plan;
}

}  // namespace warpmax::softmax
