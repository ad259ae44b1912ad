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

// As in attention::Tangents. All but `out` may be undefined.
struct AttentionTangents {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor out;
  Tensor lse;
};

// It holds the copies that the kernels need of what they cannot address.
class AttentionCall {
 public:
  AttentionCall(AttentionInputs inputs, Values options, at::IntArrayRef scores);

  void forward(const AttentionResults& results);
  void forward(CacheInputs cache, const AttentionResults& results);  // k and v are the cache
  void backward(const AttentionResults& results, const AttentionGradients& gradients,
                bool deterministic);
  // As attention::cuda_backend::find_tangents(). All the gradients may be undefined.
  void find_tangents(const AttentionResults& results, const AttentionTangents& tangents,
                     const AttentionGradients& gradients);

 private:
  void set_results(const AttentionResults& results, const View& out);

  AttentionInputs inputs_;
  Values options_;
  attention::ChunkedParams params_;
};

}  // namespace warpmax::ops
