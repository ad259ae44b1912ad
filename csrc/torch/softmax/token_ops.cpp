// The ops behind the losses. token_params.h says what they sum; Python makes the losses of that.
#include "softmax/token_ops.h"

#include <ATen/OpMathType.h>

#include <cstring>

#include "back_end.h"
#include "op.h"
#include "softmax/call.h"
#include "softmax/rows.h"

namespace warpmax::ops {
namespace {

using softmax::TokenParams;

struct PerToken {
  Name name;
  View TokenParams::*view;
};

// The backward ops take `max`, and the others' gradients, under the same names.
constexpr PerToken kPerToken[] = {
    {"max", &TokenParams::max},
    {"weight_sum", &TokenParams::weight_sum},
    {"target_score", &TokenParams::target_score},
    {"score_sum", &TokenParams::score_sum},
    {"moment", &TokenParams::moment},
};

void check_tokens(const Values& arguments) {
  const Tensor logits = arguments.tensor("logits");
  const Tensor target = arguments.tensor("target");
  check_floating(logits, "logits");
  TORCH_CHECK_VALUE(logits.dim() > 0 && TORCH_GUARD_OR_TRUE(logits.sym_size(-1).sym_gt(0)),
                    "logits got shape ", logits.sym_sizes(),
                    "; it takes [..., V], with at least one class");
  TORCH_CHECK_TYPE(target.scalar_type() == at::kLong || target.scalar_type() == at::kInt,
                   "target got ", name_of(target.scalar_type()),
                   "; it takes class ids in torch.int64 or torch.int32");
  const c10::SymIntArrayRef tokens = logits.sym_sizes().slice(0, logits.dim() - 1);
  TORCH_CHECK_VALUE(target.sym_sizes() == tokens, "target got shape ", target.sym_sizes(),
                    "; the logits ", logits.sym_sizes(), " have their classes last, so it takes ",
                    tokens);
  check_device(target, "target", logits.device());
  check_options(arguments, ScoresLike::of(logits));

  const auto check_numbers = [&](Name name, c10::SymIntArrayRef shape) {
    const Tensor tensor = arguments.tensor(name);
    const at::ScalarType type = at::toOpMathType(logits.scalar_type());
    if (!tensor.defined()) return;
    TORCH_CHECK_VALUE(tensor.sym_sizes() == shape && tensor.scalar_type() == type, name.c_str(),
                      " must have shape ", shape, " and ", name_of(type));
    check_device(tensor, name.c_str(), logits.device());
  };
  check_numbers("class_weight", logits.sym_size(-1));
  for (const auto& [name, view] : kPerToken) check_numbers(name, tokens);
}

void check_class_ids(const Tensor& target, int64_t classes, int64_t ignore_index) {
  for (const int64_t id : c10::ArrayRef(target.const_data_ptr<int64_t>(), target.numel())) {
    TORCH_CHECK_VALUE(id == ignore_index || (id >= 0 && id < classes), "target got the class ", id,
                      "; it takes 0 to ", classes - 1, ", or ignore_index, which is ",
                      ignore_index);
  }
}

// `logits` and `grad_logits`, which is undefined going forward, have adjacent keys.
void run_on_tokens(const Values& arguments, const Tensor& logits, const Values& per_token,
                   const Tensor& grad_logits) {
  const Tensor target = arguments.tensor("target").to(at::kLong).contiguous();
  const Tensor class_weight =
      arguments.has("class_weight") ? arguments.tensor("class_weight").contiguous() : Tensor();
  SoftmaxCall call(logits, logits.scalar_type(), logits.scalar_type(), arguments);
  TokenParams& tokens = call.tokens;
  tokens.ignore_index = arguments["ignore_index"].toSymInt().expect_int();
  tokens.first_class = arguments["first_class"].toSymInt().expect_int();
  TORCH_CHECK_VALUE(tokens.first_class >= 0, "first_class must not be negative");
  if (arguments.has("classes")) {
    tokens.classes = arguments["classes"].toSymInt().expect_int();
    if (target.is_cpu()) check_class_ids(target, tokens.classes, tokens.ignore_index);
  }

  call.bind(call.params.x, logits);
  call.bind(call.params.grad_x, grad_logits);
  call.bind(tokens.target, target, 1);
  call.bind(tokens.class_weight, class_weight);
  for (const auto& [name, view] : kPerToken) call.bind(tokens.*view, per_token.tensor(name), 1);
  call.bind(tokens.loss, per_token.tensor("loss"), 1);
  call.bind(tokens.counted, per_token.tensor("counted"), 1);
  using enum SoftmaxCall::Kernel;
  call.run(grad_logits.defined() ? kTokenSumsBackward : kTokenSums);
}

Values token_sums_backward_in_place_op(const Values& arguments) {
  check_tokens(arguments);
  overwrite(arguments.tensor("logits"), "logits",
            [&](const Tensor& logits) { run_on_tokens(arguments, logits, arguments, logits); });
  return {};
}

}  // namespace

// Without `classes`, a target may be any number.
Values token_sums_op(const Values& arguments) {
  check_tokens(arguments);
  const Tensor logits = arguments.tensor("logits");
  Values sums;
  const auto add = [&](Name name) {
    const Tensor sum = allocate(logits, arguments.tensor("target").sym_sizes(),
                                at::toOpMathType(logits.scalar_type()));
    if (logits.is_cpu() && sum.numel() != 0) std::memset(address_of(sum), 0, sum.nbytes());
    sums.add(name, sum);
  };
  for (const Name name : Names{"max", "weight_sum", "target_score"}) add(name);
  if (arguments.flag("with_score_sum")) add("score_sum");
  if (arguments.flag("with_moment")) add("moment");
  if (arguments.flag("with_loss")) add("loss");
  if (arguments.flag("with_counted")) add("counted");
  if (!logits.is_meta() && logits.numel() != 0)
    run_on_tokens(arguments, with_adjacent_keys(logits), sums, {});
  return sums;
}

Values token_sums_backward_op(const Values& arguments) {
  check_tokens(arguments);
  const Tensor logits = arguments.tensor("logits");
  const Tensor grad = allocate(logits, logits.sym_sizes(), logits.scalar_type());
  if (!logits.is_meta() && logits.numel() != 0)
    run_on_tokens(arguments, with_adjacent_keys(logits, grad), arguments, grad);
  return {{"grad_logits", grad}};
}

TORCH_LIBRARY_FRAGMENT(warpmax, library) {
  const std::string tokens =
      " logits, Tensor target, Tensor? class_weight, float scale, float? softcap, "
      "SymInt ignore_index, SymInt first_class, ";
  const std::string grads =
      "Tensor max, Tensor? weight_sum, Tensor? target_score, Tensor? score_sum, Tensor? moment";
  Op::define(
      library, "token_sums",
      "Tensor" + tokens + "SymInt? classes, bool with_score_sum, bool with_moment, bool overwrites",
      {"max", "weight_sum", "target_score", "score_sum", "moment"}, token_sums_op);
  Op::define(library, "token_sums_backward", "Tensor" + tokens + grads, {"grad_logits"},
             token_sums_backward_op);
  Op::define(library, "token_sums_backward_", "Tensor(a!)" + tokens + grads, {},
             token_sums_backward_in_place_op);
}

}  // namespace warpmax::ops
