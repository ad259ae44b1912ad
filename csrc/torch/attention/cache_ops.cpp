// The ops of attention over a cache. Only the one that appends says that it writes, so a call that
// just reads is no mutation to autograd or the compiler.
#include "attention/call.h"
#include "attention/results.h"
#include "checks.h"
#include "op.h"

namespace warpmax::ops {
namespace {

void prepare_to_write(const Tensor& cache, const char* name) {
  check_writable(cache, name);
  cache.unsafeGetTensorImpl()->bump_version();
  cache.mutable_data_ptr();
}

// `cache_batch_idx` and `cache_leftpad` are flash-attn's. So is the rule that a dense batch may
// append more keys than it has queries, or fewer.
Values attention_cached_op(const Values& arguments) {
  AttentionInputs tokens = CacheInputs::tokens(arguments);
  CacheInputs cache(arguments);
  const Tensor q = tokens.q;
  const c10::SymDimVector scores = cache.check(tokens, arguments);
  const AttentionResults results{allocate_out(q, tokens.v, {}), allocate_rows(q)};
  if (!q.is_meta() && q.size(-2) != 0) {
    check_addressable(tokens.k, "k_cache");
    check_addressable(tokens.v, "v_cache");
    if (cache.new_k.defined()) {
      prepare_to_write(tokens.k, "k_cache");
      prepare_to_write(tokens.v, "v_cache");
      for (Tensor* read : {&tokens.q, &cache.new_k, &cache.new_v}) {
        if (read->is_alias_of(tokens.k) || read->is_alias_of(tokens.v)) *read = read->clone();
      }
    }
    AttentionCall(std::move(tokens), arguments, C10_AS_INTARRAYREF_SLOW(scores))
        .forward(std::move(cache), results);
  }
  return {{"out", results.out}, {"lse", results.lse}};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpmax, library) {
  const std::string rest =
      "Tensor lengths, Tensor? page_table, Tensor? cache_batch_idx, Tensor? cache_leftpad, "
      "Tensor? cu_seqlens_q, SymInt max_seqlen_q, Tensor? alibi_slopes, Tensor? sink, "
      "float scale, float? softcap, SymInt? left, SymInt? right, bool batch_invariant";
  Op::define(library, "attention_cached", "Tensor q, Tensor k_cache, Tensor v_cache, " + rest,
             {"out", "lse"}, attention_cached_op);
  Op::define(library, "attention_appending",
             "Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, " + rest,
             {"out", "lse"}, attention_cached_op);
}

}  // namespace warpmax::ops
