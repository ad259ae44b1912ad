// The softmax ops. Their derivatives and vmap rules are in Python.
#pragma once

#include <tuple>

#include "direct_call.h"
#include "score_options.h"

namespace warpmax::ops {

// Returns y, and row statistics [..., 2] if the options need them for the backward pass.
std::tuple<Tensor, Tensor> softmax(const Tensor& x, const OptionalTensor& hide,
                                   const OptionalTensor& bias, const OptionalTensor& alibi_slopes,
                                   const OptionalTensor& sink, const OptionalTensor& seed,
                                   double scale, std::optional<double> softcap, double dropout_p,
                                   WindowBound left, WindowBound right, bool top_left,
                                   std::optional<at::ScalarType> dtype);

void softmax_in_place(const Tensor& x, const OptionalTensor& hide, const OptionalTensor& bias,
                      double scale, WindowBound left, WindowBound right, bool top_left);

// `saved` is x if `stats` is given, and y otherwise. Returns the gradients of x (if `wants_x`), of
// a bias of `bias_shape` (if given) and of the sink, row by row (if there is one).
std::tuple<Tensor, Tensor, Tensor> softmax_backward(
    const Tensor& grad, const Tensor& saved, const OptionalTensor& stats,
    const OptionalTensor& hide, const OptionalTensor& bias, const OptionalTensor& alibi_slopes,
    const OptionalTensor& sink, const OptionalTensor& seed, double scale,
    std::optional<double> softcap, double dropout_p, WindowBound left, WindowBound right,
    bool top_left, std::optional<at::ScalarType> x_dtype, bool wants_x,
    at::OptionalSymIntArrayRef bias_shape);

void softmax_backward_into(const Tensor& grad, const Tensor& y, double scale, const Tensor& out);

template <>
inline constexpr const char* kOpName<softmax> = "warpmax::softmax";
template <>
inline constexpr const char* kOpName<softmax_backward> = "warpmax::softmax_backward";

}  // namespace warpmax::ops
