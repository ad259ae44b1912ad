#include "softmax_ops.h"

#include <ATen/OpMathType.h>

#include "registration.h"
#include "softmax_call.h"

namespace warpmax::ops {
namespace {

// `count` numbers of the working precision for each row.
c10::SymDimVector per_row_shape(const Tensor& scores, int64_t count) {
  c10::SymDimVector shape(scores.sym_sizes());
  if (!shape.empty()) shape.pop_back();
  shape.emplace_back(count);
  return shape;
}

Tensor allocate_per_row(const Tensor& scores, int64_t count) {
  return allocate(scores, per_row_shape(scores, count), at::toOpMathType(scores.scalar_type()));
}

bool has_adjacent_keys(const Tensor& tensor) {
  return tensor.dim() == 0 || tensor.size(-1) == 1 || tensor.stride(-1) == 1;
}

// A tensor whose keys are not adjacent is copied: into `result` if that can hold it, because the
// kernels then work in place and nothing more is allocated.
Tensor with_adjacent_keys(const Tensor& tensor, const Tensor& result = {}) {
  if (has_adjacent_keys(tensor)) return tensor;
  if (result.defined() && result.dtype() == tensor.dtype()) return result.copy_(tensor);
  return tensor.contiguous();
}

// An input that shares memory with the result is safe only if each element is its own result.
Tensor safe_from(const Tensor& result, const Tensor& input) {
  if (!input.defined() || !input.is_alias_of(result)) return input;
  const bool same = input.const_data_ptr() == result.const_data_ptr() &&
                    input.sizes() == result.sizes() && input.strides() == result.strides() &&
                    input.dtype() == result.dtype();
  return same ? input : input.clone();
}

// Calls write() with `result`, or with a stand-in that has adjacent keys.
template <class Write>
void overwrite(const Tensor& result, const char* name, const Write& write) {
  if (result.is_meta() || result.numel() == 0) return;
  check_writable(result, name);
  result.unsafeGetTensorImpl()->bump_version();
  result.mutable_data_ptr();
  const Tensor target = with_adjacent_keys(result);
  write(target);
  if (!target.is_same(result)) result.copy_(target);
}

void run_forward(const Tensor& x, const ScoreOptions& options, const Tensor& y,
                 const Tensor& stats) {
  SoftmaxCall call(x, x.scalar_type(), y.scalar_type(), options);
  call.bind(call.params.x, x);
  call.bind(call.params.y, y);
  call.bind(call.params.stats, stats);
  call.forward();
}

struct Gradients {
  Tensor x;
  Tensor bias;
  Tensor sink;
};

void run_backward(const Tensor& grad, const Tensor& saved, const Tensor& stats,
                  const ScoreOptions& options, at::ScalarType x_type, const Gradients& result) {
  SoftmaxCall call(grad, x_type, grad.scalar_type(), options);
  call.bind(call.params.grad_y, grad);
  call.bind(stats.defined() ? call.params.x : call.params.y, saved);
  call.bind(call.params.stats, stats);
  call.bind(call.params.grad_x, result.x);
  call.bind(call.params.grad_sink, result.sink);
  if (!result.bias.defined()) return call.backward();

  // A bias that is one number per row shifts all its scores alike, which only a sink notices.
  if (result.bias.dim() == 0 || result.bias.size(-1) == 1) {
    call.backward();
    if (result.sink.defined()) result.bias.sub_(result.sink.sum_to_size(result.bias.sizes()));
    return;
  }

  const Tensor row_dot = allocate_per_row(grad, 1);
  const int64_t splits = warpmax::softmax::bias_grad_splits(result.bias.numel(), grad.numel());
  at::DimVector shape{splits};
  shape.append(result.bias.sizes().begin(), result.bias.sizes().end());
  const Tensor partials = splits == 1 ? result.bias.unsqueeze(0) : result.bias.new_zeros(shape);
  call.bind(call.params.row_dot, row_dot);
  call.bind(call.grad_bias.sums, partials[0]);
  call.grad_bias.splits = splits;
  call.grad_bias.split_stride = result.bias.numel() * result.bias.element_size();
  call.backward();
  if (splits > 1) result.bias.copy_(partials.sum(0));
}

void check_stats(const Tensor& stats, const Tensor& x) {
  TORCH_CHECK_VALUE(stats.scalar_type() == at::toOpMathType(x.scalar_type()) &&
                        stats.device() == x.device() &&
                        stats.sym_sizes() == c10::SymIntArrayRef(per_row_shape(x, 2)),
                    "stats must be what warpmax::softmax returned for these scores");
}

}  // namespace

std::tuple<Tensor, Tensor> softmax(const Tensor& x, const OptionalTensor& hide,
                                   const OptionalTensor& bias, const OptionalTensor& alibi_slopes,
                                   const OptionalTensor& sink, const OptionalTensor& seed,
                                   double scale, std::optional<double> softcap, double dropout_p,
                                   WindowBound left, WindowBound right, bool top_left,
                                   std::optional<at::ScalarType> dtype) {
  const ScoreOptions options{
      given(hide), given(bias), given(alibi_slopes), given(sink),      given(seed), scale,
      softcap,     dropout_p,   std::move(left),     std::move(right), top_left};
  const at::ScalarType y_type = dtype.value_or(x.scalar_type());
  check_floating(x, "x");
  check_result_type(x.scalar_type(), y_type);
  options.check(ScoresLike::of(x));

  Tensor y = allocate(x, x.sym_sizes(), y_type);
  Tensor stats = options.needs_stats() ? allocate_per_row(x, 2) : Tensor();
  if (x.is_meta()) return {y, stats};
  if (x.numel() != 0) {
    run_forward(with_adjacent_keys(x, y), options, y, stats);
  } else if (stats.defined()) {
    stats.zero_();
  }
  return {std::move(y), std::move(stats)};
}

void softmax_in_place(const Tensor& x, const OptionalTensor& hide, const OptionalTensor& bias,
                      double scale, WindowBound left, WindowBound right, bool top_left) {
  ScoreOptions options{.hide = given(hide),
                       .bias = given(bias),
                       .scale = scale,
                       .left = std::move(left),
                       .right = std::move(right),
                       .top_left = top_left};
  check_floating(x, "x");
  options.check(ScoresLike::of(x));
  overwrite(x, "x", [&](const Tensor& target) {
    options.hide = safe_from(target, options.hide);
    options.bias = safe_from(target, options.bias);
    run_forward(target, options, target, {});
  });
}

std::tuple<Tensor, Tensor, Tensor> softmax_backward(
    const Tensor& grad, const Tensor& saved, const OptionalTensor& stats,
    const OptionalTensor& hide, const OptionalTensor& bias, const OptionalTensor& alibi_slopes,
    const OptionalTensor& sink, const OptionalTensor& seed, double scale,
    std::optional<double> softcap, double dropout_p, WindowBound left, WindowBound right,
    bool top_left, std::optional<at::ScalarType> x_dtype, bool wants_x,
    at::OptionalSymIntArrayRef bias_shape) {
  const ScoreOptions options{
      given(hide), given(bias), given(alibi_slopes), given(sink),      given(seed), scale,
      softcap,     dropout_p,   std::move(left),     std::move(right), top_left};
  const bool from_x = given(stats).defined();
  const at::ScalarType x_type =
      from_x ? saved.scalar_type() : x_dtype.value_or(saved.scalar_type());
  const char* saved_name = from_x ? "x" : "y";
  check_floating(saved, saved_name);
  check_like(grad, "grad", saved, saved_name,
             from_x ? std::nullopt : std::optional(saved.scalar_type()));
  check_result_type(x_type, grad.scalar_type());
  options.check(ScoresLike::of(saved));
  if (from_x) check_stats(*stats, saved);
  TORCH_CHECK_VALUE(from_x || !(options.needs_stats() || options.hide.defined() ||
                                options.bias.defined() || options.alibi_slopes.defined()),
                    "without stats, the backward pass takes only a scale and a window");
  if (bias_shape) check_broadcasts(*bias_shape, "bias", saved.sym_sizes());

  Gradients result;
  if (wants_x) result.x = allocate(saved, saved.sym_sizes(), x_type);
  if (bias_shape) result.bias = allocate(saved, *bias_shape, at::toOpMathType(x_type));
  if (options.sink.defined()) result.sink = allocate_per_row(saved, 1);
  if (saved.is_meta()) return {result.x, result.bias, result.sink};

  if (bias_shape) result.bias.zero_();
  if (saved.numel() != 0) {
    // The bias gradient reads `grad` after grad_x is written.
    run_backward(with_adjacent_keys(grad, bias_shape ? Tensor() : result.x),
                 with_adjacent_keys(saved), from_x ? stats->contiguous() : Tensor(), options,
                 x_type, result);
  } else if (result.sink.defined()) {
    result.sink.zero_();
  }
  return {std::move(result.x), std::move(result.bias), std::move(result.sink)};
}

void softmax_backward_into(const Tensor& grad, const Tensor& y, double scale, const Tensor& out) {
  const ScoreOptions options{.scale = scale};
  check_floating(y, "y");
  check_like(grad, "grad", y, "y", y.scalar_type());
  check_like(out, "out", y, "y", y.scalar_type());
  options.check(ScoresLike::of(y));
  overwrite(out, "out", [&](const Tensor& target) {
    run_backward(safe_from(target, with_adjacent_keys(grad)),
                 safe_from(target, with_adjacent_keys(y)), {}, options, y.scalar_type(),
                 {.x = target});
  });
}

TORCH_LIBRARY_FRAGMENT(warpmax, library) {
  const std::string window = window_schema();
  const std::string options = options_schema();
  define(library, "softmax", "(Tensor x, " + options + ", ScalarType? dtype) -> (Tensor, Tensor)",
         softmax);
  define(library, "softmax_",
         "(Tensor(a!) x, Tensor? hide, Tensor? bias, float scale, " + window + ") -> ()",
         softmax_in_place);
  define(
      library, "softmax_backward",
      "(Tensor grad, Tensor saved, Tensor? stats, " + options +
          ", ScalarType? x_dtype, bool wants_x, SymInt[]? bias_shape) -> (Tensor, Tensor, Tensor)",
      softmax_backward);
  define(library, "softmax_backward_into",
         "(Tensor grad, Tensor y, float scale, Tensor(a!) out) -> ()", softmax_backward_into);
}

}  // namespace warpmax::ops
