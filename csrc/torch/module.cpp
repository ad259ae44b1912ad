// warpmax._C. Importing it registers the ops.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "direct_call.h"
#include "raw.h"

namespace warpmax::ops {
namespace {

std::tuple<Tensor, Tensor> direct_softmax(
    const Tensor& x, const OptionalTensor& hide, const OptionalTensor& bias,
    const OptionalTensor& alibi_slopes, const OptionalTensor& sink, const OptionalTensor& seed,
    double scale, std::optional<double> softcap, double dropout_p, const WindowBound& left,
    const WindowBound& right, bool top_left, std::optional<at::ScalarType> dtype) {
  return DirectCall<softmax>::call("warpmax::softmax", x, hide, bias, alibi_slopes, sink, seed,
                                   scale, softcap, dropout_p, left, right, top_left, dtype);
}

}  // namespace
}  // namespace warpmax::ops

PYBIND11_MODULE(_C, module) {
  module.def("softmax", torch::wrap_pybind_function_no_gil(warpmax::ops::direct_softmax));
  warpmax::ops::bind_raw(module);
}
