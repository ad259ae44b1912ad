// warpmax._C. Importing it registers the ops.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "attention_autograd.h"
#include "raw.h"
#include "softmax_ops.h"

PYBIND11_MODULE(_C, module) {
  using warpmax::ops::DirectCall;
  module.def("softmax",
             torch::wrap_pybind_function_no_gil(DirectCall<warpmax::ops::softmax>::call));
  module.def("attention",
             torch::wrap_pybind_function_no_gil(DirectCall<warpmax::ops::attend>::call));
  module.def("differentiable_attention",
             torch::wrap_pybind_function_no_gil(warpmax::ops::DifferentiableAttention<>::call));
  warpmax::ops::bind_raw(module);
}
