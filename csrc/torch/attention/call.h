// From checked tensors to the kernels' parameters, and on to the back end of their device.
#pragma once

#include "attention/cache_inputs.h"
#include "warpmax/attention/plan/chunked.h"

namespace warpmax::ops {

// With a size of 1 where its first `dims` dimensions were broadcast.
Tensor unexpanded(Tensor tensor, int64_t dims);

// Raises where a call would have to copy the tokens.
void check_addressable(const Tensor& tokens, const char* name);

// All but `out` may be undefined.
struct AttentionResults {
  Tensor out;
  Tensor lse;
  Tensor lse_residual;
  Tensor probs;
  Tensor row_maxima;
  uint64_t* seed_copy = nullptr;
};

// As in attention::Gradients. `lse`, `bias` and `sink` may be undefined.
struct AttentionGradients {
  Tensor out;
  Tensor lse;
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor bias;
  Tensor sink;
};

// It holds the copies that the kernels need of what they cannot address.
class AttentionCall {
 public:
  AttentionCall(AttentionInputs inputs, Values options, at::IntArrayRef scores);

  void forward(const AttentionResults& results);
  void forward(CacheInputs cache, const AttentionResults& results);  // k and v are the cache
  void backward(const AttentionResults& results, const AttentionGradients& gradients,
                bool deterministic);

 private:
  AttentionInputs inputs_;
  Values options_;
  attention::ChunkedParams params_;
};

}  // namespace warpmax::ops
