// Which of a call's masks are summarised tile by tile before its main kernel runs.
#pragma once

#include <initializer_list>

#include "warpmax/attention/plan/params.h"

namespace warpmax::attention {

struct SummaryShape {
  int64_t size[kAxes] = {};  // in tiles; 1 where the masks are broadcast, and 0 without a summary
  bool has_bias = false;     // beside `hide`

  WARPMAX_INLINE constexpr int64_t rows() const {
    return size[kBatch] * size[kHead] * size[kQuery];
  }
  WARPMAX_INLINE constexpr int64_t tiles() const { return rows() * size[kKey]; }
};

// A bias may be an additive mask. Finding out takes two launches, which small calls would feel.
constexpr bool may_hide_tiles_by_bias(const Params& params, int packed_heads) {
  constexpr int64_t kFewestKeys = 512;
  constexpr int64_t kFewestQueries = 256;  // as the second launch may read all the keys
  const int64_t* bias = params.bias.strides.along;
  if (size_of(params.type) > 2) return false;  // the proof reads half types
  if (!params.bias || bias[kKey] == 0 || (packed_heads > 1 && bias[kHead] != 0)) return false;
  // A finer summary would read `hide` many times over.
  for (const Axis axis : {kBatch, kHead, kQuery}) {
    if (params.hide && params.hide.strides.along[axis] == 0 && bias[axis] != 0) return false;
  }
  // One for each head that the batch shares is seldom a mask.
  const bool looks_learned = bias[kHead] != 0 && bias[kBatch] == 0;
  const int64_t fewest_scores = int64_t{1} << (looks_learned ? 30 : 26);
  return params.size[kKey] >= kFewestKeys && params.size[kQuery] >= kFewestQueries &&
         params.out_rows() >= fewest_scores / params.size[kKey];
}

constexpr SummaryShape choose_summary(const Params& params, int packed_heads, int64_t query_tiles,
                                      int tile_keys) {
  const bool has_bias = may_hide_tiles_by_bias(params, packed_heads);
  if (!(params.hide || has_bias) || params.size[kKey] == 0) return {};
  if (packed_heads > 1 && params.hide.strides.along[kHead] != 0) return {};
  SummaryShape shape{{params.size[kBatch], params.size[kHead], query_tiles,
                      ceil_div(params.size[kKey], tile_keys)},
                     has_bias};
  for (const Axis axis : {kBatch, kHead, kQuery}) {
    if ((params.hide ? params.hide : params.bias).strides.along[axis] == 0) shape.size[axis] = 1;
  }
  return shape;
}

}  // namespace warpmax::attention
