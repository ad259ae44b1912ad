// The inputs of attention over a cache, as the ops receive them, and the checks on them.
#pragma once

#include "attention/inputs.h"

namespace warpmax::ops {

// What says where the keys lie, and the new ones. Absent tensors are undefined.
struct CacheInputs {
  Tensor lengths;
  Tensor page_table;
  Tensor batch_rows;  // of a flat cache, for each sequence
  Tensor left_padding;
  Tensor new_k;
  Tensor new_v;

  explicit CacheInputs(const Values& arguments);

  // The queries, with the cache as their k and v.
  static AttentionInputs tokens(const Values& arguments);

  // Raises unless all these suit each other and the options. Returns [B, H, Sq, slots].
  c10::SymDimVector check(const AttentionInputs& tokens, const Values& options) const;
};

}  // namespace warpmax::ops
