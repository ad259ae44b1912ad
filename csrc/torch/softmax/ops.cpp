// The softmax ops. Higher derivatives and the vmap rules are in Python.
#include <ATen/OpMathType.h>

#include "autograd_node.h"
#include "back_end.h"
#include "checks.h"
#include "op.h"
#include "row_numbers.h"
#include "softmax/forward.h"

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

struct Gradients {
  Tensor x;
  Tensor bias;
  Tensor sink;
};

void run_backward(const Tensor& grad, const Tensor& saved, const Tensor& stats,
                  const Values& options, at::ScalarType x_type, const Gradients& result) {
  SoftmaxCall call(grad, x_type, grad.scalar_type(), options);
  call.bind(call.params.grad_y, grad);
  call.bind(stats.defined() ? call.params.x : call.params.y, saved);
  call.bind(call.params.stats, stats);
  call.bind(call.params.grad_x, result.x);
  call.bind(call.params.grad_sink, result.sink);
  if (!result.bias.defined()) return call.run(SoftmaxCall::Kernel::kBackward);

  // A bias that is one number per row shifts all its scores alike, which only a sink notices.
  if (result.bias.dim() == 0 || result.bias.size(-1) == 1) {
    call.run(SoftmaxCall::Kernel::kBackward);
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
  call.run(SoftmaxCall::Kernel::kBackward);
  if (splits > 1) result.bias.copy_(partials.sum(0));
}

void check_stats(const Tensor& stats, const Tensor& x) {
  TORCH_CHECK_VALUE(stats.scalar_type() == at::toOpMathType(x.scalar_type()) &&
                        stats.device() == x.device() &&
                        stats.sym_sizes() == c10::SymIntArrayRef(per_row_shape(x, 2)),
                    "stats must be what warpmax::softmax returned for these scores");
}

// Gives y, and row statistics if the options need them for the backward pass.
Values softmax_op(const Values& arguments) {
  const Tensor x = arguments.tensor("x");
  const Tensor y = check_and_allocate_y(x, arguments);
  RowNumbers stats;
  if (has_option_that(arguments, FromY::kFails))
    stats = RowNumbers::allocate(x, per_row_shape(x, 2), arguments);
  stats.copy_seed(arguments);
  if (!x.is_meta() && x.numel() != 0) {
    run_forward(x, arguments, y, stats.rows, /*logarithm=*/false);
  } else if (!x.is_meta() && stats.rows.defined()) {
    stats.rows.zero_();
  }
  return {{"y", y}, {"stats", stats.result}};
}

Values softmax_in_place_op(const Values& arguments) {
  const Tensor x = arguments.tensor("x");
  check_floating(x, "x");
  check_options(arguments, ScoresLike::of(x));
  overwrite(x, "x", [&](const Tensor& target) {
    Values options;
    for (const auto& [name, value] : options_of(arguments))
      options.set(name, value.isTensor() ? safe_from(target, value.toTensor()) : value);
    run_forward(target, options, target, {}, /*logarithm=*/false);
  });
  return {};
}

// `saved` is x if `stats` is given, and y otherwise. Gives the gradients of x (if `wants_x`), of a
// bias of `bias_shape` (if given) and of the sink, row by row (if there is one).
Values softmax_backward_op(const Values& given) {
  Values arguments = given;
  const Tensor grad = arguments.tensor("grad");
  const Tensor saved = arguments.tensor("saved");
  take_row_numbers(arguments, "stats", per_row_shape(saved, 2));
  const Tensor stats = arguments.tensor("stats");
  const bool from_x = stats.defined();
  const at::ScalarType x_type = from_x ? saved.scalar_type() : type_or(arguments["x_dtype"], saved);
  const char* saved_name = from_x ? "x" : "y";
  check_floating(saved, saved_name);
  check_like(grad, "grad", saved, saved_name,
             from_x ? std::nullopt : std::optional(saved.scalar_type()));
  check_result_type(x_type, grad.scalar_type());
  check_options(arguments, ScoresLike::of(saved));
  if (from_x) check_stats(stats, saved);
  TORCH_CHECK_VALUE(from_x || !(has_option_that(arguments, FromY::kFails) ||
                                has_option_that(arguments, FromY::kIgnoresIt)),
                    "without stats, the backward pass takes only a scale and a window");

  Gradients result;
  if (arguments.flag("wants_x")) result.x = allocate_scores(saved, x_type, arguments);
  if (arguments.has("bias_shape")) {
    const std::vector<c10::SymInt> shape = arguments["bias_shape"].toSymIntVector();
    check_broadcasts(shape, "bias", saved.sym_sizes());
    result.bias = allocate(saved, shape, at::toOpMathType(x_type));
  }
  if (arguments.has("sink")) result.sink = allocate_per_row(saved, 1);
  if (!saved.is_meta()) {
    if (result.bias.defined()) result.bias.zero_();
    if (saved.numel() != 0) {
      const bool has_bias =
          result.bias.defined();  // whose kernel may read `grad` after grad_x is written
      const KernelLayout layout(result.x, arguments, !from_x && !has_bias);
      run_backward(layout.input(grad, !has_bias), layout.input(saved, false),
                   from_x ? stats.contiguous() : Tensor(), arguments, x_type,
                   {layout.target(), result.bias, result.sink});
      layout.finish();
    } else if (result.sink.defined()) {
      result.sink.zero_();
    }
  }
  return {{"grad_x", result.x}, {"grad_bias", result.bias}, {"sink_rows", result.sink}};
}

Values softmax_backward_into_op(const Values& arguments) {
  const Tensor grad = arguments.tensor("grad");
  const Tensor y = arguments.tensor("y");
  const Tensor out = arguments.tensor("out");
  check_floating(y, "y");
  check_like(grad, "grad", y, "y", y.scalar_type());
  check_like(out, "out", y, "y", y.scalar_type());
  check_options(arguments, ScoresLike::of(y));
  overwrite(out, "out", [&](const Tensor& target) {
    run_backward(safe_from(target, with_adjacent_keys(grad)),
                 safe_from(target, with_adjacent_keys(y)), {}, arguments, y.scalar_type(),
                 {.x = target});
  });
  return {};
}

Values keep_for_softmax_backward(const Values& arguments, const Values& results) {
  const Tensor x = arguments.tensor("x");
  const bool from_x = results.has("stats");
  Values kept{{"saved", from_x ? x : results.tensor("y")},
              {"stats", results["stats"]},
              {"x_dtype", x.scalar_type()},
              {"keys_at", arguments["keys_at"]}};
  for (const auto& [name, value] :
       options_of(arguments, from_x ? std::nullopt : std::optional(FromY::kTakesIt)))
    kept.set(name, value);
  if (arguments.has("bias")) kept.set("bias_shape", arguments.tensor("bias").sym_sizes());
  // The second derivative reads the seed. vmap cannot view it, and never draws it twice.
  if (!is_transformed()) take_row_numbers(kept, "stats", per_row_shape(x, 2));
  return kept;
}

Values softmax_gradients(const Values& kept, const Values& grads, const Names& wanted) {
  if (!grads.has("y")) return {};
  Values arguments = kept;
  arguments.set("grad", grads["y"]);
  arguments.set("wants_x", contains(wanted, "x"));
  if (!contains(wanted, "bias")) arguments.set("bias_shape", {});
  const Values found = Op::named("softmax_backward")(std::move(arguments));
  Values gradients{{"x", found["grad_x"]}, {"bias", found["grad_bias"]}};
  if (contains(wanted, "sink")) gradients.set("sink", sum_per_head(found.tensor("sink_rows"), 3));
  return gradients;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpmax, library) {
  const std::string options = first_options_schema();
  const std::string later = later_options_schema();
  Op::define(library, "softmax",
             "Tensor x" + options + ", ScalarType? dtype, int? keys_at=None" + later,
             {"y", "stats"}, softmax_op,
             Derivative{{"x", "bias", "sink"},
                        {"y"},
                        {},
                        nullptr,
                        {},
                        keep_for_softmax_backward,
                        softmax_gradients,
                        call_and_record<Softmax>});
  Op::define(library, "softmax_",
             "Tensor(a!) x, Tensor? hide, Tensor? bias, float scale, SymInt? left, SymInt? right, "
             "bool top_left",
             {}, softmax_in_place_op);
  Op::define(library, "softmax_backward",
             "Tensor grad, Tensor saved, Tensor? stats" + options +
                 ", ScalarType? x_dtype, bool wants_x, SymInt[]? bias_shape, int? keys_at=None" +
                 later,
             {"grad_x", "grad_bias", "sink_rows"}, softmax_backward_op);
  Op::define(library, "softmax_backward_into", "Tensor grad, Tensor y, float scale, Tensor(a!) out",
             {}, softmax_backward_into_op);
}

}  // namespace warpmax::ops
