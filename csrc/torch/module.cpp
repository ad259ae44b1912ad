// warpmax._C. Importing it registers the ops.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "attention_autograd.h"
#include "raw.h"
#include "softmax_ops.h"

PYBIND11_MODULE(_C, module) {
  using warpmax::ops::DifferentiableAttention;
  using warpmax::ops::DirectCall;
  using enum warpmax::ops::TokenLayout;
  module.def("softmax",
             torch::wrap_pybind_function_no_gil(DirectCall<warpmax::ops::softmax>::call));
  module.def("attention",
             torch::wrap_pybind_function_no_gil(DirectCall<warpmax::ops::attend>::call));
  module.def("differentiable_attention",
             torch::wrap_pybind_function_no_gil(DifferentiableAttention<kAsInOp>::call));
  module.def("differentiable_sequence_first_attention",
             torch::wrap_pybind_function_no_gil(DifferentiableAttention<kSequenceFirst>::call));
  warpmax::ops::bind_raw(module);
}
