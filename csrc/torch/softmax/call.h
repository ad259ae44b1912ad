// From tensors of any rank to the kernels' four axes, and on to the back end of their device.
#pragma once

#include <c10/util/SmallVector.h>

#include "score_options.h"
#include "warpmax/softmax/plan/bias_grad_params.h"
#include "warpmax/softmax/plan/token_params.h"

namespace warpmax::ops {

// Bound tensors must outlive the call.
class SoftmaxCall {
 public:
  enum class Kernel : uint8_t { kForward, kBackward, kTokenSums, kTokenSumsBackward };

  softmax::Params params;
  softmax::BiasGradParams grad_bias;  // going backward, if its sums are bound
  softmax::TokenParams tokens;

  // `scores` gives the shape and the device.
  SoftmaxCall(const Tensor& scores, at::ScalarType x_type, at::ScalarType y_type, Values options);
  SoftmaxCall(const SoftmaxCall&) = delete;
  SoftmaxCall& operator=(const SoftmaxCall&) = delete;

  // Points `view`, a member of this call, at a tensor that broadcasts against the scores without
  // their last `lacking` dimensions. An undefined tensor leaves it absent.
  void bind(View& view, const Tensor& tensor, int lacking = 0);

  void run(Kernel kernel);

 private:
  using Dims = c10::SmallVector<int64_t, 8>;

  struct Operand {
    View* view;    // null: the dropout position
    Dims leading;  // strides before the head axis
  };

  void merge_leading_dims();
  void for_each_batch(c10::function_ref<void()> launch);
  void launch_on_gpu(Kernel kernel);

  at::Device device_;
  Dims leading_sizes_;
  c10::SmallVector<Operand, 12> operands_;
  Values options_;
};

}  // namespace warpmax::ops
