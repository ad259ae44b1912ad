// The forward pass of softmax and of log_softmax.
#pragma once

#include "softmax/call.h"
#include "softmax/layout.h"

namespace warpmax::ops {

// y may be x. `stats` may be undefined.
inline void run_forward(const Tensor& x, const Values& options, const Tensor& y,
                        const Tensor& stats, bool logarithm) {
  const KernelLayout layout(y, options, !stats.defined());
  const Tensor input = layout.input(x, true);
  SoftmaxCall call(input, x.scalar_type(), y.scalar_type(), options);
  call.params.logarithm = logarithm;
  call.bind(call.params.x, input);
  call.bind(call.params.y, layout.target());
  call.bind(call.params.stats, stats);
  call.run(SoftmaxCall::Kernel::kForward);
  layout.finish();
}

}  // namespace warpmax::ops
