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

// Sizes that tracing does not know yet are checked when the graph runs.
bool may_equal(const c10::SymInt& a, const c10::SymInt& b);
bool may_lie_in(const c10::SymInt& value, int64_t low, int64_t high);

void check_tokens(const Tensor& tensor, const char* name, const Tensor& q, bool ragged);
void check_integers(const Tensor& tensor, const std::string& name, const Tensor& q);
void check_side(const PackedSide& side, const std::string& letter, const Tensor& q,
                const c10::SymInt& batch);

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

  // Raises unless v has k's shape, and their heads divide q's.
  void check_key_heads(const char* k_name, const char* v_name) const;
  void check_may_be_invariant(const Values& options) const;
};

}  // namespace warpmax::ops
