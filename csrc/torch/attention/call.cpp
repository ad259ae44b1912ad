#include "attention/call.h"

#include "attention/views.h"
#include "checks.h"
#include "cpu/attention/entry.h"
#include "warpmax/attention/plan/bias_tiles.h"
#include "warpmax/attention/plan/tangents.h"
#ifdef WARPMAX_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>

#include "warpmax/attention/cuda.h"
#endif

namespace warpmax::ops {
namespace {

constexpr int64_t kVectorFeatures = 8;  // 16 bytes of a half type, and a run of a fragment

// The same numbers with an adjacent last dimension, padded with zeros to `size`. What was
// broadcast stays so.
Tensor copied(const Tensor& tensor, int64_t size) {
  const Tensor own = unexpanded(tensor, tensor.dim() - 1);
  at::DimVector shape(own.sizes());
  shape.back() = size;
  const Tensor copy = size == own.size(-1) ? own.new_empty(shape) : own.new_zeros(shape);
  copy.narrow(-1, 0, own.size(-1)).copy_(own);
  shape.assign(tensor.sizes().begin(), tensor.sizes().end());
  shape.back() = size;
  return copy.expand(shape);
}

bool needs_vectors(const Tensor& tensor) { return tensor.is_cuda() && tensor.element_size() <= 4; }

int64_t whole_vectors(int64_t size) { return ceil_div(size, kVectorFeatures) * kVectorFeatures; }

int64_t kernel_features(const Tensor& tokens) {
  return needs_vectors(tokens) ? whole_vectors(tokens.size(-1)) : tokens.size(-1);
}

// Kernels are much faster on a bias, and on its gradient, if the rows start on 16-byte boundaries.
// That is worth a copy where the call is large and uses each element several times.
bool pays_to_align(const Tensor& bias, const attention::Params& params) {
  constexpr int64_t kFewestScores = 1 << 23;
  constexpr int64_t kFewestUses = 4;
  const int64_t* size = params.size;
  if (scores_of(bias).has_vector_rows(static_cast<int>(bias.element_size())) ||
      size[kKey] <= attention::kShortTokens)
    return false;
  const int64_t rows = size[kBatch] * size[kHead] * size[kQuery];
  return rows >= kFewestScores / size[kKey] &&
         rows >= kFewestUses * unexpanded(bias, bias.dim() - 1).numel() / size[kKey];
}

// Where a GPU's kernels best add up a bias's gradient: in `result`, in aligned rows, or in fp64 if
// fp32 has more additions than its accuracy allows.
Tensor bias_sums_for(const Tensor& result, const attention::Params& params, bool deterministic) {
  if (!result.defined() || !result.is_cuda()) return result;
  const int64_t keys = params.size[kKey];
  if (size_of(params.type) == 2 && pays_to_align(result, params))
    return copied(result, whole_vectors(keys)).narrow(-1, 0, keys);
  if (!attention::suits_fp32_kernels(params) ||
      rows_sharing(params, scores_of(result)) <= attention::kMostFp32BiasRows)
    return result;
  if (!deterministic) return result.new_zeros(result.sizes(), at::kDouble);
  // A row for each of the scores' takes at most twice q's memory here, and spares a second kernel.
  const bool unshares = keys <= 2 * params.head_size && keys <= attention::kShortTokens;
  return unshares ? result.new_zeros(params.size) : result;
}

bool is_addressable(const Tensor& tokens) {
  const int64_t size = kernel_features(tokens);
  return size == tokens.size(-1) &&
         (needs_vectors(tokens)
              ? tokens_of(tokens).has_vector_rows(static_cast<int>(tokens.element_size()))
              : size == 1 || tokens.stride(-1) == 1);
}

Tensor addressable(const Tensor& tokens) {
  if (!tokens.defined() || is_addressable(tokens)) return tokens;
  return copied(tokens, kernel_features(tokens));
}

attention::Integers integers_of(Tensor& tensor) {
  if (!tensor.defined()) return {};
  tensor = tensor.contiguous();
  return {tensor.const_data_ptr(), tensor.scalar_type() == at::kLong};
}

attention::Packing packing_of(PackedSide& side, const Tensor& tokens) {
  return {integers_of(side.offsets), integers_of(side.used), static_cast<int32_t>(tokens.size(0))};
}

// The kernels take a row's runs as adjacent pairs of int32. A copy replaces the one in `options`.
attention::Ranges ranges_of(Values& options) {
  if (!options.has("ranges")) return {};
  Tensor ranges = options.tensor("ranges");
  const int64_t runs = ranges.size(-2);
  if (ranges.scalar_type() != at::kInt || ranges.stride(-1) != 1 ||
      (runs > 1 && ranges.stride(-2) != 2)) {
    ranges = unexpanded(ranges, ranges.dim() - 2).clamp(0, INT32_MAX).to(at::kInt).contiguous();
    options.set("ranges", ranges);
  }
  return {scores_of(ranges.select(-1, 0)), static_cast<int>(runs)};
}

attention::HiddenBlocks hidden_blocks_of(const Values& options) {
  if (!options.has("hide_blocks")) return {};
  return attention::HiddenBlocks::make(scores_of(options.tensor("hide_blocks")),
                                       options["block_rows"].toSymInt().expect_int(),
                                       options["block_keys"].toSymInt().expect_int());
}

// A result, or a stand-in for it with the padded rows that the kernels write.
class PaddedResult {
 public:
  explicit PaddedResult(const Tensor& result) : result_(result), padded_(result) {
    if (!result.defined() || kernel_features(result) == result.size(-1)) return;
    at::DimVector shape(result.sizes());
    shape.back() = kernel_features(result);
    padded_ = result.new_empty(shape);
  }

