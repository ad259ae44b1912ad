// The launch plan: which kernel a call gets, and how many threads share a row. All tuning is here.
#pragma once

#include "warpmax/softmax/row_order.h"
#include "warpmax/softmax/row_split.h"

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
inline constexpr int kMaxClusterBlocks = 16;

// Keys per vector: 16 bytes of the wider type, but no fewer than fill a word of `hide`.
constexpr int vector_width(int y_element_size) { return larger(4, 16 / y_element_size); }

// The compile-time part of a plan.
struct Shape {
  int lanes = 0;      // of a warp, per row; 0: whole blocks
  int vectors = 0;    // per thread
  int registers = 0;  // per thread, at most
  bool streams = false;

  constexpr bool operator==(const Shape&) const = default;
};

// A row gets the first warp shape that holds it, or else the block shape that ends the list.
struct Tuning {
  Shape shapes[12];
  int block_threads;  // at most, until the cluster is full
};

constexpr Tuning tuning(Pass pass, Variant variant, int width) {
  if (variant == Variant::kGeneral) {
    const int vectors = 16 / width;
    return {{{8, vectors, 128}, {32, vectors, 128}, {0, vectors, 128}}, 256};
  }
  if (pass == Pass::kBackwardFromX) {
    return {{{8, 2, 96}, {16, 2, 96}, {32, 2, 96}, {0, 2, 96}}, 256};
  }
  return {{{4, 2, 80}, {8, 3, 80}, {16, 4, 80}, {32, 4, 80}, {0, 4, 80}}, 256};
}

inline constexpr Shape kStreamingShape{0, 2, 128, true};

struct Plan {
  Variant variant;
  Shape shape;
  int block_threads;
  int cluster_blocks = 1;

  constexpr int64_t blocks(int64_t row_slots) const {
    return shape.lanes == 0 ? row_slots * cluster_blocks
                            : ceil_div(row_slots, block_threads / shape.lanes);
  }
};

// `max_cluster_blocks` is 1 on a GPU without clusters.
constexpr Plan make_plan(Pass pass, Variant variant, DType y_type, int64_t keys,
                         int max_cluster_blocks) {
  constexpr int kWarpShapeThreads = 128;
  const int width = vector_width(size_of(y_type));
  const int64_t vectors = larger<int64_t>(keys / width, 1);
  const auto threads_for = [&](Shape shape, int blocks) {
    return ceil_div(vectors, int64_t{shape.vectors} * blocks * kWarpSize) * kWarpSize;
  };

  // fp64 is not tuned: it streams rows of every length.
  if (y_type != DType::kFloat64) {
    const Tuning tuned = tuning(pass, variant, width);
    const Shape* shape = tuned.shapes;
    for (; shape->lanes != 0; ++shape) {
      if (vectors <= int64_t{shape->lanes} * shape->vectors) {
        return {variant, *shape, kWarpShapeThreads};
      }
    }
    int blocks = 1;
    while (blocks * 2 <= max_cluster_blocks &&
           threads_for(*shape, blocks) > tuned.block_threads) {
      blocks *= 2;
    }
    const int64_t threads = threads_for(*shape, blocks);
    if (threads <= kMaxBlockThreads) {
      return {variant, *shape, static_cast<int>(threads), blocks};
    }
  }
  const int64_t threads = threads_for(kStreamingShape, 1);
  const int blocks = threads > int64_t{8} * kMaxBlockThreads ? smaller(max_cluster_blocks, 8) : 1;
  return {Variant::kGeneral, kStreamingShape,
          static_cast<int>(smaller<int64_t>(threads, kMaxBlockThreads)), blocks};
}

}  // namespace warpmax::softmax
