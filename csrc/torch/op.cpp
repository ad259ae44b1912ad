#include "op.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/forward_grad.h>

#include <map>

#include "checks.h"

namespace warpmax::ops {
namespace {

std::map<std::string, Op, std::less<>>& all_ops() {
  static std::map<std::string, Op, std::less<>> ops;
  return ops;
}

// The released schemas name no defaults.
c10::IValue default_of(const c10::Argument& argument) {
  if (const auto& named = argument.default_value()) return *named;
  switch (argument.type()->kind()) {
    case c10::TypeKind::BoolType: return false;
    case c10::TypeKind::IntType: return 0;
    case c10::TypeKind::FloatType: return argument.name() == "scale" ? 1.0 : 0.0;
    default: return {};
  }
}

bool requires_grad(const Values::Entry& entry) {
  return entry.value.isTensor() && entry.value.toTensor().requires_grad();
}

bool needs_gradient(const Values& arguments) {
  return at::GradMode::is_enabled() &&
         std::any_of(arguments.begin(), arguments.end(), requires_grad);
}

bool covers(const Derivative& derivative, const Values& arguments) {
  return std::none_of(arguments.begin(), arguments.end(), [&](const Values::Entry& entry) {
    if (requires_grad(entry)) return !contains(derivative.arguments, entry.name);
    return contains(derivative.rare_flags, entry.name) &&
           (!entry.value.isBool() || entry.value.toBool());
  });
}

}  // namespace

bool in_forward_mode() { return torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr; }

bool is_transformed() {
  return c10::impl::tls_is_dispatch_key_included(
             c10::DispatchKey::FuncTorchDynamicLayerFrontMode) ||
         in_forward_mode();
}

class Op::BoxedKernel : public c10::OperatorKernel {
 public:
  explicit BoxedKernel(const Op& op) : op_(op) {}

  void operator()(const c10::OperatorHandle& /*handle*/, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    Values arguments;
    auto given = stack->end() - static_cast<int64_t>(op_.defaults_.size());
    for (const Values::Entry& argument : op_.defaults_) {
      if (given->isTensor()) check_has_memory(given->toTensor(), argument.name.c_str());
      arguments.add(argument.name, std::move(*given));
      ++given;
    }
    torch::jit::drop(stack, op_.defaults_.size());
    const Values results = op_.kernel_(arguments);
    for (const Name name : op_.results_) stack->emplace_back(results.tensor(name));
  }

 private:
  const Op& op_;
};

void Op::define(torch::Library& library, const std::string& name, const std::string& arguments,
                const Names& results, Kernel kernel, std::optional<Derivative> derivative) {
  std::string schema = name + "(" + arguments + ") -> (";
  for (size_t i = 0; i < results.size(); ++i) schema += i == 0 ? "Tensor" : ", Tensor";
  library.def((schema + ")").c_str(), {at::Tag::pt2_compliant_tag});

  Op& op = all_ops()[name];
  op.name_ = name;
  op.results_ = results;
  op.kernel_ = kernel;
  op.derivative_ = std::move(derivative);
  op.handle_ = c10::Dispatcher::singleton().findSchemaOrThrow(("warpmax::" + name).c_str(), "");
  for (const c10::Argument& argument : op.handle_->schema().arguments())
    op.defaults_.push_back({Name(argument.name()), default_of(argument)});
  op.serve(library, c10::DispatchKey::CPU);
  op.serve(library, c10::DispatchKey::CUDA);
  op.serve(library, c10::DispatchKey::Meta);
}

void Op::define_viewed(const std::string& name, const Op& op, Views views) {
  Op& viewed = all_ops()[name] = op;
  viewed.name_ = name;
  viewed.views_ = views;
}

void Op::serve(torch::Library& library, c10::DispatchKey key) const {
  auto function = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(*this));
  library.impl(name_.c_str(), torch::dispatch(key, std::move(function)));
}

const Op& Op::named(std::string_view name) {
  const auto found = all_ops().find(name);
  TORCH_INTERNAL_ASSERT(found != all_ops().end(), "warpmax has no op ", name);
  return found->second;
}

Values Op::operator()(Values arguments) const {
  const bool transformed = is_transformed();
  if (!transformed && !needs_gradient(arguments)) return without_autograd(arguments);
  if (!derivative_) return dispatch(arguments);
  Names unasked;
  if (derivative_->flag != nullptr) {
    const Name flag{std::string_view(derivative_->flag)};
    if (!arguments.flag(flag)) unasked = derivative_->flag_results;
    arguments.set(flag, true);
  }
  if (transformed || !covers(*derivative_, arguments)) return dispatch(arguments);
  return derivative_->call_and_record(*this, arguments, unasked);
}

Values Op::without_autograd(const Values& arguments) const {
  const at::AutoDispatchBelowADInplaceOrView past_autograd;
  return dispatch(arguments);
}

Values Op::gradients(const Values& kept, const Values& grads, const Names& wanted) const {
  const auto rule = derivative_->gradients;  // NOLINT(bugprone-unchecked-optional-access)
  if (views_ == nullptr) return rule(kept, grads, wanted);
  std::optional<at::AutoDispatchBelowADInplaceOrView> past_autograd;
  if (!at::GradMode::is_enabled() && !is_transformed()) past_autograd.emplace();
  return views_(rule(views_(kept), views_(grads), wanted));
}

Values Op::dispatch(const Values& arguments) const {
  return views_ == nullptr ? call_boxed(arguments) : views_(call_boxed(views_(arguments)));
}

Values Op::call_boxed(const Values& arguments) const {
  torch::jit::Stack stack;
  stack.reserve(defaults_.size());
  for (const auto& [name, absent] : defaults_) {
    const c10::IValue& given = arguments[name];
    stack.push_back(given.isNone() ? absent : given);
  }
  handle_->callBoxed(stack);  // NOLINT(bugprone-unchecked-optional-access): define() has set it
  Values results;
  for (size_t i = 0; i < results_.size(); ++i) results.add(results_[i], std::move(stack[i]));
  return results;
}

}  // namespace warpmax::ops
