// Neighbouring numbers that a thread loads or stores together, 16 bytes to an instruction.
#pragma once

#include "warpmax/core/integers.h"

namespace warpmax {

template <class T, int kCount = 16 / sizeof(T)>
struct alignas(smaller<int>(kCount * sizeof(T), 16)) Vector {
  static constexpr int kSize = kCount;
  T element[kSize];

  template <class To>
  WARPMAX_INLINE Vector<To, kSize> as() const {
    Vector<To, kSize> converted;
    WARPMAX_UNROLL
    for (int e = 0; e < kSize; ++e) converted.element[e] = static_cast<To>(element[e]);
    return converted;
  }
};

}  // namespace warpmax
