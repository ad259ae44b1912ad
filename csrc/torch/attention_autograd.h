// The attention op with its derivative, for ordinary eager calls. A Python Function would cost more
// than launching the kernels does. Tracing and torch.func take the rule in Python.
#pragma once

#include <ATen/core/stack.h>

#include <tuple>

#include "attention_ops.h"

namespace warpmax::ops {

// Sequence first, q, k and v are [S, B, H, D] and out is [S, B, H * Dv]. The op sees one sequence
// of B * H heads. Made in here, those views cost autograd no nodes.
enum class TokenLayout : uint8_t { kAsInOp, kSequenceFirst };

// `arguments` are attend()'s, and want `lse`. Returns what it does, but for the residual.
std::tuple<Tensor, Tensor, Tensor, Tensor> attend_differentiably(const torch::jit::Stack& arguments,
                                                                 TokenLayout layout);

template <TokenLayout kLayout, class Signature = decltype(attend)>
struct DifferentiableAttention;

template <TokenLayout kLayout, class Result, class... Args>
struct DifferentiableAttention<kLayout, Result(Args...)> {
  static Result call(Args... args) {
    return attend_differentiably({std::forward<Args>(args)...}, kLayout);
  }
};

}  // namespace warpmax::ops
