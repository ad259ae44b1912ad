// The CPU back end's entry point. It runs on PyTorch's intra-op threads.
#pragma once

#include "warpmax/attention/params.h"

namespace warpmax::attention::cpu_backend {

void forward(const Params& params);

}  // namespace warpmax::attention::cpu_backend
