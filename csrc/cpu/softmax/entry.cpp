#include "cpu/softmax/entry.h"

#include <ATen/Parallel.h>

#include "cpu/softmax/kernels.h"

namespace warpmax::softmax::cpu_backend {
namespace {

// Shares out `items` that together cover the scores once.
template <class Work>
void in_parallel(const Params& params, int64_t items, const Work& work) {
  constexpr int64_t kMinScoresPerThread = 16384;
  const int64_t scores = params.rows() * params.size[kKey];
  if (scores == 0) return;
  at::parallel_for(0, items, ceil_div(kMinScoresPerThread, ceil_div(scores, items)), work);
}

template <class Kernel, class... More>
void on_rows(Kernel kernel, const Params& params, const More&... more) {
  in_parallel(params, params.rows(),
              [&](int64_t begin, int64_t end) { kernel(params, more..., begin, end); });
}

}  // namespace

void forward(const Params& params) {
  on_rows(params.logarithm ? kernels().log_forward : kernels().forward, params);
}

void backward(const Params& params) {
  on_rows(params.logarithm ? kernels().log_backward : kernels().backward, params);
}

void bias_grad(const Params& params, const BiasGradParams& grad_bias) {
  in_parallel(params, BiasGradTask::count(params, grad_bias), [&](int64_t begin, int64_t end) {
    kernels().bias_grad(params, grad_bias, begin, end);
  });
}

void token_sums(const Params& params, const TokenParams& tokens) {
  on_rows(kernels().token_sums, params, tokens);
}

void token_sums_backward(const Params& params, const TokenParams& tokens) {
  on_rows(kernels().token_sums_backward, params, tokens);
}

}  // namespace warpmax::softmax::cpu_backend
