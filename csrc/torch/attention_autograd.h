// The attention op with its derivative, for ordinary eager calls. A Python Function would cost more
// than launching the kernels does. Tracing and torch.func take the rule in Python.
#pragma once

#include <ATen/core/stack.h>

#include <tuple>

#include "attention_ops.h"

namespace warpmax::ops {

// `arguments` are attend()'s, and want `lse`. Returns what it does, but for the residual.
std::tuple<Tensor, Tensor, Tensor, Tensor> attend_differentiably(
    const torch::jit::Stack& arguments);

template <class Signature = decltype(attend)>
struct DifferentiableAttention;

template <class Result, class... Args>
struct DifferentiableAttention<Result(Args...)> {
  static Result call(Args... args) { return attend_differentiably({std::forward<Args>(args)...}); }
};

}  // namespace warpmax::ops
