#include "attention_call.h"

#include <ATen/OpMathType.h>

#include "cpu/attention.h"
#include "operands.h"
#ifdef WARPMAX_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>

#include "warpmax/attention/cuda.h"
#endif

namespace warpmax::ops {
namespace {

constexpr int64_t kVectorFeatures = 8;  // 16 bytes of a half type

// The tensor's last dimensions, last first, lie along `axes`.
View view_of(const Tensor& tensor, std::initializer_list<Axis> axes) {
  View view;
  if (!tensor.defined()) return view;
  view.data = address_of(tensor);
  int64_t dim = tensor.dim();
  for (const Axis axis : axes) {
    if (--dim < 0) break;
    if (tensor.size(dim) != 1)
      view.strides.along[axis] = tensor.stride(dim) * tensor.element_size();
  }
  return view;
}

View tokens_of(const Tensor& tensor) { return view_of(tensor, {kKey, kHead, kQuery, kBatch}); }
View scores_of(const Tensor& tensor) { return view_of(tensor, {kKey, kQuery, kHead, kBatch}); }

// The same numbers with an adjacent last dimension, padded with zeros to `size`. What was
// broadcast stays so.
Tensor copied(const Tensor& tensor, int64_t size) {
  Tensor own = tensor;
  for (int64_t dim = 0; dim + 1 < own.dim(); ++dim) {
    if (own.stride(dim) == 0 && own.size(dim) > 1) own = own.narrow(dim, 0, 1);
  }
  at::DimVector shape(own.sizes());
  shape.back() = size;
  const Tensor copy = size == own.size(-1) ? own.new_empty(shape) : own.new_zeros(shape);
  copy.narrow(-1, 0, own.size(-1)).copy_(own);
  shape.assign(tensor.sizes().begin(), tensor.sizes().end());
  shape.back() = size;
  return copy.expand(shape);
}

bool needs_vectors(const Tensor& tensor) { return tensor.is_cuda() && tensor.element_size() == 2; }

int64_t kernel_features(const Tensor& tokens) {
  const int64_t size = tokens.size(-1);
  return needs_vectors(tokens) ? ceil_div(size, kVectorFeatures) * kVectorFeatures : size;
}

Tensor addressable(const Tensor& tokens) {
  const int64_t size = kernel_features(tokens);
  const bool fits =
      size == tokens.size(-1) && (needs_vectors(tokens) ? tokens_of(tokens).has_vector_rows(2)
                                                        : size == 1 || tokens.stride(-1) == 1);
  return fits ? tokens : copied(tokens, size);
}

attention::Integers integers_of(Tensor& tensor) {
  if (!tensor.defined()) return {};
  tensor = tensor.contiguous();
  return {tensor.const_data_ptr(), tensor.scalar_type() == at::kLong};
}

attention::Packing packing_of(PackedSide& side, const Tensor& tokens) {
  return {integers_of(side.offsets), integers_of(side.used), static_cast<int32_t>(tokens.size(0))};
}

void launch(const attention::Params& params, at::Device device) {
  check_back_end(device);
#ifdef WARPMAX_WITH_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    attention::Device gpu;
    check_launch(attention::cuda_backend::current_device(gpu));
    const attention::Plan plan = attention::make_plan(params, gpu);
    const c10::DataPtr workspace =
        c10::cuda::CUDACachingAllocator::get()->allocate(plan.workspace.bytes());
    return check_launch(attention::cuda_backend::forward(
        params, plan, workspace.get(), c10::cuda::getCurrentCUDAStream(device.index())));
  }
#endif
  attention::cpu_backend::forward(params);
}

}  // namespace

void run_attention(AttentionInputs inputs, ScoreOptions options, at::IntArrayRef scores,
                   const AttentionResults& results) {
  const at::ScalarType type = inputs.q.scalar_type();
  for (Tensor* tokens : {&inputs.q, &inputs.k, &inputs.v}) *tokens = addressable(*tokens);
  options.alibi_slopes = converted(options.alibi_slopes, at::toOpMathType(type));
  options.sink = converted(options.sink, at::toOpMathType(type));
  if (Tensor& bias = options.bias; inputs.q.is_cuda() && scores_of(bias).strides.along[kKey] != 0) {
    if (bias.stride(-1) != 1) bias = copied(bias, bias.size(-1));
  }
  Tensor out = results.out;
  if (out.size(-1) != inputs.v.size(-1)) {
    at::DimVector shape(out.sizes());
    shape.back() = inputs.v.size(-1);
    out = out.new_empty(shape);
  }

  attention::Params params;
  std::copy(scores.begin(), scores.end(), params.size);
  params.key_heads = inputs.k.size(-2);
  params.head_size = static_cast<int>(inputs.q.size(-1));
  params.value_size = static_cast<int>(inputs.v.size(-1));
  params.type = dtype_of(type);
  params.q = tokens_of(inputs.q);
  params.k = tokens_of(inputs.k);
  params.v = tokens_of(inputs.v);
  params.out = tokens_of(out);
  params.lse = view_of(results.lse, {kQuery, kHead, kBatch});
  params.probs = scores_of(results.probs);
  if (inputs.ragged()) {
    params.packed_queries = packing_of(inputs.queries, inputs.q);
    params.packed_keys = packing_of(inputs.keys, inputs.k);
    params.size[kQuery] = smaller(params.size[kQuery], inputs.q.size(0));
    params.size[kKey] = smaller(params.size[kKey], inputs.k.size(0));
    TORCH_CHECK_VALUE(larger(params.size[kQuery], params.size[kKey]) <= attention::kMaxLength,
                      "max_seqlen_q and max_seqlen_k take at most ", attention::kMaxLength);
  }
  set_scalars(params, options);
  params.hide = scores_of(options.hide);
  params.bias = scores_of(options.bias);
  params.alibi_slopes = view_of(options.alibi_slopes, {kHead, kBatch});
  params.sink = view_of(options.sink, {kHead});
  params.window = window_of(options);
  params.dropout = attention::Dropout::make(seed_of(options), options.dropout_p);

  launch(params, out.device());
  if (!out.is_same(results.out)) results.out.copy_(out.narrow(-1, 0, results.out.size(-1)));
}

}  // namespace warpmax::ops
