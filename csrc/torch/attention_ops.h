// The attention ops. Their registered autograd and vmap rules are in Python.
#pragma once

#include <tuple>

#include "direct_call.h"
#include "score_options.h"

namespace warpmax::ops {

// Ragged if the offsets are given. Returns out, then lse with its residual and probs if they are
// wanted. `deterministic` is for the backward pass.
std::tuple<Tensor, Tensor, Tensor, Tensor> attend(
    const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& cu_seqlens_q,
    const OptionalTensor& cu_seqlens_k, const OptionalTensor& seqused_q,
    const OptionalTensor& seqused_k, c10::SymInt max_seqlen_q, c10::SymInt max_seqlen_k,
    const OptionalTensor& hide, const OptionalTensor& bias, const OptionalTensor& alibi_slopes,
    const OptionalTensor& sink, const OptionalTensor& seed, double scale,
    std::optional<double> softcap, double dropout_p, WindowBound left, WindowBound right,
    bool top_left, bool deterministic, bool wants_lse, bool wants_probs);

template <>
inline constexpr const char* kOpName<attend> = "warpmax::attention";

}  // namespace warpmax::ops
