// The plain cross-entropy as one op, with its gradient in C++. Composed in Python, as every other
// loss is, a small one takes several times as long as PyTorch's.
#include <ATen/EmptyTensor.h>

#include <numeric>

#include "autograd_node.h"
#include "op.h"
#include "softmax/token_ops.h"

namespace warpmax::ops {
namespace {

// For the ops of the token sums.
Values about_tokens(const Values& arguments) {
  Values tokens{{"first_class", 0}};
  for (const Name name : Names{"logits", "target", "scale", "softcap", "ignore_index"})
    tokens.add(name, arguments[name]);
  return tokens;
}

// On the CPU, PyTorch's sum takes longer to start than a small call's tokens take to add.
Tensor total_of(const Tensor& per_token) {
  if (!per_token.is_cpu() || per_token.scalar_type() != at::kFloat) return per_token.sum();
  const float* numbers = per_token.const_data_ptr<float>();
  Tensor total = at::detail::empty_cpu({}, at::kFloat);
  *total.mutable_data_ptr<float>() =
      static_cast<float>(std::accumulate(numbers, numbers + per_token.numel(), 0.0));
  return total;
}

// A mean also gives the `divisor` of its sum.
Values plain_loss_op(const Values& arguments) {
  const Tensor logits = arguments.tensor("logits");
  const bool per_token = arguments.flag("per_token");
  Values tokens = about_tokens(arguments);
  if (logits.dim() > 0) tokens.add("classes", logits.sym_size(-1));
  tokens.add("with_loss", true);
  tokens.add("with_counted", !per_token && arguments.flag("mean"));
  Values results = token_sums_op(tokens);
  if (per_token) return results;
  const Tensor loss = total_of(results.tensor("loss"));
  if (results.has("counted")) {
    results.add("divisor", total_of(results.tensor("counted")));
    loss.div_(results.tensor("divisor"));
  }
  results.set("loss", loss);
  return results;
}

// An ignored token's numbers may be anything, so nothing is masked.
Values plain_loss_backward_op(const Values& arguments) {
  const Tensor weight_sum = arguments.tensor("weight_sum");
  Tensor grad = arguments.tensor("grad");
  if (arguments.has("divisor")) grad = grad.div(arguments.tensor("divisor"));
  Values tokens = about_tokens(arguments);
  tokens.add("max", arguments["max"]);
  tokens.add("weight_sum", grad.div(weight_sum));
  tokens.add("target_score", grad.neg().expand_symint(weight_sum.sym_sizes()));
  return token_sums_backward_op(tokens);
}

Values keep_for_plain_loss_backward(const Values& arguments, const Values& results) {
  Values kept = about_tokens(arguments);
  for (const Name name : Names{"max", "weight_sum", "divisor"}) kept.add(name, results[name]);
  return kept;
}

Values plain_loss_gradients(const Values& kept, const Values& grads, const Names& /*wanted*/) {
  if (!grads.has("loss")) return {};
  static const Op& backward = Op::named("plain_loss_backward");
  Values arguments = kept;
  arguments.add("grad", grads["loss"]);
  return {{"logits", backward(std::move(arguments))["grad_logits"]}};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpmax, library) {
  const std::string tokens =
      "Tensor logits, Tensor target, float scale, float? softcap, SymInt ignore_index, ";
  Op::define(library, "plain_loss", tokens + "bool per_token, bool mean",
             {"loss", "max", "weight_sum", "divisor"}, plain_loss_op,
             Derivative{{"logits"},
                        {"loss"},
                        {},
                        nullptr,
                        {},
                        keep_for_plain_loss_backward,
                        plain_loss_gradients,
                        call_and_record<CrossEntropy>});
  Op::define(library, "plain_loss_backward",
             tokens + "Tensor grad, Tensor max, Tensor weight_sum, Tensor? divisor",
             {"grad_logits"}, plain_loss_backward_op);
}

}  // namespace warpmax::ops
