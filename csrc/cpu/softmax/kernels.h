// The single-threaded CPU kernels, of which there is a set for each instruction set.
#pragma once

#include "cpu/capability.h"
#include "warpmax/softmax/plan/bias_grad_params.h"
#include "warpmax/softmax/plan/token_params.h"

namespace warpmax::softmax::cpu_backend {

// Each works on rows, or bias-gradient tasks, [begin, end).
struct Kernels {
  void (*forward)(const Params&, int64_t begin, int64_t end);
  void (*backward)(const Params&, int64_t begin, int64_t end);
  void (*bias_grad)(const Params&, const BiasGradParams&, int64_t begin, int64_t end);
  void (*log_forward)(const Params&, int64_t begin, int64_t end);
  void (*log_backward)(const Params&, int64_t begin, int64_t end);
  void (*token_sums)(const Params&, const TokenParams&, int64_t begin, int64_t end);
  void (*token_sums_backward)(const Params&, const TokenParams&, int64_t begin, int64_t end);
};

WARPMAX_DECLARE_KERNELS(Kernels)

}  // namespace warpmax::softmax::cpu_backend
