// How the repeatable gradient of a bias is cut up.
#pragma once

#include "warpmax/attention/plan/gradients.h"
#include "warpmax/attention/plan/tile_shapes.h"

namespace warpmax::attention {

// The tiles of the bias's gradient, or of all the scores that add to one of them.
struct BiasTiles {
  uint32_t count[kAxes];

  static WARPMAX_INLINE constexpr BiasTiles of(const Params& params, const Gradients& grad,
                                               bool adding) {
    constexpr TileShape kTile = kGenericTile;
    BiasTiles tiles{{static_cast<uint32_t>(params.size[kBatch]),
                     static_cast<uint32_t>(params.size[kHead]),
                     static_cast<uint32_t>(ceil_div(params.size[kQuery], kTile.rows)),
                     static_cast<uint32_t>(ceil_div(params.size[kKey], kTile.keys))}};
    WARPMAX_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      if ((grad.bias.strides.along[axis] == 0) != adding) tiles.count[axis] = 1;
    }
    return tiles;
  }

  WARPMAX_INLINE constexpr int64_t total() const {
    return int64_t{count[kBatch]} * count[kHead] * count[kQuery] * count[kKey];
  }

  WARPMAX_INLINE void add_position(uint32_t number, int (&position)[kAxes]) const {
    WARPMAX_UNROLL
    for (int axis = kKey; axis >= kBatch; --axis) {
      position[axis] += static_cast<int>(number % count[axis]);
      number /= count[axis];
    }
  }
};

// The main kernel's additions to a gradient in fp32 keep its accuracy over this many rows.
inline constexpr int64_t kMostFp32BiasRows = 64;

// How many rows of the scores add to each row of a bias's gradient.
constexpr int64_t rows_sharing(const Params& params, const View& bias) {
  int64_t rows = 1;
  for (const Axis axis : {kBatch, kHead, kQuery})
    rows *= bias.strides.along[axis] == 0 ? params.size[axis] : 1;
  return rows;
}

// Among how many blocks the scores that add to a tile are split, so that few tiles fill the GPU.
constexpr int64_t choose_dbias_splits(const Params& params, const Gradients& grad,
                                      int multiprocessors) {
  constexpr int64_t kBlocks = 8;  // for each multiprocessor
  constexpr int64_t kFewestSteps = 2;
  return larger<int64_t>(
      smaller(kBlocks * multiprocessors / BiasTiles::of(params, grad, false).total(),
              BiasTiles::of(params, grad, true).total() / kFewestSteps),
      1);
}

constexpr int64_t partial_dbias_bytes(const Params& params, const Gradients& grad, int64_t splits) {
  const int64_t tile_bytes =
      int64_t{kGenericTile.rows} * kGenericTile.keys * larger(size_of(params.type), 4);
  return splits > 1 ? splits * BiasTiles::of(params, grad, false).total() * tile_bytes : 0;
}

}  // namespace warpmax::attention
