// What an attention call works on: pointers, strides and options, for either device.
#pragma once

#include <cstdint>

#include "warpmax/attention/plan/compact_masks.h"
#include "warpmax/attention/plan/dropout.h"
#include "warpmax/score/band.h"
#include "warpmax/score/options.h"

namespace warpmax::attention {

inline constexpr int kMaxHeadSize = 512;
// Kernels index tokens and their distances in 32 bits.
inline constexpr int64_t kMaxLength = int64_t{1} << 29;
inline constexpr int64_t kMaxTokens = int64_t{1} << 30;

// An array of int32 or int64, on the tensors' device.
struct Integers {
  const void* data = nullptr;  // null: absent
  bool wide = false;

  WARPMAX_INLINE int64_t at(int64_t index) const {
    return wide ? static_cast<const int64_t*>(data)[index]
                : static_cast<const int32_t*>(data)[index];
  }

  WARPMAX_INLINE int32_t clamped_at(int64_t index, int64_t most) const {
    return static_cast<int32_t>(clamped<int64_t>(at(index), 0, most));
  }
};

struct Sequence {
  int32_t start = 0;
  int32_t length = 0;
};

// How the queries, or the keys, of a ragged batch are packed. Nobody has checked the offsets, so
// whatever they hold, every sequence lies inside the tensor.
struct Packing {
  Integers offsets;  // batch + 1 of them
  Integers used;     // optional, per sequence
  int64_t tokens = 0;

  WARPMAX_INLINE int32_t start(int64_t batch) const { return offsets.clamped_at(batch, tokens); }

  WARPMAX_INLINE Sequence sequence(int64_t batch, int64_t longest) const {
    const int32_t first = start(batch);
    const int32_t slot = clamped(start(batch + 1) - first, 0, static_cast<int32_t>(longest));
    return {first, used.data != nullptr ? used.clamped_at(batch, slot) : slot};
  }
};

struct Params : ScoreParams {
  int64_t size[kAxes] = {};  // of the scores; ragged: with the most queries and keys in a sequence
  int64_t key_heads = 0;
  int head_size = 0;
  int value_size = 0;
  DType type = DType::kFloat32;

  // Seen as [batch, head, token, feature], with adjacent features. Ragged: no batch stride.
  View q;
  View k;
  View v;
  View out;
  View lse;  // optional, Acc per row
  // Optional, as `lse`: what rounding took from it. Beside a huge maximum that is the whole sum.
  View lse_residual;
  View row_maxima;  // optional, as `lse`: the largest visible score, which a sink is not
  View probs;       // optional, with adjacent keys; not for ragged batches

  Packing packed_queries;  // no offsets: dense
  Packing packed_keys;
  // For callers that know only a bound on the token count: `lse` is laid out as for a dense batch,
  // and tokens outside every sequence are left alone.
  bool tokens_are_a_bound = false;

  Window window;
  Dropout dropout;
  Ranges ranges;
  HiddenBlocks hide_blocks;  // not for ragged batches

  constexpr bool has_compact_mask() const { return ranges || hide_blocks; }
  constexpr bool has_mask() const { return hide || has_compact_mask(); }
  constexpr bool mask_differs_along(Axis axis) const {
    return (hide.strides.along[axis] | ranges.view.strides.along[axis] |
            hide_blocks.view.strides.along[axis]) != 0;
  }

  WARPMAX_INLINE constexpr bool ragged() const { return packed_queries.offsets.data != nullptr; }

  WARPMAX_INLINE Sequence queries_of(int64_t batch) const {
    return ragged() ? packed_queries.sequence(batch, size[kQuery])
                    : Sequence{0, static_cast<int32_t>(size[kQuery])};
  }

  WARPMAX_INLINE Sequence keys_of(int64_t batch) const {
    return ragged() ? packed_keys.sequence(batch, size[kKey])
                    : Sequence{0, static_cast<int32_t>(size[kKey])};
  }

  // The batch and token axes of `out`.
  WARPMAX_INLINE constexpr int64_t out_batches() const { return ragged() ? 1 : size[kBatch]; }
  WARPMAX_INLINE constexpr int64_t out_tokens() const {
    return ragged() ? packed_queries.tokens : size[kQuery];
  }
  WARPMAX_INLINE constexpr int64_t key_tokens() const {
    return ragged() ? packed_keys.tokens : size[kKey];
  }
  WARPMAX_INLINE constexpr int64_t out_rows() const {
    return out_batches() * size[kHead] * out_tokens();
  }
};

}  // namespace warpmax::attention
