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

}  // namespace

void forward(const Params& params) {
  in_parallel(params, params.rows(),
              [&](int64_t begin, int64_t end) { kernels().forward(params, begin, end); });
}

void backward(const Params& params) {
  in_parallel(params, params.rows(),
              [&](int64_t begin, int64_t end) { kernels().backward(params, begin, end); });
}

void bias_grad(const Params& params, const BiasGradParams& grad_bias) {
  in_parallel(params, BiasGradTask::count(params, grad_bias), [&](int64_t begin, int64_t end) {
    kernels().bias_grad(params, grad_bias, begin, end);
  });
}

}  // namespace warpmax::softmax::cpu_backend
