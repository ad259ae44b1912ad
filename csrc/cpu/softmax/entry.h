// The CPU back end's entry points. They run on PyTorch's intra-op threads.
#pragma once

#include "warpmax/softmax/plan/bias_grad_params.h"
#include "warpmax/softmax/plan/token_params.h"

namespace warpmax::softmax::cpu_backend {

void forward(const Params& params);
void backward(const Params& params);

// Runs after backward(), whose row_dot it reads.
void bias_grad(const Params& params, const BiasGradParams& grad_bias);

// The sums must start as zeros.
void token_sums(const Params& params, const TokenParams& tokens);
void token_sums_backward(const Params& params, const TokenParams& tokens);

}  // namespace warpmax::softmax::cpu_backend
