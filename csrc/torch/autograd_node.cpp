#include "autograd_node.h"

#include <torch/csrc/autograd/custom_function.h>

namespace warpmax::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The tensors among `values` that `names` has, in that order. Bit i: it has the i-th name.
std::pair<variable_list, int64_t> present(const Values& values, const Names& names) {
  std::pair<variable_list, int64_t> found;
  found.first.reserve(names.size());
  for (size_t i = 0; i < names.size(); ++i) {
    if (!values.has(names[i])) continue;
    found.first.push_back(values.tensor(names[i]));
    found.second |= int64_t{1} << i;
  }
  return found;
}

Names selected(const Names& names, int64_t bits) {
  Names chosen;
  for (size_t i = 0; i < names.size(); ++i) {
    if ((bits >> i & 1) != 0) chosen.push_back(names[i]);
  }
  return chosen;
}

// Compiled autograd hashes what a node holds, which it cannot do with a list. Ours are shapes.
c10::IValue hashable(const c10::IValue& value) {
  return value.isList() ? c10::ivalue::Tuple::create(value.toListRef().vec()) : value;
}

c10::IValue as_given(const c10::IValue& value) {
  if (!value.isTuple()) return value;
  std::vector<c10::SymInt> shape;
  for (const c10::IValue& size : value.toTupleRef().elements()) shape.push_back(size.toSymInt());
  return shape;
}

// What a node remembers. Compiled autograd can carry only IValues, so it is stored as one tuple.
struct Record {
  const Op& op;
  int64_t present_inputs;
  int64_t present_outputs;
  Values kept;

  // Tensors go where autograd's hooks and checks see them, and leave None behind their names.
  void save(AutogradContext* ctx) const {
    variable_list tensors;
    std::vector<c10::IValue> fields;
    std::string names;
    tensors.reserve(kept.size());
    fields.reserve(kept.size() + 3);
    names.reserve(16 * kept.size());
    names.append(op.name()).push_back('\0');
    fields.emplace_back(present_inputs);
    fields.emplace_back(present_outputs);
    for (const auto& [name, value] : kept) {
      if (value.isTensor()) tensors.push_back(value.toTensor());
      fields.push_back(value.isTensor() ? c10::IValue() : hashable(value));
      names.append(name.c_str()).push_back('\0');
    }
    fields.emplace_back(std::move(names));
    ctx->save_for_backward(std::move(tensors));
    ctx->saved_data["record"] = c10::ivalue::Tuple::create(std::move(fields));
  }

  static Record restore(AutogradContext* ctx) {
    const auto& fields = ctx->saved_data["record"].toTupleRef().elements();
    const char* names = fields[fields.size() - 1].toStringRef().data();
    const auto next_name = [&] {
      const std::string_view name = names;
      names += name.size() + 1;
      return name;
    };
    Record record{Op::named(next_name()), fields[0].toInt(), fields[1].toInt(), {}};
    const variable_list tensors = ctx->get_saved_variables();
    auto tensor = tensors.begin();
    for (size_t i = 2; i + 1 < fields.size(); ++i)
      record.kept.add(Name(next_name()),
                      fields[i].isNone() ? c10::IValue(*tensor++) : as_given(fields[i]));
    return record;
  }
};

const Derivative& derivative_of(const Op& op) {
  return *op.derivative();  // NOLINT(bugprone-unchecked-optional-access): or there would be no node
}

struct Call {
  const Op& op;
  const Derivative& derivative;
  const Values& arguments;
  const Names& unasked;
  int64_t present_inputs;
  Values results;
};

}  // namespace

// Its name is the grad_fn's.
template <class OpName>
struct Backward : torch::autograd::Function<Backward<OpName>> {
  // It returns the results that have a gradient, and leaves all in `call`.
  static variable_list forward(AutogradContext* ctx, at::TensorList /*inputs*/, Call* call) {
    call->results = call->op.without_autograd(call->arguments);
    Record record{call->op, call->present_inputs, 0,
                  call->derivative.keep(call->arguments, call->results)};
    for (const Name name : call->unasked) call->results.set(name, {});
    variable_list outputs;
    std::tie(outputs, record.present_outputs) = present(call->results, call->derivative.results);
    record.save(ctx);
    ctx->set_materialize_grads(false);
    return outputs;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& output_grads) {
    const Record record = Record::restore(ctx);
    const Derivative& derivative = derivative_of(record.op);
    const Names inputs = selected(derivative.arguments, record.present_inputs);
    const Names outputs = selected(derivative.results, record.present_outputs);
    Values grads;
    for (size_t i = 0; i < outputs.size(); ++i) grads.set(outputs[i], output_grads[i]);
    Names wanted;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (ctx->needs_input_grad(i)) wanted.push_back(inputs[i]);
    }

    const Values found = record.op.gradients(record.kept, grads, wanted);
    variable_list input_grads;
    for (const Name name : inputs) input_grads.push_back(found.tensor(name));
    input_grads.emplace_back();  // of `call`
    return input_grads;
  }
};

template <class OpName>
Values call_and_record(const Op& op, const Values& arguments, const Names& unasked) {
  const Derivative& derivative = derivative_of(op);
  const auto [inputs, present_inputs] = present(arguments, derivative.arguments);
  Call call{op, derivative, arguments, unasked, present_inputs, {}};
  const variable_list outputs = Backward<OpName>::apply(at::TensorList(inputs), &call);
  auto output = outputs.begin();
  for (const Name name : derivative.results) {
    if (call.results.has(name)) call.results.set(name, *output++);
  }
  return std::move(call.results);
}

template Values call_and_record<Attention>(const Op&, const Values&, const Names&);
template Values call_and_record<CrossEntropy>(const Op&, const Values&, const Names&);
template Values call_and_record<LogSoftmax>(const Op&, const Values&, const Names&);
template Values call_and_record<Softmax>(const Op&, const Values&, const Names&);

}  // namespace warpmax::ops
