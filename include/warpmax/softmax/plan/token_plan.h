// The launch plans of the losses' kernels. Both stream a row, and read it once.
#pragma once

#include "warpmax/softmax/plan/kernel_args.h"
#include "warpmax/softmax/plan/token_params.h"

namespace warpmax::softmax {

// Both halves of a call, so that for_each_launch() cuts them alike.
struct TokenCall : Params {
  TokenParams tokens;

  constexpr TokenCall slice(Axis axis, int64_t first, int64_t count) const {
    TokenCall part{Params::slice(axis, first, count), tokens};
    TokenParams& own = part.tokens;
    for (View* view : {&own.target, &own.max, &own.weight_sum, &own.target_score, &own.score_sum,
                       &own.moment, &own.loss, &own.counted}) {
      if (*view) view->data += first * view->strides.along[axis];
    }
    return part;
  }
};

struct TokenArgs {
  KernelArgs rows;
  TokenParams tokens;
  Divisor row_warps;  // going backward
};

inline constexpr Variant kTokenVariant = Variant::kUnaligned | Variant::kTransform;

constexpr Shape token_shape(Pass pass, int element_size) {
  if (element_size == 8) return {0, 2, 128, true};
  return {0, 4, pass == Pass::kTokenSums ? 104 : 96, true};
}

// About what a large GPU runs at once. With fewer threads, each takes fewer tiles.
inline constexpr int64_t kThreadsToFillGpu = int64_t{1} << 17;

// Threads for a row, if each takes at most `tiles` of it.
constexpr int64_t token_threads(const Params& params, Shape shape, int64_t tiles) {
  const int64_t vectors = params.size[kKey] / vector_width(size_of(params.x_type));
  const int64_t shares = larger<int64_t>(ceil_div(vectors, shape.vectors), 1);
  return ceil_div(shares, clamped<int64_t>(shares * params.rows() / kThreadsToFillGpu, 1, tiles));
}

// A group's exchange, and the target's score, are paid once for several tiles.
inline constexpr int64_t kTilesPerSum = 48;

constexpr Plan token_sums_plan(const Params& params, int max_cluster_blocks) {
  const Shape shape = token_shape(Pass::kTokenSums, size_of(params.x_type));
  const int64_t threads = token_threads(params, shape, kTilesPerSum);
  if (threads <= kWarpSize) return {kTokenVariant, shape, kWarpSize};
  return block_plan(kTokenVariant, shape, threads * shape.vectors, kBlockShapeThreads,
                    smaller(max_cluster_blocks, kPortableClusterBlocks));
}

// Going backward nothing is added up, so a row's warps need not share a block.
inline constexpr int64_t kTilesPerGradient = 4;
inline constexpr int kTokenGradientThreads = 128;

constexpr int64_t token_gradient_warps(const Params& params) {
  constexpr int64_t kMostWarps = int64_t{1} << 20;
  const Shape shape = token_shape(Pass::kTokenSumsBackward, size_of(params.x_type));
  return smaller(ceil_div(token_threads(params, shape, kTilesPerGradient), kWarpSize), kMostWarps);
}

}  // namespace warpmax::softmax
