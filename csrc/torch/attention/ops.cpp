// The attention ops. Higher derivatives and the vmap rules are in Python.
#include <ATen/Context.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/zeros_like.h>

#include "attention/call.h"
#include "attention/compact_masks.h"
#include "attention/results.h"
#include "autograd_node.h"
#include "back_end.h"
#include "checks.h"
#include "op.h"
#include "row_numbers.h"
#include "warpmax/attention/plan/tangents.h"

namespace warpmax::ops {
namespace {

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

AttentionResults allocate_results(const AttentionInputs& inputs, const Values& arguments,
                                  RowNumbers& residual) {
  const Tensor& q = inputs.q;
  AttentionResults results{.out = allocate_out(q, inputs.v, arguments["out_order"])};
  if (!arguments.flag("wants_lse")) return results;
  results.lse = allocate_rows(q);
  residual = RowNumbers::allocate(q, rows_shape(q), arguments);
  results.lse_residual = residual.rows;
  results.seed_copy = residual.seed;
  return results;
}

// But for the bias's. They lie as `out` does, as PyTorch's do, which spares the views before them
// a copy.
AttentionGradients allocate_gradients(const AttentionInputs& inputs, const Values& arguments) {
  const Tensor& q = inputs.q;
  const auto like = [&](const Tensor& input) {
    return allocate_out(input, input, arguments["out_order"]);
  };
  AttentionGradients gradients{arguments.tensor("grad_out"), arguments.tensor("grad_lse"), like(q),
                               like(inputs.k), like(inputs.v)};
  if (arguments.has("sink")) gradients.sink = allocate_rows(q);
  return gradients;
}

// Ragged if the offsets are given. Gives out, then lse with its residual and probs if they are
// wanted. `dropout_scale` multiplies what dropout keeps, in place of 1 / the keep rate used.
template <bool kWithMaxima>
Values attention_op(const Values& arguments) {
  AttentionInputs inputs(arguments);
  const Tensor q = inputs.q;
  const c10::SymDimVector scores = inputs.check(arguments);
  const bool wants_probs = arguments.flag("wants_probs");
  TORCH_CHECK_VALUE(!wants_probs || !inputs.ragged(), "a ragged batch has no probs");
  if (arguments.flag("batch_invariant")) inputs.check_may_be_invariant(arguments);

  RowNumbers residual;
  AttentionResults results = allocate_results(inputs, arguments, residual);
  if (wants_probs) results.probs = allocate(q, scores, q.scalar_type());
  if constexpr (kWithMaxima) {
    TORCH_CHECK_VALUE(!arguments.flag("batch_invariant"),
                      "finding the maxima changes the last bits");
    results.row_maxima = allocate_rows(q);
    if (inputs.ragged()) results.row_maxima.fill_(-INFINITY);  // for tokens that are in no sequence
  }
  if (!q.is_meta() && q.numel() != 0)
    AttentionCall(std::move(inputs), arguments, C10_AS_INTARRAYREF_SLOW(scores)).forward(results);
  return {{"out", results.out},
          {"lse", results.lse},
          {"lse_residual", residual.result},
          {"probs", results.probs},
          {"row_maxima", results.row_maxima}};
}

// Gives the gradients of q, k and v, of the bias if it is wanted, and of the sink, row by row, if
// there is one.
Values attention_backward_op(const Values& given) {
  Values arguments = given;
  AttentionInputs inputs(arguments);
  const Tensor q = inputs.q;
  if (q.dim() >= 3) take_row_numbers(arguments, "lse_residual", rows_shape(q));
  const c10::SymDimVector scores = inputs.check(arguments);
  const at::ScalarType type = q.scalar_type();
  const at::ScalarType working_type = at::toOpMathType(type);
  for (const Name name : Names{"out", "grad_out"})
    check_result(arguments.tensor(name), name.c_str(), q, out_shape(q, inputs.v), type);
  for (const Name name : Names{"lse", "lse_residual", "grad_lse"})
    check_result(arguments.tensor(name), name.c_str(), q, rows_shape(q), working_type);
  TORCH_CHECK_VALUE(arguments.has("lse"), "the backward pass takes the lse that wants_lse gives");
  const bool wants_bias = arguments.flag("wants_bias");
  TORCH_CHECK_VALUE(!wants_bias || arguments.has("bias"),
                    "there is no bias to give the gradient of");

  AttentionGradients gradients = allocate_gradients(inputs, arguments);
  const Tensor grad_bias =
      wants_bias ? allocate(q, arguments.tensor("bias").sym_sizes(), working_type) : Tensor();
  if (!q.is_meta()) {
    const bool per_key = wants_bias && grad_bias.dim() > 0 && grad_bias.size(-1) != 1;
    if (wants_bias) grad_bias.zero_();
    if (per_key) gradients.bias = grad_bias;
    const AttentionResults results{arguments.tensor("out"), arguments.tensor("lse"),
                                   arguments.tensor("lse_residual")};
    const bool deterministic =
        arguments.flag("deterministic") || at::globalContext().deterministicAlgorithms();
    AttentionCall(std::move(inputs), std::move(arguments), C10_AS_INTARRAYREF_SLOW(scores))
        .backward(results, gradients, deterministic);
    if (wants_bias && !per_key) add_row_bias_gradient(grad_bias, results, gradients);
  }
  return {{"grad_q", gradients.q},
          {"grad_k", gradients.k},
          {"grad_v", gradients.v},
          {"grad_bias", grad_bias},
          {"sink_rows", gradients.sink}};
}

void check_has_tangent_kernels(const AttentionInputs& inputs, const Values& arguments) {
  const Tensor& q = inputs.q;
  constexpr int64_t kMost = attention::kMaxTangentHeadSize;
  TORCH_CHECK_VALUE(!q.is_cpu() && q.element_size() == 2 && may_lie_in(q.sym_size(-1), 1, kMost) &&
                        may_lie_in(inputs.v.sym_size(-1), 1, kMost),
                    "the tangents' kernels take half types on a GPU, with head sizes up to ",
                    kMost);
  TORCH_CHECK_VALUE(!arguments.flag("wants_probs") && !arguments.flag("batch_invariant"),
                    "the tangents' kernels give no probs, and are not batch-invariant");
  TORCH_CHECK_VALUE(!arguments.has("grad_out") || !arguments.has("softcap"),
                    "the kernels for the gradients' tangents take no softcap");
}

// Gives attention's results and their tangents, along those of q, k and v; one that is absent is
// zero. With grad_out it also gives the tangents of what the backward op would.
Values attention_and_tangents_op(const Values& arguments) {
  AttentionInputs inputs(arguments);
  const Tensor q = inputs.q;
  const c10::SymDimVector scores = inputs.check(arguments);
  check_has_tangent_kernels(inputs, arguments);
  const auto checked = [&](Name name, c10::SymIntArrayRef shape, at::ScalarType type) {
    check_result(arguments.tensor(name), name.c_str(), q, shape, type);
    return arguments.tensor(name);
  };
  const at::ScalarType type = q.scalar_type();
  checked("grad_lse", rows_shape(q), at::kFloat);
  const bool has_grads = checked("grad_out", out_shape(q, inputs.v), type).defined();
  const AttentionTangents tangents{
      checked("tangent_q", q.sym_sizes(), type), checked("tangent_k", inputs.k.sym_sizes(), type),
      checked("tangent_v", inputs.v.sym_sizes(), type),
      allocate_out(q, inputs.v, arguments["out_order"]), allocate_rows(q)};
  RowNumbers residual;
  const AttentionResults results = allocate_results(inputs, arguments, residual);
  const auto gradients = has_grads ? allocate_gradients(inputs, arguments) : AttentionGradients{};
  if (!q.is_meta()) {
    AttentionCall(std::move(inputs), arguments, C10_AS_INTARRAYREF_SLOW(scores))
        .find_tangents(results, tangents, gradients);
  }
  return {{"out", results.out},
          {"lse", results.lse},
          {"lse_residual", residual.result},
          {"tangent_out", tangents.out},
          {"tangent_lse", tangents.lse},
          {"grad_q", gradients.q},
          {"grad_k", gradients.k},
          {"grad_v", gradients.v},
          {"sink_rows", gradients.sink}};
}

Values keep_for_attention_backward(const Values& arguments, const Values& results) {
  Values kept = arguments;
  for (const Name name : Names{"wants_lse", "wants_probs", "seed", "batch_invariant"})
    kept.set(name, {});
  for (const Name name : Names{"out", "lse", "lse_residual"}) kept.set(name, results[name]);
  return kept;
}

Values attention_gradients(const Values& kept, const Values& grads, const Names& wanted) {
  Values arguments = kept;
  arguments.set("grad_out",
                grads.has("out") ? grads.tensor("out") : at::zeros_like(kept.tensor("out")));
  arguments.set("grad_lse", grads["lse"]);
  arguments.set("wants_bias", contains(wanted, "bias"));
  const Values found = Op::named("attention_backward")(std::move(arguments));
  Values gradients{{"q", found["grad_q"]},
                   {"k", found["grad_k"]},
                   {"v", found["grad_v"]},
                   {"bias", found["grad_bias"]}};
  if (contains(wanted, "sink")) gradients.set("sink", sum_per_head(found.tensor("sink_rows"), 2));
  return gradients;
}

// Between our [B, S, H, D] and PyTorch's [B, H, S, D].
Values with_heads_and_tokens_swapped(const Values& values) {
  static const Names of_tokens{"q", "k", "v", "out"};
  Values swapped;
  for (const auto& [name, value] : values)
    swapped.add(name, contains(of_tokens, name) ? value.toTensor().transpose(1, 2) : value);
  return swapped;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpmax, library) {
  const std::string inputs =
      "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
      "Tensor? seqused_q, Tensor? seqused_k, SymInt max_seqlen_q, SymInt max_seqlen_k" +
      first_options_schema() + ", bool deterministic, ";
  const std::string both = std::string(", float? dropout_scale=None") + kCompactMasksSchema;
  const std::string forward = inputs + "bool wants_lse, bool wants_probs, int[]? out_order=None" +
                              both + ", bool batch_invariant=False" + later_options_schema();
  const Derivative derivative{{"q", "k", "v", "bias", "sink"},
                              {"out", "lse"},
                              {"wants_probs"},
                              "wants_lse",
                              {"lse", "lse_residual"},
                              keep_for_attention_backward,
                              attention_gradients,
                              call_and_record<Attention>};
  Op::define(library, "attention", forward, {"out", "lse", "lse_residual", "probs"},
             attention_op<false>, derivative);
  Op::define_viewed("attention_heads_first", Op::named("attention"), with_heads_and_tokens_swapped);
  // Saved programs know the first op's results, so one more needs an op of its own.
  Op::define(library, "attention_and_maxima", forward,
             {"out", "lse", "lse_residual", "probs", "row_maxima"}, attention_op<true>, derivative);
  Op::define(library, "attention_backward",
             inputs +
                 "Tensor out, Tensor lse, Tensor lse_residual, Tensor grad_out, Tensor? grad_lse, "
                 "bool wants_bias" +
                 both + ", int[]? out_order=None" + later_options_schema(),
             {"grad_q", "grad_k", "grad_v", "grad_bias", "sink_rows"}, attention_backward_op);
  Op::define(library, "attention_and_tangents",
             "Tensor? tangent_q, Tensor? tangent_k, Tensor? tangent_v, Tensor? grad_out, "
             "Tensor? grad_lse, " +
                 forward,
             {"out", "lse", "lse_residual", "tangent_out", "tangent_lse", "grad_q", "grad_k",
              "grad_v", "sink_rows"},
             attention_and_tangents_op);
}

}  // namespace warpmax::ops