  View view() const { return tokens_of(padded_); }

  void finish() const {
    if (!padded_.is_same(result_)) result_.copy_(padded_.narrow(-1, 0, result_.size(-1)));
  }

 private:
  Tensor result_;
  Tensor padded_;
};

#ifdef WARPMAX_WITH_CUDA
attention::Device current_gpu() {
  attention::Device gpu;
  check_launch(attention::cuda_backend::current_device(gpu));
  return gpu;
}

c10::DataPtr workspace(int64_t bytes) {
  return c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
}
#endif

void launch_forward(const attention::ChunkedParams& params, [[maybe_unused]] at::Device device) {
#ifdef WARPMAX_WITH_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    if (params.is_chunked()) {
      const attention::ChunkedPlan plan = attention::make_chunked_plan(params, current_gpu());
      return check_launch(attention::cuda_backend::forward(params, plan,
                                                           workspace(plan.workspace_bytes()).get(),
                                                           c10::cuda::getCurrentCUDAStream()));
    }
    const attention::Plan plan = attention::make_plan(params, current_gpu());
    return check_launch(attention::cuda_backend::forward(
        params, plan, workspace(plan.workspace.bytes()).get(), c10::cuda::getCurrentCUDAStream()));
  }
#endif
  attention::cpu_backend::forward(params);
}

void launch_backward(const attention::Params& params, const attention::Gradients& grad,
                     [[maybe_unused]] at::Device device) {
#ifdef WARPMAX_WITH_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    const attention::BackwardPlan plan = attention::make_backward_plan(params, grad, current_gpu());
    return check_launch(attention::cuda_backend::backward(params, grad, plan,
                                                          workspace(plan.workspace_bytes()).get(),
                                                          c10::cuda::getCurrentCUDAStream()));
  }
#endif
  attention::cpu_backend::backward(params, grad);
}

void launch_tangents([[maybe_unused]] const attention::Params& params,
                     [[maybe_unused]] const attention::Tangents& tangent,
                     [[maybe_unused]] const attention::Gradients& grad,
                     [[maybe_unused]] at::Device device) {
#ifdef WARPMAX_WITH_CUDA
  const c10::cuda::CUDAGuard guard(device);
  const attention::TangentPlan plan = attention::make_tangent_plan(params, grad, current_gpu());
  check_launch(attention::cuda_backend::find_tangents(params, tangent, grad, plan,
                                                      workspace(plan.workspace_bytes()).get(),
                                                      c10::cuda::getCurrentCUDAStream()));
#endif
}

}  // namespace

