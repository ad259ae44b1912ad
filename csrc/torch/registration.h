// Defining an op. One function serves the CPU, CUDA and, stopping after allocation, tracing.
#pragma once

#include <torch/library.h>

#include <string>

namespace warpmax::ops {

inline std::string window_schema() { return "SymInt? left, SymInt? right, bool top_left"; }

inline std::string options_schema() {
  return "Tensor? hide, Tensor? bias, Tensor? alibi_slopes, Tensor? sink, Tensor? seed, "
         "float scale, float? softcap, float dropout_p, " +
         window_schema();
}

template <class Function>
void define(torch::Library& library, const char* name, const std::string& signature,
            Function* function) {
  library.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
    library.impl(name, torch::dispatch(key, function));
  }
}

}  // namespace warpmax::ops
