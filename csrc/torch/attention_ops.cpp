#include "attention_ops.h"

#include <ATen/Context.h>
#include <ATen/OpMathType.h>

#include "attention_call.h"
#include "registration.h"

namespace warpmax::ops {
namespace {

c10::SymDimVector out_shape(const Tensor& q, const Tensor& v) {
  c10::SymDimVector shape(q.sym_sizes());
  shape.back() = v.sym_size(-1);
  return shape;
}

c10::SymDimVector rows_shape(const Tensor& q) {
  c10::SymDimVector shape(q.sym_sizes());
  shape.pop_back();
  std::swap(shape.end()[-1], shape.end()[-2]);
  return shape;
}

Tensor allocate_rows(const Tensor& q) {
  return allocate(q, rows_shape(q), at::toOpMathType(q.scalar_type()));
}

void check_result(const Tensor& tensor, const char* name, const Tensor& q,
                  c10::SymIntArrayRef shape, at::ScalarType type) {
  if (!tensor.defined()) return;
  check_device(tensor, name, q.device());
  TORCH_CHECK_VALUE(tensor.sym_sizes() == shape && tensor.scalar_type() == type, name,
                    " got shape ", tensor.sym_sizes(), " and ", name_of(tensor.scalar_type()),
                    "; it takes ", shape, " and ", name_of(type));
}

// A bias that is one number per row shifts all its scores alike, which only `lse` and a sink
// notice.
void add_row_bias_gradient(const Tensor& sums, const AttentionResults& results,
                           const AttentionGradients& gradients) {
  const auto summed = [&](const Tensor& rows) {
    return rows.unsqueeze(-1).sum_to_size(sums.sizes());
  };
  if (gradients.lse.defined())
    sums.add_(summed(gradients.lse.masked_fill(results.lse.isneginf(), 0)));
  if (gradients.sink.defined()) sums.sub_(summed(gradients.sink));
}

// Returns the gradients of q, k and v, of the bias if it is wanted, and of the sink, row by row, if
// there is one.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> attend_backward(
    const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& cu_seqlens_q,
    const OptionalTensor& cu_seqlens_k, const OptionalTensor& seqused_q,
    const OptionalTensor& seqused_k, c10::SymInt max_seqlen_q, c10::SymInt max_seqlen_k,
    const OptionalTensor& hide, const OptionalTensor& bias, const OptionalTensor& alibi_slopes,
    const OptionalTensor& sink, const OptionalTensor& seed, double scale,
    std::optional<double> softcap, double dropout_p, WindowBound left, WindowBound right,
    bool top_left, bool deterministic, const Tensor& out, const Tensor& lse,
    const Tensor& lse_residual, const Tensor& grad_out, const OptionalTensor& grad_lse,
    bool wants_bias) {
  AttentionInputs inputs{q,
                         k,
                         v,
                         {given(cu_seqlens_q), given(seqused_q), std::move(max_seqlen_q)},
                         {given(cu_seqlens_k), given(seqused_k), std::move(max_seqlen_k)}};
  ScoreOptions options{
      given(hide), given(bias), given(alibi_slopes), given(sink),      given(seed), scale,
      softcap,     dropout_p,   std::move(left),     std::move(right), top_left};
  const c10::SymDimVector scores = inputs.check(options);
  const at::ScalarType type = q.scalar_type();
  const at::ScalarType working_type = at::toOpMathType(type);
  check_result(out, "out", q, out_shape(q, v), type);
  check_result(grad_out, "grad_out", q, out_shape(q, v), type);
  check_result(lse, "lse", q, rows_shape(q), working_type);
  check_result(lse_residual, "lse_residual", q, rows_shape(q), working_type);
  check_result(given(grad_lse), "grad_lse", q, rows_shape(q), working_type);
  TORCH_CHECK_VALUE(!wants_bias || options.bias.defined(),
                    "there is no bias to give the gradient of");

  AttentionGradients gradients{grad_out, given(grad_lse), allocate(q, q.sym_sizes(), type),
                               allocate(k, k.sym_sizes(), type), allocate(v, v.sym_sizes(), type)};
  if (options.sink.defined()) gradients.sink = allocate_rows(q);
  const Tensor grad_bias =
      wants_bias ? allocate(q, options.bias.sym_sizes(), working_type) : Tensor();
  if (!q.is_meta()) {
    const bool per_key = wants_bias && grad_bias.dim() > 0 && grad_bias.size(-1) != 1;
    if (wants_bias) grad_bias.zero_();
    if (per_key) gradients.bias = grad_bias;
    const AttentionResults results{out, lse, lse_residual};
    AttentionCall(std::move(inputs), std::move(options), C10_AS_INTARRAYREF_SLOW(scores))
        .backward(results, gradients,
                  deterministic || at::globalContext().deterministicAlgorithms());
    if (wants_bias && !per_key) add_row_bias_gradient(grad_bias, results, gradients);
  }
  return {gradients.q, gradients.k, gradients.v, grad_bias, gradients.sink};
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor, Tensor> attend(
    const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& cu_seqlens_q,
    const OptionalTensor& cu_seqlens_k, const OptionalTensor& seqused_q,
    const OptionalTensor& seqused_k, c10::SymInt max_seqlen_q, c10::SymInt max_seqlen_k,
    const OptionalTensor& hide, const OptionalTensor& bias, const OptionalTensor& alibi_slopes,
    const OptionalTensor& sink, const OptionalTensor& seed, double scale,
    std::optional<double> softcap, double dropout_p, WindowBound left, WindowBound right,
    bool top_left, bool /*deterministic*/, bool wants_lse, bool wants_probs) {
  AttentionInputs inputs{q,
                         k,
                         v,
                         {given(cu_seqlens_q), given(seqused_q), std::move(max_seqlen_q)},
                         {given(cu_seqlens_k), given(seqused_k), std::move(max_seqlen_k)}};
  ScoreOptions options{
      given(hide), given(bias), given(alibi_slopes), given(sink),      given(seed), scale,
      softcap,     dropout_p,   std::move(left),     std::move(right), top_left};
  const c10::SymDimVector scores = inputs.check(options);
  TORCH_CHECK_VALUE(!wants_probs || !inputs.ragged(), "a ragged batch has no probs");

  AttentionResults results{.out = allocate(q, out_shape(q, v), q.scalar_type())};
  if (wants_lse) {
    results.lse = allocate_rows(q);
    results.lse_residual = allocate_rows(q);
  }
  if (wants_probs) results.probs = allocate(q, scores, q.scalar_type());
  if (!q.is_meta() && q.numel() != 0) {
    AttentionCall(std::move(inputs), std::move(options), C10_AS_INTARRAYREF_SLOW(scores))
        .forward(results);
  }
  return {std::move(results.out), std::move(results.lse), std::move(results.lse_residual),
          std::move(results.probs)};
}

TORCH_LIBRARY_FRAGMENT(warpmax, library) {
  const std::string inputs =
      "(Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
      "Tensor? seqused_q, Tensor? seqused_k, SymInt max_seqlen_q, SymInt max_seqlen_k, " +
      options_schema() + ", bool deterministic, ";
  define(library, "attention",
         inputs + "bool wants_lse, bool wants_probs) -> (Tensor, Tensor, Tensor, Tensor)", attend);
  define(library, "attention_backward",
         inputs +
             "Tensor out, Tensor lse, Tensor lse_residual, Tensor grad_out, Tensor? grad_lse, "
             "bool wants_bias) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
         attend_backward);
}

}  // namespace warpmax::ops
