#include "attention_ops.h"

#include <ATen/OpMathType.h>

#include "attention_call.h"
#include "registration.h"

namespace warpmax::ops {

std::tuple<Tensor, Tensor, Tensor> attend(
    const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& cu_seqlens_q,
    const OptionalTensor& cu_seqlens_k, const OptionalTensor& seqused_q,
    const OptionalTensor& seqused_k, c10::SymInt max_seqlen_q, c10::SymInt max_seqlen_k,
    const OptionalTensor& hide, const OptionalTensor& bias, const OptionalTensor& alibi_slopes,
    const OptionalTensor& sink, const OptionalTensor& seed, double scale,
    std::optional<double> softcap, double dropout_p, WindowBound left, WindowBound right,
    bool top_left, bool wants_lse, bool wants_probs) {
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

  c10::SymDimVector shape(q.sym_sizes());
  shape.back() = v.sym_size(-1);
  AttentionResults results{.out = allocate(q, shape, q.scalar_type())};
  if (wants_lse) {
    shape.pop_back();
    std::swap(shape.end()[-1], shape.end()[-2]);
    results.lse = allocate(q, shape, at::toOpMathType(q.scalar_type()));
  }
  if (wants_probs) results.probs = allocate(q, scores, q.scalar_type());
  if (!q.is_meta() && q.numel() != 0) {
    run_attention(std::move(inputs), std::move(options), C10_AS_INTARRAYREF_SLOW(scores), results);
  }
  return {std::move(results.out), std::move(results.lse), std::move(results.probs)};
}

TORCH_LIBRARY_FRAGMENT(warpmax, library) {
  define(library, "attention",
         "(Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
         "Tensor? seqused_q, Tensor? seqused_k, SymInt max_seqlen_q, SymInt max_seqlen_k, " +
             options_schema() + ", bool wants_lse, bool wants_probs) -> (Tensor, Tensor, Tensor)",
         attend);
}

}  // namespace warpmax::ops
