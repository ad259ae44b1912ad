#include "attention_autograd.h"

#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>

#include <array>

namespace warpmax::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

// The two ops, and where the backward op takes its arguments. Both start with the same.
struct Ops {
  c10::OperatorHandle forward = find(kOpName<attend>);
  c10::OperatorHandle backward = find("warpmax::attention_backward");
  size_t bias = position("bias");
  size_t sink = position("sink");
  size_t shared = position("deterministic") + 1;
  size_t out = position("out");
  size_t grad_out = position("grad_out");

  static const Ops& get() {
    static const Ops ops;
    return ops;
  }

 private:
  static c10::OperatorHandle find(const char* name) {
    return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  }

  size_t position(const char* name) const {
    return backward.schema().argumentIndexWithName(name).value_or(0);
  }
};

Tensor tensor_in(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : Tensor();
}

c10::IValue tensor_or_none(const Tensor& tensor) {
  return tensor.defined() ? c10::IValue(tensor) : c10::IValue();
}

Tensor as_one_sequence(const Tensor& tokens) {
  const c10::SymIntArrayRef sizes = tokens.sym_sizes();
  return tokens.reshape_symint({1, sizes[0], sizes[1] * sizes[2], sizes[3]});
}

void call_forward(const Ops& ops, Stack& stack, TokenLayout layout) {
  const at::AutoDispatchBelowADInplaceOrView past_autograd;
  if (layout == TokenLayout::kAsInOp) return ops.forward.callBoxed(stack);
  const Tensor q = stack[0].toTensor();
  for (size_t i = 0; i < 3; ++i) stack[i] = as_one_sequence(stack[i].toTensor());
  ops.forward.callBoxed(stack);
  const Tensor out = stack[0].toTensor();
  stack[0] = out.view_symint({q.sym_size(0), q.sym_size(1), q.sym_size(2) * out.sym_size(3)});
}

void call_backward(const Ops& ops, Stack& stack, TokenLayout layout) {
  // Under grad mode the op records its own derivative, which raises.
  std::optional<at::AutoDispatchBelowADInplaceOrView> past_autograd;
  if (!at::GradMode::is_enabled()) past_autograd.emplace();
  if (layout == TokenLayout::kAsInOp) return ops.backward.callBoxed(stack);
  const std::array tokens{stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor()};
  for (size_t i = 0; i < 3; ++i) stack[i] = as_one_sequence(tokens[i]);
  c10::SymDimVector out_shape(stack[0].toTensor().sym_sizes());
  out_shape.back() = tokens[2].sym_size(3);
  for (const size_t i : {ops.out, ops.grad_out})
    stack[i] = stack[i].toTensor().reshape_symint(out_shape);
  ops.backward.callBoxed(stack);
  for (size_t i = 0; i < 3; ++i) stack[i] = stack[i].toTensor().view_symint(tokens[i].sym_sizes());
}

}  // namespace

// Its name is the grad_fn's.
struct Attention : torch::autograd::Function<Attention> {
  // The tensors repeat those arguments that have a gradient. Returns out, lse and any probs.
  static variable_list forward(AutogradContext* ctx, const Tensor& /*q*/, const Tensor& /*k*/,
                               const Tensor& /*v*/, const OptionalTensor& /*bias*/,
                               const OptionalTensor& /*sink*/, const Stack& arguments,
                               TokenLayout layout) {
    const Ops& ops = Ops::get();
    Stack results = arguments;
    call_forward(ops, results, layout);

    variable_list tensors;
    Stack scalars;
    for (size_t i = 0; i < ops.shared; ++i) {
      tensors.push_back(tensor_in(arguments[i]));
      scalars.push_back(arguments[i].isTensor() ? c10::IValue() : arguments[i]);
    }
    for (size_t i = 0; i < 3; ++i) tensors.push_back(results[i].toTensor());
    ctx->save_for_backward(std::move(tensors));
    scalars.emplace_back(static_cast<int64_t>(layout));
    ctx->saved_data["scalars"] = c10::ivalue::Tuple::create(std::move(scalars));
    ctx->set_materialize_grads(false);

    variable_list outputs{results[0].toTensor(), results[1].toTensor()};
    if (const Tensor probs = tensor_in(results[3]); probs.defined()) outputs.push_back(probs);
    return outputs;
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        grads.size() < 3 || !grads[2].defined(),
        "the probs of warpmax.attention have no derivative; detach them, or use warpmax.softmax");
    for (const Tensor& grad : grads) {
      TORCH_CHECK_NOT_IMPLEMENTED(!grad.defined() || !grad._fw_grad(0).defined(),
                                  "warpmax.attention has no forward-mode derivative");
    }
    const Ops& ops = Ops::get();
    const variable_list tensors = ctx->get_saved_variables();
    // Only the tensors that were given count as inputs.
    const bool has_bias = tensors[ops.bias].defined();
    const bool wants_bias = has_bias && ctx->needs_input_grad(3);
    const bool wants_sink = tensors[ops.sink].defined() && ctx->needs_input_grad(has_bias ? 4 : 3);

    Stack stack = ctx->saved_data["scalars"].toTupleRef().elements().vec();
    const auto layout = static_cast<TokenLayout>(torch::jit::pop(stack).toInt());
    stack.resize(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].defined()) stack[i] = tensors[i];
    }
    const Tensor& out = tensors[ops.out];
    torch::jit::push(stack, grads[0].defined() ? grads[0] : at::zeros_like(out),
                     tensor_or_none(grads[1]), wants_bias);
    call_backward(ops, stack, layout);

    Tensor grad_sink;
    if (wants_sink) {
      const Tensor rows = stack[4].toTensor().sum(-1);
      grad_sink = rows.dim() == 1 ? rows : rows.sum(0);
    }
    return {stack[0].toTensor(),
            stack[1].toTensor(),
            stack[2].toTensor(),
            tensor_in(stack[3]),
            grad_sink,
            Tensor(),
            Tensor()};
  }
};

std::tuple<Tensor, Tensor, Tensor, Tensor> attend_differentiably(const Stack& arguments,
                                                                 TokenLayout layout) {
  const Ops& ops = Ops::get();
  variable_list outputs =
      Attention::apply(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toTensor(),
                       arguments[ops.bias].toOptional<Tensor>(),
                       arguments[ops.sink].toOptional<Tensor>(), arguments, layout);
  outputs.resize(3);
  return {outputs[0], outputs[1], Tensor(), outputs[2]};
}

}  // namespace warpmax::ops
