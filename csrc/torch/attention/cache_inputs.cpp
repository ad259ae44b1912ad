#include "attention/cache_inputs.h"

#include "checks.h"
#include "warpmax/attention/plan/chunked.h"

namespace warpmax::ops {
namespace {

void check_cache(const Tensor& cache, const char* name, const Tensor& q) {
  TORCH_CHECK_VALUE(cache.dim() == 4, name, " got shape ", cache.sym_sizes(),
                    "; it takes [batch, slots, heads, size], or with a page table "
                    "[pages, page_size, heads, size]");
  TORCH_CHECK_VALUE(may_lie_in(cache.sym_size(-1), 1, attention::kMaxChunkedHeadSize), name,
                    " got the head size ", cache.sym_size(-1), "; it takes 1 to ",
                    attention::kMaxChunkedHeadSize);
  check_tokens(cache, name, q, false);
}

void check_caches(const AttentionInputs& tokens) {
  const Tensor& k = tokens.k;
  check_cache(k, "k_cache", tokens.q);
  check_cache(tokens.v, "v_cache", tokens.q);
  TORCH_CHECK_VALUE(may_equal(k.sym_size(-1), tokens.q.sym_size(-1)), "k_cache got shape ",
                    k.sym_sizes(), "; it takes the head size of q, whose shape is ",
                    tokens.q.sym_sizes());
  tokens.check_key_heads("k_cache", "v_cache");
}

void check_per_sequence(const Tensor& tensor, const char* name, const Tensor& q,
                        const c10::SymInt& batch) {
  if (!tensor.defined()) return;
  check_integers(tensor, name, q);
  TORCH_CHECK_VALUE(may_equal(tensor.sym_size(0), batch), name, " got shape ", tensor.sym_sizes(),
                    "; it takes a number for each of ", batch, " sequences");
}

void check_int32(const Tensor& tensor, const char* name) {
  TORCH_CHECK_TYPE(tensor.scalar_type() == at::kInt, name, " got ", name_of(tensor.scalar_type()),
                   "; it takes torch.int32");
}

void check_page_table(const Tensor& table, const Tensor& cache, const c10::SymInt& batch) {
  check_int32(table, "page_table");
  check_device(table, "page_table", cache.device());
  TORCH_CHECK_VALUE(table.dim() == 2 && may_equal(table.sym_size(0), batch),
                    "page_table got shape ", table.sym_sizes(),
                    "; it takes a row of pages for each of ", batch, " sequences");
  const c10::SymInt page_size = cache.sym_size(1);
  TORCH_CHECK_VALUE(
      may_lie_in(page_size, 1, INT64_MAX) && may_equal(page_size % attention::kPageMultiple, 0),
      "k_cache got shape ", cache.sym_sizes(),
      "; with a page table it takes a page size that is a ", "multiple of ",
      attention::kPageMultiple, ", in [pages, page_size, heads, size]");
}

// `count` is of the tokens in a sequence, or in a whole ragged batch.
void check_new(const Tensor& tensor, const char* name, const AttentionInputs& tokens,
               const Tensor& cache, const c10::SymInt& count) {
  c10::SymDimVector shape{count, cache.sym_size(-2), cache.sym_size(-1)};
  if (!tokens.ragged()) shape.insert(shape.begin(), tokens.q.sym_size(0));
  TORCH_CHECK_VALUE(std::ranges::equal(tensor.sym_sizes(), shape, may_equal), name, " got shape ",
                    tensor.sym_sizes(), "; for this q and cache it takes ",
                    c10::SymIntArrayRef(shape));
}

}  // namespace

CacheInputs::CacheInputs(const Values& arguments)
    : lengths(arguments.tensor("lengths")),
      page_table(arguments.tensor("page_table")),
      batch_rows(arguments.tensor("cache_batch_idx")),
      left_padding(arguments.tensor("cache_leftpad")),
      new_k(arguments.tensor("k")),
      new_v(arguments.tensor("v")) {}

AttentionInputs CacheInputs::tokens(const Values& arguments) {
  return AttentionInputs({{"q", arguments["q"]},
                          {"k", arguments["k_cache"]},
                          {"v", arguments["v_cache"]},
                          {"cu_seqlens_q", arguments["cu_seqlens_q"]},
                          {"max_seqlen_q", arguments["max_seqlen_q"]},
                          {"max_seqlen_k", 0}});
}

c10::SymDimVector CacheInputs::check(const AttentionInputs& tokens, const Values& options) const {
  const Tensor& q = tokens.q;
  check_tokens(q, "q", q, tokens.ragged());
  check_caches(tokens);
  if (tokens.ragged()) check_integers(tokens.queries.offsets, "cu_seqlens_q", q);
  const c10::SymInt batch =
      tokens.ragged() ? tokens.queries.offsets.sym_size(0) - 1 : q.sym_size(0);
  if (tokens.ragged()) check_side(tokens.queries, "q", q, batch);
  check_per_sequence(lengths, "lengths", q, batch);
  check_per_sequence(left_padding, "cache_leftpad", q, batch);
  check_per_sequence(batch_rows, "cache_batch_idx", q, batch);

  c10::SymInt slots = tokens.k.sym_size(1);
  if (page_table.defined()) {
    TORCH_CHECK_VALUE(!batch_rows.defined(),
                      "cache_batch_idx got a value; beside a page table it takes None");
    check_page_table(page_table, tokens.k, batch);
    slots *= page_table.sym_size(1);
  } else if (batch_rows.defined()) {
    check_int32(batch_rows, "cache_batch_idx");
  } else {
    TORCH_CHECK_VALUE(may_equal(tokens.k.sym_size(0), batch), "k_cache got shape ",
                      tokens.k.sym_sizes(), "; without a page table it takes the slots of ", batch,
                      " sequences");
  }

  if (new_k.defined()) {
    check_tokens(new_k, "k", q, tokens.ragged());
    check_tokens(new_v, "v", q, tokens.ragged());
    const c10::SymInt count = tokens.ragged() ? q.sym_size(0) : new_k.sym_size(1);
    check_new(new_k, "k", tokens, tokens.k, count);
    check_new(new_v, "v", tokens, tokens.v, count);
  }
  c10::SymDimVector shape{batch, q.sym_size(-2),
                          tokens.ragged() ? tokens.queries.longest : q.sym_size(1), slots};
  check_options(options, {shape, q.scalar_type(), q.device()});
  return shape;
}

}  // namespace warpmax::ops
