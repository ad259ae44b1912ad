#include <cmath>
#include <cstdio>

#include "arguments.h"
#include "warpmax/attention/cuda.h"

namespace warpmax::c_api {
namespace {

using attention::ChunkedParams;
using attention::Params;
using Given = warpmax_attention_params;

Given read_params(const Given* given) {
  return read_struct(given, "params", offsetof(Given, deterministic) + sizeof(int32_t));
}

// So that the plans can count tiles and bytes in 64 bits.
void require_rows(double of_queries, double of_keys) {
  require(larger(of_queries, of_keys) < 0x1p40, "the sizes give over 2^40 rows");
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
  require_rows(1.0 * given.batch * given.heads * given.queries,
               1.0 * given.batch * given.key_heads * given.keys);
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
  if (given.cache_lengths != nullptr) {
    require(given.cu_seqlens_k == nullptr && given.seqused_k == nullptr,
            "a cache takes cache_lengths, and neither cu_seqlens_k nor seqused_k");
  } else {
    require((given.cu_seqlens_q == nullptr) == (given.cu_seqlens_k == nullptr),
            "one of cu_seqlens_q and cu_seqlens_k is null; a ragged batch takes both");
  }
  if (given.cu_seqlens_q == nullptr) {
    require(given.seqused_q == nullptr && given.seqused_k == nullptr, "seqused needs cu_seqlens");
    return;
  }
  require(!params.bias && !params.hide && given.probs.data == nullptr,
          "a ragged batch takes no bias, hide or probs");
  require_size(given.total_queries, "total_queries", 0, attention::kMaxTokens);
  require_size(given.total_keys, "total_keys", 0, attention::kMaxTokens);
  require_rows(1.0 * given.heads * given.total_queries, 1.0 * given.key_heads * given.total_keys);
  const bool wide = given.offsets_are_int64 != 0;
  params.packed_queries = {{given.cu_seqlens_q, wide},
                           {given.seqused_q, wide},
                           static_cast<int32_t>(given.total_queries)};
  params.packed_keys = {
      {given.cu_seqlens_k, wide}, {given.seqused_k, wide}, static_cast<int32_t>(given.total_keys)};
}

enum class Use : uint8_t { kRead, kWritten };

View tokens_of(const Params& params, const warpmax_tensor& tensor, const char* name,
               RowIndex<int64_t> sizes, Use use) {
  const int bytes = size_of(params.type);
  const auto rows = {sizes.batch, sizes.head, sizes.query};
  require(tensor.data != nullptr || sizes.batch * sizes.query == 0, name, ".data is null");
  const View view = view_of(tensor, name, bytes, rows);
  require(!view || bytes > 2 || view.has_vector_rows(bytes), name,
          " has rows off a 16-byte boundary; half types take strides that are multiples of 8");
  if (use == Use::kWritten) require_writable(view, name, rows);
  return view;
}

View tokens_of(const Params& params, const warpmax_tensor& tensor, const char* name, Axis side,
               Use use) {
  const bool queries = side == kQuery;
  return tokens_of(params, tensor, name,
                   {params.out_batches(), queries ? params.size[kHead] : params.key_heads,
                    queries ? params.out_tokens() : params.key_tokens()},
                   use);
}

View rows_of(const Params& params, const warpmax_tensor& tensor, const char* name, int bytes,
             Use use) {
  const auto rows = {params.tokens_are_a_bound ? params.size[kBatch] : params.out_batches(),
                     params.size[kHead], params.out_tokens()};
  const View view = view_of(tensor, name, bytes, rows);
  if (use == Use::kWritten) require_writable(view, name, rows);
  return view;
}

void set_pages(attention::Cache& cache, const Given& given) {
  cache.pages = given.batch;
  cache.page_size = Divisor(larger<int64_t>(given.keys, 1));
  if (given.page_table == nullptr) return;
  require(reinterpret_cast<uintptr_t>(given.page_table) % sizeof(int32_t) == 0,
          "page_table is off a 4-byte boundary");
  require_size(cache.table_stride = given.page_table_stride, "page_table_stride", 0, INT32_MAX);
  require_size(cache.pages = given.pages, "pages", 0, INT32_MAX);
  require_size(given.page_size, "page_size", 1, attention::kMaxLength);
  require(given.page_size % attention::kPageMultiple == 0 && given.keys % given.page_size == 0,
          "page_size got ", given.page_size, "; it takes a multiple of ", attention::kPageMultiple,
          " that divides the ", given.keys, " keys");
  cache.page_size = Divisor(given.page_size);
  cache.page_table = given.page_table;
}

void set_cache(ChunkedParams& params, const Given& given) {
  require(!params.bias && !params.hide && given.probs.data == nullptr,
          "a cache takes no bias, hide or probs");
  require(given.ranges.data == nullptr && given.hide_blocks.data == nullptr,
          "a cache takes no ranges or hide_blocks");
  const bool appends = given.new_k.data != nullptr;
  require(appends == (given.new_v.data != nullptr),
          "one of new_k.data and new_v.data is null; appending takes both");
  attention::Cache& cache = params.cache;
  cache.lengths = {given.cache_lengths, given.offsets_are_int64 != 0};
  set_pages(cache, given);
  const RowIndex<int64_t> slots{cache.pages, given.key_heads,
                                given.page_table != nullptr ? given.page_size : given.keys};
  params.k = tokens_of(params, given.k, "k", slots, appends ? Use::kWritten : Use::kRead);
  params.v = tokens_of(params, given.v, "v", slots, appends ? Use::kWritten : Use::kRead);
  if (!appends) return;
  const RowIndex<int64_t> added{params.out_batches(), given.key_heads, params.out_tokens()};
  cache.new_k = tokens_of(params, given.new_k, "new_k", added, Use::kRead);
  cache.new_v = tokens_of(params, given.new_v, "new_v", added, Use::kRead);
  if (!params.ragged()) cache.new_keys = static_cast<int32_t>(given.queries);
}

void set_keys(ChunkedParams& params, const Given& given) {
  if (given.cache_lengths != nullptr) return set_cache(params, given);
  require(given.page_table == nullptr && given.new_k.data == nullptr && given.new_v.data == nullptr,
          "page_table, new_k and new_v need cache_lengths");
  params.k = tokens_of(params, given.k, "k", kKey, Use::kRead);
  params.v = tokens_of(params, given.v, "v", kKey, Use::kRead);
}

void set_tensors(ChunkedParams& params, const Given& given) {
  const int working = working_bytes(params.type);
  params.q = tokens_of(params, given.q, "q", kQuery, Use::kRead);
  set_keys(params, given);
  params.out = tokens_of(params, given.out, "out", kQuery, Use::kWritten);
  params.lse = rows_of(params, given.lse, "lse", working, Use::kWritten);
  params.lse_residual = rows_of(params, given.lse_residual, "lse_residual", working, Use::kWritten);
  params.row_maxima = rows_of(params, given.row_maxima, "row_maxima", working, Use::kWritten);
  params.probs = rows_of(params, given.probs, "probs", size_of(params.type), Use::kWritten);
  require(params.lse || !params.lse_residual, "lse_residual needs lse");
}

void set_compact_masks(Params& params, const Given& given) {
  if (given.ranges.data != nullptr) {
    require_size(given.runs, "runs", 1, attention::kMaxRuns);
    params.ranges = {rows_of(params, given.ranges, "ranges", sizeof(int32_t), Use::kRead),
                     given.runs};
  }
  if (given.hide_blocks.data == nullptr) return;
  require(!params.ragged(), "a ragged batch takes no hide_blocks");
  for (const auto& [side, name] :
       {std::pair{given.block_rows, "block_rows"}, std::pair{given.block_keys, "block_keys"}}) {
    require(side > 0 && side % attention::kBlockUnit == 0, name, " got ", side,
            "; it takes a positive multiple of ", attention::kBlockUnit);
  }
  const int64_t rows = (given.queries - 1) / given.block_rows + 1;
  params.hide_blocks = attention::HiddenBlocks::make(
      view_of(given.hide_blocks, "hide_blocks", 1, {given.batch, given.heads, rows}),
      given.block_rows, given.block_keys);
}

attention::Gradients gradients_of(const Params& params, const Given& given) {
  require(given.grad_bias.data == nullptr || params.bias, "grad_bias needs a bias");
  require(given.grad_sink.data == nullptr || params.sink, "grad_sink needs a sink");
  const int working = working_bytes(params.type);
  return {tokens_of(params, given.grad_out, "grad_out", kQuery, Use::kRead),
          rows_of(params, given.grad_lse, "grad_lse", working, Use::kRead),
          tokens_of(params, given.grad_q, "grad_q", kQuery, Use::kWritten),
          tokens_of(params, given.grad_k, "grad_k", kKey, Use::kWritten),
          tokens_of(params, given.grad_v, "grad_v", kKey, Use::kWritten),
          rows_of(params, given.grad_bias, "grad_bias", working, Use::kRead),
          rows_of(params, given.grad_sink, "grad_sink", working, Use::kWritten),
          given.deterministic != 0};
}

attention::Gradients backward_gradients_of(const Params& params, const Given& given) {
  require(given.cache_lengths == nullptr, "cache_lengths is set; a cache has no backward pass");
  require(attention::has_scores(params),
          "the sizes give no scores; the backward pass takes at least one");
  require(given.lse.data != nullptr, "lse.data is null; the backward pass reads it");
  return gradients_of(params, given);
}

attention::Tangents tangents_of(const ChunkedParams& params, const Given& given) {
  require(size_of(params.type) == 2, "dtype got ", given.dtype, "; tangents take a half type");
  require_size(larger(given.head_size, given.value_size), "the larger head size", 1,
               attention::kMaxTangentHeadSize);
  require(!params.is_chunked() && !params.probs && !params.row_maxima &&
              given.grad_bias.data == nullptr,
          "tangents take no cache, batch_invariant, probs, row_maxima or grad_bias");
  require(attention::has_scores(params), "the sizes give no scores; tangents take at least one");
  const auto direction = [&](const warpmax_tensor& tensor, const char* name, Axis side) {
    return tensor.data == nullptr ? View{} : tokens_of(params, tensor, name, side, Use::kRead);
  };
  return {direction(given.tangent_q, "tangent_q", kQuery),
          direction(given.tangent_k, "tangent_k", kKey),
          direction(given.tangent_v, "tangent_v", kKey),
          tokens_of(params, given.tangent_out, "tangent_out", kQuery, Use::kWritten),
          rows_of(params, given.tangent_lse, "tangent_lse", sizeof(float), Use::kWritten)};
}

attention::Gradients tangent_gradients_of(const Params& params, const Given& given) {
  if (given.grad_out.data == nullptr) return {};
  require(!params.active().transform, "softcap is set; the gradients' tangents take none");
  return gradients_of(params, given);
}

ChunkedParams params_of(const Given& given, bool tokens_are_a_bound = false) {
  ChunkedParams params;
  params.tokens_are_a_bound = tokens_are_a_bound;
  set_sizes(params, given);
  const warpmax_score_options options =
      read_options(given.options, 1 / std::sqrt(params.head_size));
  set_options(params, options, params.type, params.size);
  params.window = window_of(options);
  params.dropout = attention::Dropout::make(options.dropout_seed, options.dropout_p);
  set_packing(params, given);
  set_tensors(params, given);
  set_compact_masks(params, given);
  params.batch_invariant = given.batch_invariant != 0;
  if (params.is_chunked()) {
    require(!params.row_maxima, "row_maxima is set; a cache or batch_invariant takes none");
    require(options.dropout_p == 0, "dropout_p got ", options.dropout_p,
            "; with a cache or batch_invariant it takes 0");
    require_size(larger(given.head_size, given.value_size), "the larger head size", 1,
                 attention::kMaxChunkedHeadSize);
  }
  return params;
}

attention::Device current_gpu() {
  attention::Device device;
  require_success(attention::cuda_backend::current_device(device));
  return device;
}

void require_workspace(const Given& given, size_t bytes) {
  require(reinterpret_cast<uintptr_t>(given.workspace) % 16 == 0,
          "workspace is off a 16-byte boundary");
  const size_t has = given.workspace == nullptr ? 0 : given.workspace_bytes;
  require(bytes <= has, "workspace got ", has, " bytes; this call takes ", bytes);
}

void forward(const Given& given, cudaStream_t stream, bool tokens_are_a_bound = false) {
  const ChunkedParams params = params_of(given, tokens_are_a_bound);
  if (params.is_chunked()) {
    const attention::ChunkedPlan plan = make_chunked_plan(params, current_gpu());
    require_workspace(given, plan.workspace_bytes());
    return require_success(attention::cuda_backend::forward(params, plan, given.workspace, stream));
  }
  const attention::Plan plan = make_plan(params, current_gpu(), given.workspace != nullptr);
  require_workspace(given, plan.workspace.bytes());
  require_success(attention::cuda_backend::forward(params, plan, given.workspace, stream));
}

void backward(const Given& given, cudaStream_t stream) {
  const Params params = params_of(given);
  const attention::Gradients grad = backward_gradients_of(params, given);
  const attention::BackwardPlan plan = make_backward_plan(params, grad, current_gpu());
  require_workspace(given, plan.workspace_bytes());
  require_success(attention::cuda_backend::backward(params, grad, plan, given.workspace, stream));
}

struct TangentCall {
  ChunkedParams params;
  attention::Tangents tangent;
  attention::Gradients grad;
  attention::TangentPlan plan;