Tensor unexpanded(Tensor tensor, int64_t dims) {
  for (int64_t dim = 0; dim < dims; ++dim) {
    if (known_equal(tensor.sym_stride(dim), 0) && known_at_least(tensor.sym_size(dim), 2))
      tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

void check_addressable(const Tensor& tokens, const char* name) {
  TORCH_CHECK_VALUE(
      tokens.numel() == 0 || is_addressable(tokens), name, " got shape ", tokens.sizes(),
      " and strides ", tokens.strides(), " at the offset ", tokens.storage_offset(),
      "; it is never copied, so it takes adjacent features",
      needs_vectors(tokens) ? ", a multiple of 8 of them, on 16-byte boundaries" : "");
}

AttentionCall::AttentionCall(AttentionInputs inputs, Values options, at::IntArrayRef scores)
    : inputs_(std::move(inputs)), options_(std::move(options)) {
  check_back_end(inputs_.q.device());
  const at::ScalarType type = inputs_.q.scalar_type();
  for (Tensor* tokens : {&inputs_.q, &inputs_.k, &inputs_.v}) *tokens = addressable(*tokens);
  std::copy(scores.begin(), scores.end(), params_.size);
  if (const Tensor bias = options_.tensor("bias");
      inputs_.q.is_cuda() && scores_of(bias).strides.along[kKey] != 0) {
    const int64_t keys = bias.size(-1);
    if (bias.element_size() == 2 && pays_to_align(bias, params_)) {
      options_.set("bias", copied(bias, whole_vectors(keys)).narrow(-1, 0, keys));
    } else if (bias.stride(-1) != 1) {
      options_.set("bias", copied(bias, keys));
    }
  }
  params_.key_heads = inputs_.k.size(-2);
  params_.head_size = static_cast<int>(inputs_.q.size(-1));
  params_.value_size = static_cast<int>(inputs_.v.size(-1));
  params_.type = dtype_of(type);
  params_.q = tokens_of(inputs_.q);
  params_.k = tokens_of(inputs_.k);
  params_.v = tokens_of(inputs_.v);
  if (inputs_.ragged()) {
    params_.packed_queries = packing_of(inputs_.queries, inputs_.q);
    params_.packed_keys = packing_of(inputs_.keys, inputs_.k);
    params_.size[kQuery] = smaller(params_.size[kQuery], inputs_.q.size(0));
    params_.size[kKey] = smaller(params_.size[kKey], inputs_.k.size(0));
    TORCH_CHECK_VALUE(larger(params_.size[kQuery], params_.size[kKey]) <= attention::kMaxLength,
                      "max_seqlen_q and max_seqlen_k take at most ", attention::kMaxLength);
  }
  set_options(params_, options_, type, [](View& view, const Tensor& tensor, int lacking) {
    view = lacking == 0 ? scores_of(tensor) : view_along(tensor, {kHead, kBatch});
  });
  params_.ranges = ranges_of(options_);
  params_.hide_blocks = hidden_blocks_of(options_);
  params_.window = window_of(options_);
  params_.batch_invariant = options_.flag("batch_invariant");
  params_.dropout = attention::Dropout::make(seed_of(options_), dropout_p_of(options_));
  if (params_.dropout.seed != nullptr && options_.has("dropout_scale"))
    params_.dropout.keep_scale = Real(options_["dropout_scale"].toDouble());
}

void AttentionCall::set_results(const AttentionResults& results, const View& out) {
  params_.out = out;
  params_.lse = rows_of(results.lse);
  params_.lse_residual = rows_of(results.lse_residual);
  params_.probs = scores_of(results.probs);
  params_.row_maxima = rows_of(results.row_maxima);
  if (params_.dropout.seed != nullptr) params_.dropout.seed_copy = results.seed_copy;
  // The kernels give no residual to tokens that are in no sequence.
  if (inputs_.ragged() && params_.lse_residual) results.lse_residual.zero_();
}

void AttentionCall::forward(const AttentionResults& results) {
  const PaddedResult out(results.out);
  set_results(results, out.view());
  launch_forward(params_, inputs_.q.device());
  out.finish();
}

void AttentionCall::forward(CacheInputs cache, const AttentionResults& results) {
  attention::Cache& view = params_.cache;
  view.lengths = integers_of(cache.lengths);
  view.left_padding = integers_of(cache.left_padding);
  Tensor table = cache.batch_rows.defined() ? cache.batch_rows.unsqueeze(1) : cache.page_table;
  const int64_t page_size = inputs_.k.size(1);
  const int64_t entries = table.defined() ? table.size(1) : 1;
  if (table.defined()) {
    if (entries > 1 && table.stride(1) != 1) table = table.contiguous();
    view.page_table = table.const_data_ptr<int32_t>();
    view.table_stride = table.stride(0);
  }
  view.pages = inputs_.k.size(0);
  view.page_size = Divisor(larger<int64_t>(page_size, 1));
  params_.size[kKey] =
      smaller(smaller(entries, attention::kMaxLength) * page_size, attention::kMaxLength);
  if (cache.new_k.defined()) {
    view.new_k = tokens_of(cache.new_k = addressable(cache.new_k));
    view.new_v = tokens_of(cache.new_v = addressable(cache.new_v));
    if (!inputs_.ragged()) view.new_keys = static_cast<int32_t>(cache.new_k.size(1));
  }
  forward(results);
}

void AttentionCall::backward(const AttentionResults& results, const AttentionGradients& gradients,
                             bool deterministic) {
  if (!attention::has_scores(params_)) {
    for (const Tensor& result : {gradients.q, gradients.k, gradients.v}) result.zero_();
    if (!gradients.sink.defined()) return;
    // Where there is a row, its `lse` is the sink.
    gradients.sink.zero_();
    if (gradients.lse.defined())
      gradients.sink.add_(gradients.lse).masked_fill_(results.lse.isneginf(), 0);
    return;
  }
  const Tensor out = addressable(results.out);
  const Tensor grad_out = addressable(gradients.out);
  const PaddedResult grad_q(gradients.q);
  const PaddedResult grad_k(gradients.k);
  const PaddedResult grad_v(gradients.v);
  const Tensor grad_bias = bias_sums_for(gradients.bias, params_, deterministic);
  const bool bias_is_fp64 =
      grad_bias.defined() && grad_bias.scalar_type() != gradients.bias.scalar_type();
  params_.out = tokens_of(out);
  params_.lse = rows_of(results.lse);
  params_.lse_residual = rows_of(results.lse_residual);
  launch_backward(
      params_,
      {tokens_of(grad_out), rows_of(gradients.lse), grad_q.view(), grad_k.view(), grad_v.view(),
       scores_of(grad_bias), rows_of(gradients.sink), deterministic, bias_is_fp64},
      out.device());
  for (const PaddedResult* result : {&grad_q, &grad_k, &grad_v}) result->finish();
  if (!grad_bias.is_same(gradients.bias))
    gradients.bias.copy_(grad_bias.sum_to_size(gradients.bias.sizes()));
}

void AttentionCall::find_tangents(const AttentionResults& results,
                                  const AttentionTangents& tangents,
                                  const AttentionGradients& gradients) {
  if (!attention::has_scores(params_)) {
    for (const Tensor& result :
         {tangents.out, tangents.lse, gradients.q, gradients.k, gradients.v, gradients.sink}) {
      if (result.defined()) result.zero_();
    }
    return forward(results);
  }
  const Tensor along_q = addressable(tangents.q);
  const Tensor along_k = addressable(tangents.k);
  const Tensor along_v = addressable(tangents.v);
  const Tensor grad_out = addressable(gradients.out);
  const PaddedResult out(results.out);
  const PaddedResult tangent_out(tangents.out);
  const PaddedResult grad_q(gradients.q);
  const PaddedResult grad_k(gradients.k);
  const PaddedResult grad_v(gradients.v);
  set_results(results, out.view());
  launch_tangents(params_,
                  {tokens_of(along_q), tokens_of(along_k), tokens_of(along_v), tangent_out.view(),
                   rows_of(tangents.lse)},
                  {.out = tokens_of(grad_out),
                   .lse = rows_of(gradients.lse),
                   .q = grad_q.view(),
                   .k = grad_k.view(),
                   .v = grad_v.view(),
                   .sink = rows_of(gradients.sink)},
                  inputs_.q.device());
  for (const PaddedResult* result : {&out, &tangent_out, &grad_q, &grad_k, &grad_v})
    result->finish();
}

}  // namespace warpmax::ops
