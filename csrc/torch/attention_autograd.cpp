#include "attention_autograd.h"

#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>

namespace warpmax::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

// The two ops, and what their schemas say of the arguments that both start with.
struct Ops {
  c10::OperatorHandle forward = find(kOpName<attend>);
  c10::OperatorHandle backward = find("warpmax::attention_backward");
  size_t bias = position("bias");
  size_t sink = position("sink");
  size_t shared = position("deterministic") + 1;

  static const Ops& get() {
    static const Ops ops;
    return ops;
  }

 private:
  static c10::OperatorHandle find(const char* name) {
    return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  }

  size_t position(const char* name) const {
    return forward.schema().argumentIndexWithName(name).value_or(0);
  }
};

Tensor tensor_in(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : Tensor();
}

c10::IValue tensor_or_none(const Tensor& tensor) {
  return tensor.defined() ? c10::IValue(tensor) : c10::IValue();
}

void call_past_autograd(const c10::OperatorHandle& op, Stack& stack) {
  const at::AutoDispatchBelowADInplaceOrView past_autograd;
  op.callBoxed(stack);
}

}  // namespace

// Its name is the grad_fn's.
struct Attention : torch::autograd::Function<Attention> {
  // The tensors repeat those arguments that have a gradient. Returns out, lse and any probs.
  static variable_list forward(AutogradContext* ctx, const Tensor& /*q*/, const Tensor& /*k*/,
                               const Tensor& /*v*/, const OptionalTensor& /*bias*/,
                               const OptionalTensor& /*sink*/, const Stack& arguments) {
    const Ops& ops = Ops::get();
    Stack results = arguments;
    call_past_autograd(ops.forward, results);

    variable_list tensors;
    Stack scalars;
    for (size_t i = 0; i < ops.shared; ++i) {
      tensors.push_back(tensor_in(arguments[i]));
      scalars.push_back(arguments[i].isTensor() ? c10::IValue() : arguments[i]);
    }
    for (size_t i = 0; i < 3; ++i) tensors.push_back(results[i].toTensor());
    ctx->save_for_backward(std::move(tensors));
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
    stack.resize(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].defined()) stack[i] = tensors[i];
    }
    const Tensor& out = tensors[ops.shared];
    torch::jit::push(stack, grads[0].defined() ? grads[0] : at::zeros_like(out),
                     tensor_or_none(grads[1]), wants_bias);
    if (at::GradMode::is_enabled()) {
      ops.backward.callBoxed(stack);  // whose own derivative raises
    } else {
      call_past_autograd(ops.backward, stack);
    }

    Tensor grad_sink;
    if (wants_sink) {
      const Tensor rows = stack[4].toTensor().sum(-1);
      grad_sink = rows.dim() == 1 ? rows : rows.sum(0);
    }
    return {stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor(),
            tensor_in(stack[3]), grad_sink,           Tensor()};
  }
};

std::tuple<Tensor, Tensor, Tensor, Tensor> attend_differentiably(const Stack& arguments) {
  const Ops& ops = Ops::get();
  variable_list outputs =
      Attention::apply(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toTensor(),
                       arguments[ops.bias].toOptional<Tensor>(),
                       arguments[ops.sink].toOptional<Tensor>(), arguments);
  outputs.resize(3);
  return {outputs[0], outputs[1], Tensor(), outputs[2]};
}

}  // namespace warpmax::ops
