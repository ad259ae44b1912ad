// A kernel that is launched to start early sets itself up while the one before it ends.
#pragma once

#include "warpmax/core/portability.h"

namespace warpmax::ptx {

// Before this it touches no global memory that a running kernel may use. The next kernel may then
// start early in its turn.
WARPMAX_DEVICE void await_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace warpmax::ptx
