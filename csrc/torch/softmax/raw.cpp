// The softmax functions of Apex, Transformer Engine and FlagGems, as calls of our two ops.
#include "softmax/raw.h"

#include <torch/csrc/Exceptions.h>

#include "op.h"

namespace warpmax::ops {
namespace {

namespace py = pybind11;

enum class Causal : uint8_t { kNo, kSquare, kBottomRight };

c10::IValue right_bound(Causal causal, const Tensor& scores, const char* name) {
  if (causal == Causal::kNo) return {};
  TORCH_CHECK_VALUE(causal != Causal::kSquare ||
                        (scores.dim() >= 2 && scores.sym_size(-1) == scores.sym_size(-2)),
                    name, " got shape ", scores.sym_sizes(),
                    "; upper_triang takes [N, S, S], and aligned_causal takes other shapes");
  return 0;
}

template <Causal kCausal>
Tensor masked_forward(const Tensor& x, const std::optional<Tensor>& mask, double scale) {
  static const Op& op = Op::named("softmax");
  const Values arguments{
      {"x", x}, {"hide", mask}, {"scale", scale}, {"right", right_bound(kCausal, x, "x")}};
  return op.without_autograd(arguments).tensor("y");
}

template <Causal kCausal>
Tensor forward(const Tensor& x, double scale) {
  return masked_forward<kCausal>(x, std::nullopt, scale);
}

template <Causal kCausal>
Tensor backward(const Tensor& grad, const Tensor& y, double scale) {
  static const Op& op = Op::named("softmax_backward");
  const Values arguments{{"grad", grad},
                         {"saved", y},
                         {"scale", scale},
                         {"right", right_bound(kCausal, y, "y")},
                         {"wants_x", true}};
  return op.without_autograd(arguments).tensor("grad_x");
}

template <Causal kCausal>
void bind_forward(py::module_& module, const char* name, const char* doc) {
  module.def(name, torch::wrap_pybind_function_no_gil(forward<kCausal>), py::arg("x"),
             py::arg("scale"), doc);
}

template <Causal kCausal>
void bind_backward(py::module_& module, const char* name) {
  module.def(name, torch::wrap_pybind_function_no_gil(backward<kCausal>), py::arg("grad"),
             py::arg("y"), py::arg("scale"),
             "The gradient of x, as a new tensor, from the forward function's y and its gradient.");
}

}  // namespace

void bind_raw(py::module_& module) {
  bind_forward<Causal::kNo>(module, "scaled_softmax_forward", "softmax(x * scale).");
  bind_forward<Causal::kSquare>(module, "scaled_upper_triang_masked_softmax_forward",
                                "Causal softmax(x * scale), for x of shape [N, S, S].");
  bind_forward<Causal::kBottomRight>(module, "scaled_aligned_causal_masked_softmax_forward",
                                     "Causal softmax(x * scale); the last query sees every key.");
  module.def("scaled_masked_softmax_forward",
             torch::wrap_pybind_function_no_gil(masked_forward<Causal::kNo>), py::arg("x"),
             py::arg("mask"), py::arg("scale"), "softmax(x * scale), with 0 where mask is True.");

  bind_backward<Causal::kNo>(module, "scaled_softmax_backward");
  bind_backward<Causal::kNo>(module, "scaled_masked_softmax_backward");
  bind_backward<Causal::kSquare>(module, "scaled_upper_triang_masked_softmax_backward");
  bind_backward<Causal::kBottomRight>(module, "scaled_aligned_causal_masked_softmax_backward");
}

}  // namespace warpmax::ops
