// Activation checkpointing runs a call again in the backward pass, where sdpa_kernel and dispatch
// modes may not be what they were. Another route would save other tensors and draw another dropout
// mask, so the backward pass follows what the forward passes did with calls of that shape.
#pragma once

#include <c10/util/Synchronized.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/graph_task.h>

#include <optional>
#include <unordered_map>

#include "switch/calls.h"

namespace warpmax::ops {

class Precedents {
 public:
  // `verdict` is what the present settings say.
  Verdict follow(const SdpaCall& call, Verdict verdict) {
    return follow(c10::get_hash(call.query.sizes(), call.key.sizes(), call.dropout_p,
                                call.is_causal, call.mask.defined()),
                  verdict);
  }

  Verdict follow(const CrossEntropyCall& call, Verdict verdict) {
    return follow(c10::get_hash(call.logits.sizes()), verdict);
  }

  void forget() {
    verdicts_.withLock([](Verdicts& verdicts) { verdicts.clear(); });
  }

 private:
  static constexpr size_t kMostShapes = 1 << 16;
  using Verdicts = std::unordered_map<size_t, std::optional<Verdict>>;  // none: they have differed

  Verdict follow(size_t shape, Verdict verdict) {
    const bool in_backward_pass = torch::autograd::get_current_graph_task_id() != -1;
    return verdicts_.withLock([&](Verdicts& verdicts) {
      if (in_backward_pass) {
        const auto found = verdicts.find(shape);
        return found == verdicts.end() ? verdict : found->second.value_or(verdict);
      }
      if (verdicts.size() >= kMostShapes) verdicts.clear();
      std::optional<Verdict>& usual = verdicts.try_emplace(shape, verdict).first->second;
      if (usual != verdict) usual.reset();
      return verdict;
    });
  }

  c10::Synchronized<Verdicts> verdicts_;
};

}  // namespace warpmax::ops
