// From checked tensors to the kernels' parameters, and on to the back end of their device.
#pragma once

#include "attention_inputs.h"

namespace warpmax::ops {

// `lse` and `probs` may be undefined.
struct AttentionResults {
  Tensor out;
  Tensor lse;
  Tensor probs;
};

void run_attention(AttentionInputs inputs, ScoreOptions options, at::IntArrayRef scores,
                   const AttentionResults& results);

}  // namespace warpmax::ops
