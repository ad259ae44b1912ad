#include <cmath>
#include <cstdio>

#include "arguments.h"
#include "warpmax/attention/cuda.h"

namespace warpmax::c_api {
namespace {

using attention::Params;
using Given = warpmax_attention_params;

Given read_params(const Given* given) {
  return read_struct(given, "params", offsetof(Given, workspace_bytes) + sizeof(size_t));
}

void set_sizes(Params& params, const Given& given) {
  params.type = dtype_of(given.dtype);
  require_size(params.size[kBatch] = given.batch, "batch", 0, INT32_MAX);
  require_size(params.size[kHead] = given.heads, "heads", 1, INT32_MAX);
  require_size(params.key_heads = given.key_heads, "key_heads", 1, given.heads);
  require(given.heads % given.key_heads == 0, "key_heads got ", given.key_heads,
          "; it takes a number that divides the ", given.heads, " heads");
  require_size(params.size[kQuery] = given.queries, "queries", 0, attention::kMaxLength);
  require_size(params.size[kKey] = given.keys, "keys", 0, attention::kMaxLength);
  require(1.0 * given.batch * given.heads * given.queries < 0x1p40,
          "the sizes give over 2^40 rows");
  for (const auto& [size, name] :
       {std::pair{given.head_size, "head_size"}, std::pair{given.value_size, "value_size"}}) {
    require_size(size, name, 1, attention::kMaxHeadSize);
    require(size_of(params.type) > 2 || size % 8 == 0, name, " got ", size,
            "; half types take a multiple of 8");
  }
  params.head_size = static_cast<int>(given.head_size);
  params.value_size = static_cast<int>(given.value_size);
}

void set_packing(Params& params, const Given& given) {
  require((given.cu_seqlens_q == nullptr) == (given.cu_seqlens_k == nullptr),
          "one of cu_seqlens_q and cu_seqlens_k is null; a ragged batch takes both");
  if (given.cu_seqlens_q == nullptr) {
    require(given.seqused_q == nullptr && given.seqused_k == nullptr, "seqused needs cu_seqlens");
    return;
  }
  require(!params.bias && !params.hide && given.probs.data == nullptr,
          "a ragged batch takes no bias, hide or probs");
  require_size(given.total_queries, "total_queries", 0, attention::kMaxTokens);
  require_size(given.total_keys, "total_keys", 0, attention::kMaxTokens);
  const bool wide = given.offsets_are_int64 != 0;
  params.packed_queries = {{given.cu_seqlens_q, wide},
                           {given.seqused_q, wide},
                           static_cast<int32_t>(given.total_queries)};
  params.packed_keys = {
      {given.cu_seqlens_k, wide}, {given.seqused_k, wide}, static_cast<int32_t>(given.total_keys)};
}

void set_tensors(Params& params, const Given& given) {
  const int bytes = size_of(params.type);
  const int64_t batches = params.out_batches();
  const int64_t queries = params.out_tokens();
  const int64_t keys = params.ragged() ? given.total_keys : given.keys;
  const auto tokens = [&](const warpmax_tensor& tensor, const char* name, int64_t heads,
                          int64_t count) {
    require(tensor.data != nullptr || batches * count == 0, name, ".data is null");
    const View view = view_of(tensor, name, bytes, {batches, heads, count});
    require(!view || bytes > 2 || view.has_vector_rows(bytes), name,
            " has rows off a 16-byte boundary; half types take strides that are multiples of 8");
    return view;
  };
  params.q = tokens(given.q, "q", given.heads, queries);
  params.k = tokens(given.k, "k", given.key_heads, keys);
  params.v = tokens(given.v, "v", given.key_heads, keys);
  params.out = tokens(given.out, "out", given.heads, queries);
  const auto rows = {batches, given.heads, queries};
  const auto lse_rows = {params.tokens_are_a_bound ? given.batch : batches, given.heads, queries};
  params.lse = view_of(given.lse, "lse", working_bytes(params.type), lse_rows);
  params.probs = view_of(given.probs, "probs", bytes, rows);
  require_writable(params.out, "out", rows);
  require_writable(params.lse, "lse", rows);
  require_writable(params.probs, "probs", rows);
}

Params params_of(const Given& given, bool tokens_are_a_bound = false) {
  Params params;
  params.tokens_are_a_bound = tokens_are_a_bound;
  set_sizes(params, given);
  const warpmax_score_options options =
      read_options(given.options, 1 / std::sqrt(params.head_size));
  set_options(params, options, params.type, params.size);
  params.window = window_of(options);
  params.dropout = attention::Dropout::make(options.dropout_seed, options.dropout_p);
  set_packing(params, given);
  set_tensors(params, given);
  return params;
}

attention::Plan plan_for(const Params& params, bool has_workspace) {
  attention::Device device;
  require_success(attention::cuda_backend::current_device(device));
  return attention::make_plan(params, device, has_workspace);
}

void forward(const Given& given, cudaStream_t stream, bool tokens_are_a_bound = false) {
  const Params params = params_of(given, tokens_are_a_bound);
  require(reinterpret_cast<uintptr_t>(given.workspace) % 16 == 0,
          "workspace is off a 16-byte boundary");
  const attention::Plan plan = plan_for(params, given.workspace != nullptr);
  require(static_cast<size_t>(plan.workspace.bytes()) <= given.workspace_bytes,
          "workspace_bytes got ", given.workspace_bytes, "; this call takes ",
          plan.workspace.bytes());
  require_success(attention::cuda_backend::forward(params, plan, given.workspace, stream));
}

}  // namespace
}  // namespace warpmax::c_api

