// Lets the tests see which of a kernel's loops have run. They find these flags among the symbols of
// the build with WARPMAX_INSTRUMENTED, so no list of loops is kept anywhere.
#pragma once

#include "warpmax/testing/delays.cuh"

namespace warpmax::testing {

template <class Owner, auto... kWhich>
__device__ int loop_has_run;

// A loop that only some calls of a kernel take calls this, with what tells it from the others.
template <class Owner, auto... kWhich>
WARPMAX_DEVICE void note_loop() {
  if constexpr (kInstrumented) loop_has_run<Owner, kWhich...> = 1;
}

}  // namespace warpmax::testing
