// Which of a call's masks are summarised tile by tile before its main kernel runs.
#pragma once

#include <initializer_list>

#include "warpmax/attention/plan/params.h"

namespace warpmax::attention {

inline constexpr int kSpanBytes = 8;
// Of a row of a summary whose masks take memory linear in the tokens, so that it does too.
inline constexpr int64_t kMostCells = 1024;

struct SummaryShape {
  // Query tiles by cells; 1 where the masks are broadcast, and 0 without a summary.
  int64_t size[kAxes] = {};
  bool has_bias = false;   // beside `hide`
  bool has_spans = false;  // one in front of each row; see mask/summary_row.cuh

  WARPMAX_INLINE constexpr int64_t rows() const {
    return size[kBatch] * size[kHead] * size[kQuery];
  }
  WARPMAX_INLINE constexpr int64_t tiles() const { return rows() * size[kKey]; }

  constexpr int64_t row_bytes() const {
    return has_spans ? (1 + ceil_div(size[kKey], kSpanBytes)) * kSpanBytes : size[kKey];
  }
  constexpr int64_t bytes() const { return rows() * row_bytes(); }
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

// It has a row for each tile of queries, numbered in a ragged batch as first_tile() does.
constexpr SummaryShape choose_compact_summary(const Params& params, int tile_queries,
                                              int64_t key_tiles) {
  const bool is_linear = !params.hide_blocks && params.hide.strides.along[kQuery] == 0;
  return {.size = {params.mask_differs_along(kBatch) ? params.out_batches() : 1,
                   params.mask_differs_along(kHead) ? params.size[kHead] : 1,
                   params.ragged() ? params.out_tokens() / tile_queries + params.size[kBatch]
                                   : ceil_div(params.size[kQuery], tile_queries),
                   is_linear ? smaller(key_tiles, kMostCells) : key_tiles},
          .has_spans = true};
}

constexpr SummaryShape choose_summary(const Params& params, int packed_heads, int tile_queries,
                                      int tile_keys) {
  const int64_t key_tiles = ceil_div(params.size[kKey], tile_keys);
  if (key_tiles == 0 || (packed_heads > 1 && params.hide.strides.along[kHead] != 0)) return {};
  if (params.has_compact_mask()) return choose_compact_summary(params, tile_queries, key_tiles);
  const bool has_bias = may_hide_tiles_by_bias(params, packed_heads);
  if (!params.hide && !has_bias) return {};
  SummaryShape shape{{params.size[kBatch], params.size[kHead],
                      ceil_div(params.size[kQuery], tile_queries), key_tiles},
                     has_bias};
  for (const Axis axis : {kBatch, kHead, kQuery}) {
    if ((params.hide ? params.hide : params.bias).strides.along[axis] == 0) shape.size[axis] = 1;
  }
  return shape;
}

}  // namespace warpmax::attention
