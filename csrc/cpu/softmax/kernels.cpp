// Compiled once for each instruction set, which CPU_CAPABILITY names.
#include "cpu/softmax/kernels.h"

#include "cpu/softmax/logarithms.h"
#include "cpu/softmax/probabilities.h"
#include "cpu/softmax/token_sums.h"

namespace warpmax::softmax::cpu_backend {
namespace {

template <class Run>
void with_types(const Params& params, Run run) {
  dispatch_types<at::Half, at::BFloat16>(params, run);
}

// For the losses, which have no y.
template <class Run>
void with_type_of_x(const Params& params, Run run) {
  with_types(params, [&]<class X, class Y>() {
    if constexpr (std::is_same_v<X, Y>) run.template operator()<X>();
  });
}

void forward(const Params& params, int64_t begin, int64_t end) {
  with_types(params, [&]<class X, class Y>() {
    weigh_rows<X>(params, begin, end, kEveryRow,
                  [&](const RowWeights<X>& row) { write_probabilities<X, Y>(params, row); });
  });
}

void backward(const Params& params, int64_t begin, int64_t end) {
  with_types(params, [&]<class X, class Y>() {
    GradientTerms<X, Y> terms(params.size[kKey]);
    for_each_row(params, begin, end,
                 [&](RowIndex<int64_t> index) { backward_row(params, index, terms); });
  });
}

void bias_grad(const Params& params, const BiasGradParams& grad_bias, int64_t begin, int64_t end) {
  with_types(params, [&]<class X, class Y>() {
    GradientTerms<X, Y> terms(params.size[kKey]);
    for (int64_t task = begin; task < end; ++task) {
      run_bias_grad_task(params, BiasGradTask(params, grad_bias, task), terms);
    }
  });
}

void log_forward(const Params& params, int64_t begin, int64_t end) {
  with_types(params, [&]<class X, class Y>() {
    weigh_rows<X>(params, begin, end, kEveryRow,
                  [&](const RowWeights<X>& row) { write_logarithms<X, Y>(params, row); });
  });
}

void log_backward(const Params& params, int64_t begin, int64_t end) {
  with_types(params, [&]<class X, class Y>() {
    for_each_row(params, begin, end,
                 [&](RowIndex<int64_t> index) { logarithms_backward_row<X, Y>(params, index); });
  });
}

void token_sums(const Params& params, const TokenParams& tokens, int64_t begin, int64_t end) {
  with_type_of_x(params, [&]<class X>() {
    weigh_rows<X>(
        params, begin, end, [&](RowIndex<int64_t> index) { return !tokens.ignores(index); },
        [&](const RowWeights<X>& row) { write_token_sums(params, tokens, row); });
  });
}

void token_sums_backward(const Params& params, const TokenParams& tokens, int64_t begin,
                         int64_t end) {
  with_type_of_x(params, [&]<class X>() {
    for_each_row(params, begin, end, [&](RowIndex<int64_t> index) {
      token_sums_backward_row<X>(params, tokens, index);
    });
  });
}

}  // namespace

const Kernels C10_CONCATENATE(kKernels, CPU_CAPABILITY){
    forward, backward, bias_grad, log_forward, log_backward, token_sums, token_sums_backward};

}  // namespace warpmax::softmax::cpu_backend
