// PyTorch's calls as the switch sees them. A rule runs in every call, so it allocates nothing.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>

#include "switch/verdict.h"

namespace warpmax::ops {

using at::Tensor;

struct SdpaCall {
  const Tensor& query;  // [B, H, Sq, D]
  const Tensor& key;
  const Tensor& value;
  const Tensor& mask;  // undefined: none
  double dropout_p;
  bool is_causal;
  std::optional<double> scale;
  bool enable_gqa;
  bool is_compiled = false;  // torch.compile is tracing it
};

struct SoftmaxAlong {
  const Tensor& x;
  int64_t dim;
  at::ScalarType result_type;
  bool logarithm;
};

struct CrossEntropyCall {
  const Tensor& logits;  // with the classes in dimension 1
  const Tensor& target;
  const Tensor& weight;  // undefined: none
  int64_t reduction;
  const c10::SymInt& ignore_index;
  double label_smoothing;
};

// Only calls that PyTorch accepts on every route, so that its errors stay its own.
bool is_served(const SdpaCall& call);
bool is_served(const SoftmaxAlong& call);
bool is_served(const CrossEntropyCall& call);

Verdict by_speed(const CrossEntropyCall& call);

// The rest are for a call that is_served().
Verdict by_speed(const SdpaCall& call);
Verdict by_speed(const SoftmaxAlong& call);

Tensor serve(const SdpaCall& call);
Tensor serve(const SoftmaxAlong& call);
Tensor serve(const CrossEntropyCall& call, pybind11::handle cross_entropy);  // the Python function

}  // namespace warpmax::ops
