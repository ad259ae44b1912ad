#include "attention/inputs.h"

#include "attention/compact_masks.h"
#include "attention/results.h"
#include "checks.h"
#include "warpmax/attention/plan/chunked.h"

namespace warpmax::ops {

bool may_equal(const c10::SymInt& a, const c10::SymInt& b) {
  return TORCH_GUARD_OR_TRUE(a.sym_eq(b));
}

bool may_lie_in(const c10::SymInt& value, int64_t low, int64_t high) {
  const std::optional<int64_t> known = value.maybe_as_int();
  return !known || (*known >= low && *known <= high);
}

void check_tokens(const Tensor& tensor, const char* name, const Tensor& q, bool ragged) {
  check_floating(tensor, name);
  TORCH_CHECK_TYPE(tensor.scalar_type() == q.scalar_type(), name, " got ",
                   name_of(tensor.scalar_type()), "; it takes q's ", name_of(q.scalar_type()));
  check_device(tensor, name, q.device());
  TORCH_CHECK_VALUE(tensor.dim() == (ragged ? 3 : 4), name, " got shape ", tensor.sym_sizes(),
                    "; it takes ",
                    ragged ? "[tokens, heads, size]" : "[batch, tokens, heads, size]");
  TORCH_CHECK_VALUE(may_lie_in(tensor.sym_size(-1), 1, attention::kMaxHeadSize), name,
                    " got the head size ", tensor.sym_size(-1), "; it takes 1 to ",
                    attention::kMaxHeadSize);
  const int64_t most = ragged ? attention::kMaxTokens : attention::kMaxLength;
  TORCH_CHECK_VALUE(may_lie_in(tensor.sym_size(-3), 0, most), name, " got ", tensor.sym_size(-3),
                    " tokens; it takes at most ", most);
}

void check_integers(const Tensor& tensor, const std::string& name, const Tensor& q) {
  const at::ScalarType type = tensor.scalar_type();
  TORCH_CHECK_TYPE(type == at::kInt || type == at::kLong, name, " got ", name_of(type),
                   "; it takes torch.int32 or torch.int64");
  check_device(tensor, name.c_str(), q.device());
  TORCH_CHECK_VALUE(tensor.dim() == 1, name, " got shape ", tensor.sym_sizes(),
                    "; it takes one dimension");
}

void check_side(const PackedSide& side, const std::string& letter, const Tensor& q,
                const c10::SymInt& batch) {
  const std::string name = "cu_seqlens_" + letter;
  check_integers(side.offsets, name, q);
  TORCH_CHECK_VALUE(
      may_lie_in(batch, 0, INT32_MAX) && may_equal(side.offsets.sym_size(0), batch + 1), name,
      " got ", side.offsets.sym_size(0),
      " offsets; it takes one more than there are sequences, as many for q as for k");
  TORCH_CHECK_VALUE(may_lie_in(side.longest, 0, INT64_MAX), "max_seqlen_", letter, " got ",
                    side.longest, "; it takes at least 0");
  if (!side.used.defined()) return;
  check_integers(side.used, "seqused_" + letter, q);
  TORCH_CHECK_VALUE(may_equal(side.used.sym_size(0), batch), "seqused_", letter, " got shape ",
                    side.used.sym_sizes(), "; it takes a length for each of ", batch, " sequences");
}

AttentionInputs::AttentionInputs(const Values& arguments)
    : q(arguments.tensor("q")),
      k(arguments.tensor("k")),
      v(arguments.tensor("v")),
      queries{arguments.tensor("cu_seqlens_q"), arguments.tensor("seqused_q"),
              arguments["max_seqlen_q"].toSymInt()},
      keys{arguments.tensor("cu_seqlens_k"), arguments.tensor("seqused_k"),
           arguments["max_seqlen_k"].toSymInt()} {}

c10::SymDimVector AttentionInputs::check(const Values& options) const {
  check_tokens(q, "q", q, ragged());
  check_tokens(k, "k", q, ragged());
  check_tokens(v, "v", q, ragged());
  TORCH_CHECK_VALUE(may_equal(k.sym_size(-1), q.sym_size(-1)) &&
                        (ragged() || may_equal(k.sym_size(0), q.sym_size(0))),
                    "k got shape ", k.sym_sizes(), "; it takes the ", ragged() ? "" : "batch and ",
                    "head size of q, whose shape is ", q.sym_sizes());
  check_key_heads("k", "v");

  const c10::SymInt heads = q.sym_size(-2);
  c10::SymDimVector shape;
  if (ragged()) {
    check_integers(queries.offsets, "cu_seqlens_q", q);
    TORCH_CHECK_VALUE(keys.offsets.defined() && !options.has("hide") && !options.has("bias"),
                      "a ragged batch takes cu_seqlens_k, and neither hide nor bias");
    TORCH_CHECK_VALUE(!options.has("hide_blocks"), "a ragged batch takes no hide_blocks");
    shape = {queries.offsets.sym_size(0) - 1, heads, queries.longest, keys.longest};
    check_side(queries, "q", q, shape[0]);
    check_side(keys, "k", q, shape[0]);
  } else {
    shape = {q.sym_size(0), heads, q.sym_size(1), k.sym_size(1)};
  }
  const ScoresLike scores{shape, q.scalar_type(), q.device()};
  check_options(options, scores);
  check_compact_masks(options, scores, rows_shape(q));
  return shape;
}

void AttentionInputs::check_key_heads(const char* k_name, const char* v_name) const {
  for (int64_t dim = 0; dim + 1 < k.dim(); ++dim) {
    TORCH_CHECK_VALUE(may_equal(v.sym_size(dim), k.sym_size(dim)), v_name, " got shape ",
                      v.sym_sizes(), "; but for the last dimension it takes ", k_name, "'s shape ",
                      k.sym_sizes());
  }
  const c10::SymInt heads = q.sym_size(-2);
  const c10::SymInt key_heads = k.sym_size(-2);
  const bool has_key_heads = TORCH_GUARD_OR_TRUE(key_heads.sym_gt(0));
  TORCH_CHECK_VALUE(may_equal(has_key_heads ? heads % key_heads : heads, 0), k_name, " got ",
                    key_heads, " heads; it takes a number that divides q's ", heads,
                    ". Heads are the last dimension but one");
}

void AttentionInputs::check_may_be_invariant(const Values& options) const {
  TORCH_CHECK_VALUE(dropout_p_of(options) == 0, "dropout_p got ", dropout_p_of(options),
                    "; with batch_invariant it takes 0, as a row's mask depends on its place");
  constexpr int64_t kMost = attention::kMaxChunkedHeadSize;
  TORCH_CHECK_VALUE(may_lie_in(q.sym_size(-1), 1, kMost) && may_lie_in(v.sym_size(-1), 1, kMost),
                    "q and v got the head sizes ", q.sym_size(-1), " and ", v.sym_size(-1),
                    "; with batch_invariant they take 1 to ", kMost);
}

}  // namespace warpmax::ops
