// The calls of PyTorch's that our ops serve with the same meaning.
#include <ATen/SDPBackend.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/Reduction.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_fused_sdp_choice_ops.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/randint.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "attention/call.h"
#include "checks.h"
#include "op.h"
#include "switch/calls.h"

namespace warpmax::ops {
namespace {

bool holds_floats(const Tensor& tensor) {
  return is_floating(tensor.scalar_type()) && known_at_least(tensor.sym_numel(), 1);
}

bool are_tokens_like(const Tensor& tokens, const Tensor& query) {
  return tokens.dim() == 4 && holds_floats(tokens) && tokens.dtype() == query.dtype() &&
         tokens.device() == query.device() && known_equal(tokens.sym_size(0), query.sym_size(0)) &&
         known_at_least(attention::kMaxLength, tokens.sym_size(2)) &&
         known_at_least(attention::kMaxHeadSize, tokens.sym_size(3));
}

bool is_served_mask(const SdpaCall& call) {
  const auto& [query, mask] = std::tie(call.query, call.mask);
  const c10::SymDimVector scores{query.sym_size(0), query.sym_size(1), query.sym_size(2),
                                 call.key.sym_size(2)};
  return !call.is_causal && mask.dim() >= 2 && mask.device() == query.device() &&
         (mask.scalar_type() == at::kBool || mask.dtype() == query.dtype()) &&
         broadcasts(mask.sym_sizes(), scores);
}

at::SDPBackend pytorchs_back_end(const SdpaCall& call) {
  // Straight to the device's kernel, as PyTorch asks it. A fake tensor would get the meta kernel.
  const c10::DispatchKeySet device(call.query.is_cuda() ? c10::DispatchKey::CUDA
                                                        : c10::DispatchKey::CPU);
  const auto mask = call.mask.defined() ? std::optional(call.mask) : std::nullopt;
  return static_cast<at::SDPBackend>(at::_ops::_fused_sdp_choice::redispatch(
      device, call.query, call.key, call.value, mask, call.dropout_p, call.is_causal, call.scale,
      call.enable_gqa));
}

// A tensor whose dimensions lie in the order of the result's, where that back end follows `query`.
Tensor model_of_result(at::SDPBackend back_end, const Tensor& query) {
  const c10::SymIntArrayRef strides = query.sym_strides();
  const auto is_distinct = [&](int dim) {
    return known_at_least(strides[dim], 1) && !known_equal(strides[dim], strides[(dim + 1) % 3]);
  };
  if (is_distinct(0) && is_distinct(1) && is_distinct(2)) return query;
  // Where the strides leave it open, the back end's own order of the dimensions decides.
  return query.is_cuda() && back_end == at::SDPBackend::flash_attention
             ? at::empty_like(query.transpose(1, 2), at::kMeta).transpose(1, 2)
             : at::empty_like(query, at::kMeta);
}

// How that back end lays out its result, which a later view() may rely on, as the op's `out_order`.
std::vector<int64_t> result_order(at::SDPBackend back_end, const Tensor& query) {
  if (back_end == at::SDPBackend::math) return {0, 2, 1};
  std::vector<int64_t> order{0, 1, 2};
  if (back_end == at::SDPBackend::efficient_attention) return order;
  const Tensor model = model_of_result(back_end, query);
  const c10::SymInt strides[] = {model.sym_stride(0), model.sym_stride(2), model.sym_stride(1)};
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) { return strides[a] > strides[b]; });
  return order;
}

// PyTorch's results may be changed in ways that a view may not. It keeps the view's version, so
// that the backward pass still notices a change.
Tensor as_no_view(const Tensor& view) {
  Tensor result = at::_unsafe_view_symint(view, view.sym_sizes());
  if (!view.is_inference())
    result.unsafeGetTensorImpl()->set_version_counter(
        view.unsafeGetTensorImpl()->version_counter());
  return result;
}

double scale_of(const SdpaCall& call) {
  if (call.scale) return *call.scale;
  return 1 / std::sqrt(static_cast<double>(call.query.sym_size(3).guard_int(__FILE__, __LINE__)));
}

// On a GPU the host would have to wait for the answer. There a stray target gives NaN, where
// PyTorch's kernel ends the process.
bool has_only_classes(const CrossEntropyCall& call) {
  if (!call.target.is_cpu()) return true;
  // torch.func may have wrapped the targets of a whole vmap, which cannot be read.
  if (call.target.key_set().has(c10::DispatchKey::FuncTorchGradWrapper)) return false;
  const Tensor strays = call.target.lt(0).logical_or(call.target.ge(call.logits.size(1)));
  return !strays.logical_and(call.target.ne(call.ignore_index.expect_int())).any().item<bool>();
}

}  // namespace

