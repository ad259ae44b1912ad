#include "autograd_node.h"

#include <torch/csrc/autograd/custom_function.h>

namespace warpmax::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The tensors among `values` that `names` has, in that order. Bit i: it has the i-th name.
std::pair<variable_list, int64_t> present(const Values& values, const Names& names) {
  std::pair<variable_list, int64_t> found;
  for (size_t i = 0; i < names.size(); ++i) {
    if (!values.has(names[i])) continue;
    found.first.push_back(values.tensor(names[i]));
    found.second |= int64_t{1} << i;
  }
  return found;
}

Names selected(const Names& names, const c10::IValue& bits) {
  Names chosen;
  for (size_t i = 0; i < names.size(); ++i) {
    if ((bits.toInt() >> i & 1) != 0) chosen.push_back(names[i]);
  }
  return chosen;
}

// Tensors go where autograd's hooks and checks see them, and leave None behind their names.
void save(AutogradContext* ctx, const Values& kept) {
  variable_list tensors;
  std::vector<c10::IValue> others;
  std::string names;
  for (const auto& [name, value] : kept) {
    if (value.isTensor()) tensors.push_back(value.toTensor());
    others.push_back(value.isTensor() ? c10::IValue() : value);
    names.append(name.c_str()).push_back('\0');
  }
  others.emplace_back(std::move(names));
  ctx->save_for_backward(std::move(tensors));
  ctx->saved_data["kept"] = c10::ivalue::Tuple::create(std::move(others));
}

Values restore(AutogradContext* ctx) {
  const variable_list tensors = ctx->get_saved_variables();
  auto tensor = tensors.begin();
  const auto& others = ctx->saved_data["kept"].toTupleRef().elements();
  const char* names = others[others.size() - 1].toStringRef().data();
  Values kept;
  for (size_t i = 0; i + 1 < others.size(); ++i) {
    const std::string_view name = names;
    kept.add(Name(name), others[i].isNone() ? c10::IValue(*tensor++) : others[i]);
    names += name.size() + 1;
  }
  return kept;
}

struct Call {
  const Op& op;
  const Derivative& derivative;
  const Values& arguments;
  int64_t present_inputs;
  Values results;
};

}  // namespace

// Its name is the grad_fn's.
struct Backward : torch::autograd::Function<Backward> {
  // It returns the results that have a gradient, and leaves all in `call`.
  static variable_list forward(AutogradContext* ctx, at::TensorList /*inputs*/, Call* call) {
    call->results = call->op.without_autograd(call->arguments);
    save(ctx, call->derivative.keep(call->arguments, call->results));
    auto [outputs, present_outputs] = present(call->results, call->derivative.results);
    ctx->saved_data["op"] =
        c10::ivalue::Tuple::create(call->op.name(), call->present_inputs, present_outputs);
    ctx->set_materialize_grads(false);
    return outputs;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& output_grads) {
    const auto& about = ctx->saved_data["op"].toTupleRef().elements();
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): or there would be no node
    const Derivative& derivative = *Op::named(about[0].toStringRef()).derivative();
    const Names inputs = selected(derivative.arguments, about[1]);
    const Names outputs = selected(derivative.results, about[2]);
    Values grads;
    for (size_t i = 0; i < outputs.size(); ++i) grads.set(outputs[i], output_grads[i]);
    Names wanted;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (ctx->needs_input_grad(i)) wanted.push_back(inputs[i]);
    }

    const Values found = derivative.gradients(restore(ctx), grads, wanted);
    variable_list input_grads;
    for (const Name name : inputs) input_grads.push_back(found.tensor(name));
    input_grads.emplace_back();  // of `call`
    return input_grads;
  }
};

Values call_and_record(const Op& op, const Derivative& derivative, const Values& arguments) {
  const auto [inputs, present_inputs] = present(arguments, derivative.arguments);
  Call call{op, derivative, arguments, present_inputs, {}};
  const variable_list outputs = Backward::apply(at::TensorList(inputs), &call);
  auto output = outputs.begin();
  for (const Name name : derivative.results) {
    if (call.results.has(name)) call.results.set(name, *output++);
  }
  return std::move(call.results);
}

}  // namespace warpmax::ops
