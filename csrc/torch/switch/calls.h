// PyTorch's calls as the switch sees them. A rule runs in every call, so it allocates nothing.
#pragma once

#include <ATen/core/Tensor.h>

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
};

struct SoftmaxAlong {
  const Tensor& x;
  int64_t dim;
  at::ScalarType result_type;
};

// Only calls that PyTorch accepts on every route, so that its errors stay its own.
bool is_served(const SdpaCall& call);
bool is_served(const SoftmaxAlong& call);

// The rest are for a call that is_served().
Verdict by_speed(const SdpaCall& call);
Verdict by_speed(const SoftmaxAlong& call);

Tensor serve(const SdpaCall& call);
Tensor serve(const SoftmaxAlong& call);

}  // namespace warpmax::ops