using warpmax::c_api::guarded;

warpmax_status warpmax_attention_forward_workspace(const warpmax_attention_params* params,
                                                   size_t* bytes) {
  using namespace warpmax::c_api;
  return guarded([&] {
    require(bytes != nullptr, "bytes is null");
    *bytes = plan_for(params_of(read_params(params)), true).workspace.bytes();
  });
}

warpmax_status warpmax_attention_forward(const warpmax_attention_params* params,
                                         cudaStream_t stream) {
  return guarded([&] { warpmax::c_api::forward(warpmax::c_api::read_params(params), stream); });
}

void run_mha(void* q, void* k, void* v, void* o, void* softmax_lse, int32_t* cu_seqlens_q,
             int32_t* cu_seqlens_k, uint32_t q_batch_stride, uint32_t k_batch_stride,
             uint32_t v_batch_stride, uint32_t o_batch_stride, uint32_t q_row_stride,
             uint32_t k_row_stride, uint32_t v_row_stride, uint32_t o_row_stride,
             uint32_t q_head_stride, uint32_t k_head_stride, uint32_t v_head_stride,
             uint32_t o_head_stride, uint32_t b, uint32_t h, uint32_t h_k, uint32_t d,
             uint32_t /*d_rounded*/, float softmax_scale, uint32_t seqlen_q, uint32_t seqlen_k,
             uint32_t /*seqlen_q_rounded*/, uint32_t /*seqlen_k_rounded*/, int is_causal) {
  const auto most_tokens = [&](uint64_t longest) {
    return static_cast<int64_t>(
        warpmax::smaller<uint64_t>(b * longest, warpmax::attention::kMaxTokens));
  };
  const warpmax_score_options options{.struct_size = sizeof(warpmax_score_options),
                                      .scale = softmax_scale,
                                      .causal = is_causal,
                                      .align_top_left = 1};
  const warpmax_attention_params params{
      .dtype = WARPMAX_FLOAT16,
      .batch = b,
      .heads = h,
      .key_heads = h_k,
      .queries = seqlen_q,
      .keys = seqlen_k,
      .head_size = d,
      .value_size = d,
      .options = &options,
      .q = {q, q_batch_stride, q_head_stride, q_row_stride},
      .k = {k, k_batch_stride, k_head_stride, k_row_stride},
      .v = {v, v_batch_stride, v_head_stride, v_row_stride},
      .out = {o, o_batch_stride, o_head_stride, o_row_stride},
      .lse = {softmax_lse, static_cast<int64_t>(uint64_t{h} * seqlen_q), seqlen_q, 1},
      .cu_seqlens_q = cu_seqlens_q,
      .cu_seqlens_k = cu_seqlens_k,
      .total_queries = most_tokens(seqlen_q),
      .total_keys = most_tokens(seqlen_k)};
  if (guarded([&] { warpmax::c_api::forward(params, nullptr, true); }) != WARPMAX_OK) {
    std::fprintf(stderr, "warpmax: run_mha failed: %s\n", warpmax_last_error());
  }
}
