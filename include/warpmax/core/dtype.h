// Element types, as the torch-free layers name them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "warpmax/core/portability.h"

namespace warpmax {

enum class DType : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

WARPMAX_INLINE constexpr int size_of(DType type) {
  if (type == DType::kFloat64) return 8;
  return type == DType::kFloat32 ? 4 : 2;
}

// The type that scores of element type T are computed in.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls run<T>() with the element type, given a back end's two half types.
template <class Float16, class BFloat16, class Run>
auto dispatch_type(DType type, Run run) {
  if (type == DType::kFloat16) return run.template operator()<Float16>();
  if (type == DType::kBFloat16) return run.template operator()<BFloat16>();
  return type == DType::kFloat32 ? run.template operator()<float>()
                                 : run.template operator()<double>();
}

// A host number in both working precisions, so that no thread pays for a conversion from fp64.
class Real {
 public:
  constexpr Real() = default;
  constexpr explicit Real(double value) : wide_(value), narrow_(static_cast<float>(value)) {}

  template <class Acc>
  WARPMAX_INLINE constexpr Acc as() const {
    if constexpr (std::is_same_v<Acc, double>) {
      return wide_;
    } else {
      return narrow_;
    }
  }

 private:
  double wide_ = 0;
  float narrow_ = 0;
};

}  // namespace warpmax