  explicit TangentCall(const Given& given)
      : params(params_of(given)),
        tangent(tangents_of(params, given)),
        grad(tangent_gradients_of(params, given)),
        plan(make_tangent_plan(params, grad, current_gpu())) {}
};

void find_tangents(const Given& given, cudaStream_t stream) {
  const auto [params, tangent, grad, plan] = TangentCall(given);
  require_workspace(given, plan.workspace_bytes());
  require_success(
      attention::cuda_backend::find_tangents(params, tangent, grad, plan, given.workspace, stream));
}

}  // namespace
}  // namespace warpmax::c_api

using warpmax::c_api::guarded;

warpmax_status warpmax_attention_forward_workspace(const warpmax_attention_params* params,
                                                   size_t* bytes) {
  using namespace warpmax::c_api;
  return guarded([&] {
    require(bytes != nullptr, "bytes is null");
    const ChunkedParams call = params_of(read_params(params));
    *bytes = call.is_chunked() ? make_chunked_plan(call, current_gpu()).workspace_bytes()
                               : make_plan(call, current_gpu()).workspace.bytes();
  });
}

warpmax_status warpmax_attention_backward_workspace(const warpmax_attention_params* params,
                                                    size_t* bytes) {
  using namespace warpmax::c_api;
  return guarded([&] {
    require(bytes != nullptr, "bytes is null");
    const Given given = read_params(params);
    const Params call = params_of(given);
    const warpmax::attention::Gradients grad = backward_gradients_of(call, given);
    *bytes = make_backward_plan(call, grad, current_gpu()).workspace_bytes();
  });
}

warpmax_status warpmax_attention_tangents_workspace(const warpmax_attention_params* params,
                                                    size_t* bytes) {
  using namespace warpmax::c_api;
  return guarded([&] {
    require(bytes != nullptr, "bytes is null");
    *bytes = TangentCall(read_params(params)).plan.workspace_bytes();
  });
}

warpmax_status warpmax_attention_tangents(const warpmax_attention_params* params,
                                          cudaStream_t stream) {
  using namespace warpmax::c_api;
  return guarded([&] { find_tangents(read_params(params), stream); });
}

warpmax_status warpmax_attention_backward(const warpmax_attention_params* params,
                                          cudaStream_t stream) {
  return guarded([&] { warpmax::c_api::backward(warpmax::c_api::read_params(params), stream); });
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
