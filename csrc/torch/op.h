// An op: its schema, its kernel, and the way to call it. One kernel serves the CPU, CUDA and,
// stopping after allocation, tracing.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <optional>
#include <vector>

#include "values.h"

namespace warpmax::ops {

using Names = c10::SmallVector<Name, 6>;

inline bool contains(const Names& names, Name name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

class Op;

// An op's first derivative. It is here, and not in Python, because every training step calls it.
// The Python package adds the gradients that are seldom wanted.
struct Derivative {
  Names arguments;             // those that it gives a gradient
  Names results;               // those whose gradient it takes
  Names rare_flags;            // arguments that, if set, leave the gradients to Python
  const char* flag = nullptr;  // an argument that must be set for the backward pass to be possible
  Names flag_results;          // what that adds to the results
  Values (*keep)(const Values& arguments, const Values& results);
  // `grads` are named for their results, and what it returns for their arguments.
  Values (*gradients)(const Values& kept, const Values& grads, const Names& wanted);
  // One of autograd_node.h's.
  Values (*call_and_record)(const Op& op, const Values& arguments, const Names& unasked);
};

// Python's own record of this misses a compiled graph, which enters the mode past it.
bool in_forward_mode();

// Under torch.func and forward mode, which need the autograd kernel that the Python package
// registers.
bool is_transformed();

class Op {
 public:
  using Kernel = Values (*)(const Values& arguments);
  using Views = Values (*)(const Values& values);  // its own inverse

  // Registers warpmax::name. Saved programs name the released arguments, so a new one comes last
  // and has a default.
  static void define(torch::Library& library, const std::string& name, const std::string& arguments,
                     const Names& results, Kernel kernel,
                     std::optional<Derivative> derivative = std::nullopt);

  // The same op under another name, for tensors that `views` turns into its own, and back. Autograd
  // records no views then, whose nodes would add a third to the host's time for a call.
  static void define_viewed(const std::string& name, const Op& op, Views views);

  static const Op& named(std::string_view name);

  // The cheapest call that is still right. Profilers, dispatch modes and fake tensors see it.
  Values operator()(Values arguments) const;
  Values without_autograd(const Values& arguments) const;
  Values gradients(const Values& kept, const Values& grads, const Names& wanted) const;

  const std::string& name() const { return name_; }
  const std::vector<Values::Entry>& defaults() const { return defaults_; }
  const Names& results() const { return results_; }
  const std::optional<Derivative>& derivative() const { return derivative_; }

 private:
  class BoxedKernel;

  void serve(torch::Library& library, c10::DispatchKey key) const;
  Values dispatch(const Values& arguments) const;
  Values call_boxed(const Values& arguments) const;

  std::string name_;
  std::vector<Values::Entry> defaults_;  // what each absent argument is passed as, in order
  Names results_;
  Kernel kernel_ = nullptr;
  Views views_ = nullptr;
  std::optional<Derivative> derivative_;
  std::optional<c10::OperatorHandle> handle_;
};

}  // namespace warpmax::ops
