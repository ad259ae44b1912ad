// The switch's kernels for PyTorch's own ops. The dispatcher reaches them however a call is
// spelled, from every thread and after autocast, and other ops pay nothing.
#include "switch/overrides.h"

#include <ATen/Context.h>
#include <ATen/ops/cross_entropy_loss_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/cross_entropy_loss_ops.h>
#include <ATen/ops/log_softmax_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/log_softmax_ops.h>
#include <ATen/ops/scaled_dot_product_attention_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/scaled_dot_product_attention_ops.h>
#include <ATen/ops/softmax_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/softmax_ops.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/library.h>

#include <array>
#include <atomic>

#include "op.h"
#include "switch/calls.h"
#include "switch/recomputation.h"

namespace warpmax::ops {
namespace {

namespace py = pybind11;
using c10::DispatchKey;

struct Function {
  const char* name;
  std::atomic<bool> is_on = false;
  std::array<std::atomic<int64_t>, std::size(kVerdictTexts)> counts{};

  bool takes(Verdict verdict) {
    counts[static_cast<size_t>(verdict)].fetch_add(1, std::memory_order_relaxed);
    return verdict == Verdict::kTaken;
  }
};

Function switched_sdpa{"scaled_dot_product_attention"};
Function switched_softmax{"softmax"};
Function switched_log_softmax{"log_softmax"};
Function switched_cross_entropy{"cross_entropy"};
std::atomic<bool> ignores_speed = false;
thread_local bool is_in_pytorchs_loss = false;  // which calls log_softmax
Precedents precedents;
// Python functions, which are never released.
py::handle are_compiled;
py::handle fused_cross_entropy;

bool is_plain(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kPlain{DispatchKey::CPU,
                                       DispatchKey::CUDA,
                                       DispatchKey::AutogradCPU,
                                       DispatchKey::AutogradCUDA,
                                       DispatchKey::AutocastCPU,
                                       DispatchKey::AutocastCUDA,
                                       DispatchKey::ADInplaceOrView,
                                       DispatchKey::FuncTorchGradWrapper};
  if (!tensor.defined()) return true;
  // torch.func's wrapper does not show that it holds a traced tensor, whose sizes may be symbols.
  if (tensor.key_set().has(DispatchKey::FuncTorchGradWrapper) && c10::impl::dispatch_mode_enabled())
    return false;
  return kPlain.isSupersetOf(tensor.key_set());
}

template <class Call>
Verdict unless_slower(const Call& call) {
  if (ignores_speed) return Verdict::kTaken;
  return c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerFrontMode)
             ? Verdict::kTransformed
             : by_speed(call);
}

bool is_compiled(const SdpaCall& call) {
  if (!c10::impl::dispatch_mode_enabled()) return false;
  const py::gil_scoped_acquire gil;
  return are_compiled(call.query, call.key, call.value, call.mask).cast<bool>();
}

Verdict by_back_ends() {
  const at::Context& context = at::globalContext();
  const bool all_allowed = context.userEnabledFlashSDP() && context.userEnabledMemEfficientSDP() &&
                           context.userEnabledCuDNNSDP() && context.userEnabledMathSDP();
  return all_allowed ? Verdict::kTaken : Verdict::kBackEndChosen;
}

Verdict verdict_on(const SdpaCall& call) {
  const bool has_mode = c10::impl::dispatch_mode_enabled();
  const bool compiled = call.is_compiled;
  const bool plain =
      is_plain(call.query) && is_plain(call.key) && is_plain(call.value) && is_plain(call.mask);
  if (!compiled && !plain) return has_mode ? Verdict::kTraced : Verdict::kSubclass;
  // The compiler may draw a seed again, unless Dynamo has seen our own function draw it.
  if (compiled && call.dropout_p != 0) return Verdict::kCompiledDropout;
  if (!is_served(call)) return Verdict::kNotServed;
  // PyTorch's fused kernels have no forward mode, so there is nothing to be slower than.
  if (const Verdict verdict = unless_slower(call); verdict != Verdict::kTaken && !in_forward_mode())
    return verdict;
  if (compiled) return by_back_ends();
  return precedents.follow(call, has_mode ? Verdict::kTraced : by_back_ends());
}

// Under torch.compile it is left to Inductor, which fuses it with its neighbours.
Verdict verdict_on(const SoftmaxAlong& call) {
  if (c10::impl::dispatch_mode_enabled()) return Verdict::kTraced;
  if (!is_plain(call.x)) return Verdict::kSubclass;
  return is_served(call) ? unless_slower(call) : Verdict::kNotServed;
}

// Speed comes first, because the other rule reads the targets.
Verdict verdict_on(const CrossEntropyCall& call) {
  const bool has_mode = c10::impl::dispatch_mode_enabled();
  if (!is_plain(call.logits) || !is_plain(call.target) || !is_plain(call.weight))
    return has_mode ? Verdict::kTraced : Verdict::kSubclass;
  Verdict verdict = unless_slower(call);
  if (verdict == Verdict::kTaken)
    verdict = precedents.follow(call, has_mode ? Verdict::kTraced : Verdict::kTaken);
  return verdict != Verdict::kTaken || is_served(call) ? verdict : Verdict::kNotServed;
}

// These ops have no derivative of their own, so a kernel above autograd builds the graph. Inference
// mode reaches the one below it, and so do PyTorch's own kernels, whose calls stay theirs.
template <bool kAboveAutograd>
bool is_the_programs_call() {
  return (kAboveAutograd || c10::InferenceMode::is_enabled()) && !is_in_pytorchs_loss;
}

template <bool kAboveAutograd>
Tensor sdpa_override(const Tensor& query, const Tensor& key, const Tensor& value,
                     const std::optional<Tensor>& mask, double dropout_p, bool is_causal,
                     std::optional<double> scale, bool enable_gqa) {
  const Tensor given_mask = mask.value_or(Tensor());
  SdpaCall call{query, key, value, given_mask, dropout_p, is_causal, scale, enable_gqa};
  if (switched_sdpa.is_on && is_the_programs_call<kAboveAutograd>()) {
    call.is_compiled = is_compiled(call);
    if (switched_sdpa.takes(verdict_on(call))) return serve(call);
  }
  return at::compositeimplicitautograd::scaled_dot_product_attention(
      query, key, value, mask, dropout_p, is_causal, scale, enable_gqa);
}

template <bool kAboveAutograd, bool kLogarithm>
Tensor softmax_override(const Tensor& x, int64_t dim, std::optional<at::ScalarType> dtype) {
  const SoftmaxAlong call{x, dim, dtype.value_or(x.scalar_type()), kLogarithm};
  Function& switched = kLogarithm ? switched_log_softmax : switched_softmax;
  if (switched.is_on && is_the_programs_call<kAboveAutograd>() && switched.takes(verdict_on(call)))
    return serve(call);
  return kLogarithm ? at::compositeimplicitautograd::log_softmax(x, dim, dtype)
                    : at::compositeimplicitautograd::softmax(x, dim, dtype);
}

template <bool kAboveAutograd>
Tensor cross_entropy_override(const Tensor& logits, const Tensor& target,
                              const std::optional<Tensor>& weight, int64_t reduction,
                              c10::SymInt ignore_index, double label_smoothing) {
  const Tensor given_weight = weight.value_or(Tensor());
  const CrossEntropyCall call{logits,    target,       given_weight,
                              reduction, ignore_index, label_smoothing};
  if (switched_cross_entropy.is_on && is_the_programs_call<kAboveAutograd>() &&
      switched_cross_entropy.takes(verdict_on(call)))
    return serve(call, fused_cross_entropy);
  const bool was_inside = std::exchange(is_in_pytorchs_loss, true);
  const auto leave = c10::make_scope_exit([&] { is_in_pytorchs_loss = was_inside; });
  return at::compositeimplicitautograd::cross_entropy_loss_symint(
      logits, target, weight, reduction, std::move(ignore_index), label_smoothing);
}

#ifdef WARPMAX_WITH_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

// The kernel below autograd, for every back end. Were there one for the CPU or CUDA itself, export
// and the compiler would stop decomposing the op.
template <class Op, auto kOverride, class Schema = typename Op::schema>
struct BeforeBackEnd;

template <class Op, auto kOverride, class... Arguments>
struct BeforeBackEnd<Op, kOverride, Tensor(Arguments...)> {
  static Tensor call(c10::DispatchKeySet keys, Arguments... arguments) {
    keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
    const DispatchKey next = keys.highestPriorityTypeId();
    return next == DispatchKey::CPU || (kHasCuda && next == DispatchKey::CUDA)
               ? kOverride(std::forward<Arguments>(arguments)...)
               : Op::redispatch(keys, std::forward<Arguments>(arguments)...);
  }
};

template <class Op, auto kAboveAutograd, auto kBelowAutograd>
void take_over(torch::Library& library, const char* name) {
  library.impl(name, torch::dispatch(DispatchKey::AutogradCPU, TORCH_FN(kAboveAutograd)));
  if (kHasCuda)
    library.impl(name, torch::dispatch(DispatchKey::AutogradCUDA, TORCH_FN(kAboveAutograd)));
  library.impl(name, torch::dispatch(DispatchKey::BackendSelect,
                                     TORCH_FN((BeforeBackEnd<Op, kBelowAutograd>::call))));
}

// For good: another thread may be inside a kernel at any time, so none can be removed.
void install(const py::function& compiled, const py::function& cross_entropy) {
  are_compiled = compiled.inc_ref();
  fused_cross_entropy = cross_entropy.inc_ref();
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  take_over<at::_ops::scaled_dot_product_attention, sdpa_override<true>, sdpa_override<false>>(
      *library, "scaled_dot_product_attention");
  take_over<at::_ops::softmax_int, softmax_override<true, false>, softmax_override<false, false>>(
      *library, "softmax.int");
  take_over<at::_ops::log_softmax_int, softmax_override<true, true>, softmax_override<false, true>>(
      *library, "log_softmax.int");
  take_over<at::_ops::cross_entropy_loss, cross_entropy_override<true>,
            cross_entropy_override<false>>(*library, "cross_entropy_loss");
}

void set_switch(bool attention, bool softmax, bool cross_entropy, bool force) {
  switched_sdpa.is_on = attention;
  switched_softmax.is_on = softmax;
  switched_log_softmax.is_on = softmax;
  switched_cross_entropy.is_on = cross_entropy;
  ignores_speed = force;
  precedents.forget();
}

// By function and reason, since the process began. A call that we took has no reason.
py::dict switch_counts() {
  py::dict counts;
  for (const Function* function :
       {&switched_sdpa, &switched_softmax, &switched_log_softmax, &switched_cross_entropy}) {
    for (size_t i = 0; i < function->counts.size(); ++i)
      counts[py::make_tuple(function->name, kVerdictTexts[i])] = function->counts[i].load();
  }
  return counts;
}

}  // namespace

void bind_switch(py::module_& module) {
  module.def("install_switch", install);
  module.def("set_switch", set_switch);
  module.def("switch_counts", switch_counts);
}

}  // namespace warpmax::ops
