// Attention's own inputs, as the ops receive them, and the checks on them.
#pragma once

#include "score_options.h"

namespace warpmax::ops {

// Of a ragged batch's queries or keys. Absent tensors are undefined.
struct PackedSide {
  Tensor offsets;
  Tensor used;
  c10::SymInt longest;
};

// Of `lse`: a number for each row of the scores.
c10::SymDimVector rows_shape(const Tensor& q);

struct AttentionInputs {
  Tensor q;
  Tensor k;
  Tensor v;
  PackedSide queries;
  PackedSide keys;

  explicit AttentionInputs(const Values& arguments);

  bool ragged() const { return queries.offsets.defined(); }

  // Raises unless the inputs suit each other and the options. Returns [B, H, Sq, Sk].
  c10::SymDimVector check(const Values& options) const;
};

}  // namespace warpmax::ops
