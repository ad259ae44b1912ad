// The tokens of a ragged batch that are in no sequence, and what their results hold.
#pragma once

#include <array>

#include "warpmax/attention/plan/gradients.h"
#include "warpmax/attention/schedule/work.h"

namespace warpmax::attention {

// The queries, or the keys, of a ragged batch.
struct RaggedSide {
  Packing packing;
  int64_t batches;
  int64_t longest;

  static WARPMAX_INLINE RaggedSide queries(const Params& params) {
    return {params.packed_queries, params.size[kBatch], params.size[kQuery]};
  }

  static WARPMAX_INLINE RaggedSide keys(const Params& params) {
    return {params.packed_keys, params.size[kBatch], params.size[kKey]};
  }

  // The only sequence that a token can be in.
  WARPMAX_INLINE int sequence_at(int token) const {
    const auto start = [&](int batch) { return static_cast<uint32_t>(packing.start(batch)); };
    return last_starting_by(token, batches, start);
  }

  // Whether a token is in a sequence.
  WARPMAX_INLINE bool uses(int token) const {
    if (batches == 0) return false;
    const Sequence sequence = packing.sequence(sequence_at(token), longest);
    return token >= sequence.start && token - sequence.start < sequence.length;
  }
};

// A result whose rows get one number at the tokens that are in no sequence.
struct UnusedRows {
  View view;  // may be absent
  DType type;
  int64_t heads;
  int features;
  float fill = 0;  // 0 for half types

  WARPMAX_INLINE void fill_element(RowIndex<int> row, int feature) const {
    if (type == DType::kFloat64) {
      view.row<double>(row)[feature] = fill;
    } else if (type == DType::kFloat32) {
      view.row<float>(row)[feature] = fill;
    } else {
      view.row<uint16_t>(row)[feature] = 0;
    }
  }

  static UnusedRows per_row(const Params& params, const View& view, float fill) {
    const bool wide = params.type == DType::kFloat64;
    return {view, wide ? DType::kFloat64 : DType::kFloat32, params.size[kHead], 1, fill};
  }
};

// Two results of the same tokens.
struct UnusedResults {
  RaggedSide side;
  UnusedRows first;
  UnusedRows second;
};

inline UnusedResults unused_outputs(const Params& params) {
  return {RaggedSide::queries(params),
          {params.out, params.type, params.size[kHead], params.value_size},
          UnusedRows::per_row(params, params.lse, -INFINITY)};
}

inline std::array<UnusedResults, 2> unused_gradients(const Params& params, const Gradients& grad) {
  return {{{RaggedSide::queries(params),
            {grad.q, params.type, params.size[kHead], params.head_size},
            UnusedRows::per_row(params, grad.sink, 0)},
           {RaggedSide::keys(params),
            {grad.k, params.type, params.key_heads, params.head_size},
            {grad.v, params.type, params.key_heads, params.value_size}}}};
}

}  // namespace warpmax::attention
