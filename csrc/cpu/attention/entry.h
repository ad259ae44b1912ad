// The CPU back end's entry points. They run on PyTorch's intra-op threads.
#pragma once

#include "warpmax/attention/plan/chunked.h"
#include "warpmax/attention/plan/gradients.h"

namespace warpmax::attention::cpu_backend {

void forward(const ChunkedParams& params);

// For a call that has_scores().
void backward(const Params& params, const Gradients& grad);

}  // namespace warpmax::attention::cpu_backend