bool is_served(const SdpaCall& call) {
  const auto& [q, k, v] = std::tie(call.query, call.key, call.value);
  if (!are_tokens_like(q, q) || !are_tokens_like(k, q) || !are_tokens_like(v, q)) return false;
  const bool heads_fit = call.enable_gqa ? known_equal(q.sym_size(1) % k.sym_size(1), 0)
                                         : known_equal(q.sym_size(1), k.sym_size(1));
  return heads_fit && known_equal(k.sym_size(1), v.sym_size(1)) &&
         known_equal(k.sym_size(2), v.sym_size(2)) && known_equal(q.sym_size(3), k.sym_size(3)) &&
         call.dropout_p >= 0 && call.dropout_p < 1 && std::abs(call.scale.value_or(1)) <= FLT_MAX &&
         (!call.mask.defined() || is_served_mask(call));
}

bool is_served(const SoftmaxAlong& call) {
  const Tensor& x = call.x;
  const bool widens = x.element_size() == 2 && call.result_type == at::kFloat;
  return holds_floats(x) && (call.dim == -1 || call.dim == x.dim() - 1) &&
         (call.result_type == x.scalar_type() || widens);
}

bool is_served(const CrossEntropyCall& call) {
  const auto& [logits, target, weight] = std::tie(call.logits, call.target, call.weight);
  if (!holds_floats(logits) || logits.dim() != 2 || target.scalar_type() != at::kLong ||
      target.sizes() != logits.sizes().slice(0, 1) || target.device() != logits.device())
    return false;
  const bool weight_fits =
      !weight.defined() ||
      (weight.sizes() == logits.sizes().slice(1) && weight.dtype() == logits.dtype() &&
       weight.device() == logits.device() && !weight.requires_grad() &&
       !weight._fw_grad(0).defined());
  return weight_fits && call.reduction >= 0 && call.reduction < at::Reduction::END &&
         call.label_smoothing >= 0 && call.label_smoothing <= 1 && has_only_classes(call);
}

Tensor serve(const SdpaCall& call) {
  const at::SDPBackend back_end = pytorchs_back_end(call);
  // That back end saves none of these tensors, so a program may change them before the backward
  // pass.
  const bool copies = back_end == at::SDPBackend::math && at::GradMode::is_enabled();
  const auto own = [&](const Tensor& tensor) { return copies ? tensor.clone() : tensor; };
  const Tensor q = own(call.query);
  Values arguments{{"q", q},
                   {"k", own(call.key)},
                   {"v", own(call.value)},
                   {"scale", scale_of(call)},
                   {"dropout_p", call.dropout_p},
                   {"top_left", true},
                   {"out_order", result_order(back_end, q)}};
  if (call.is_causal) arguments.add("right", 0);
  if (call.dropout_p != 0)
    arguments.add("seed", at::randint(INT64_MAX, {}, q.options().dtype(at::kLong)));
  if (call.mask.defined() && call.mask.scalar_type() == at::kBool) {
    arguments.add("hide", unexpanded(call.mask, call.mask.dim()).logical_not());
  } else if (call.mask.defined()) {
    arguments.add("bias", own(call.mask));
  }
  const Tensor out = Op::named("attention_heads_first")(std::move(arguments)).tensor("out");
  // The compiler traces the op's view, and would apply it twice to rebuild outputs that share its
  // memory. Inductor drops the copy again.
  if (copies || call.is_compiled) return out.clone();
  return is_transformed() ? as_no_view(out) : out;  // only there does autograd see the op's views
}

Tensor serve(const SoftmaxAlong& call) {
  const Op& op = Op::named(call.logarithm ? "log_softmax" : "softmax");
  return op({{"x", call.x}, {"dtype", call.result_type}}).tensor("y");
}

Tensor serve(const CrossEntropyCall& call, pybind11::handle cross_entropy) {
  using namespace pybind11::literals;
  constexpr const char* kReductions[] = {"none", "mean", "sum"};
  // On a GPU autocast passes over cross_entropy, and widens the nll_loss within it.
  const bool widens = at::autocast::is_autocast_enabled(call.logits.device().type());
  const pybind11::gil_scoped_acquire gil;
  const auto loss = cross_entropy(call.logits, call.target, "weight"_a = call.weight,
                                  "reduction"_a = kReductions[call.reduction],
                                  "ignore_index"_a = call.ignore_index.expect_int(),
                                  "label_smoothing"_a = call.label_smoothing)
                        .cast<Tensor>();
  return widens ? loss : loss.to(call.logits.scalar_type());
}

}  // namespace warpmax::ops
