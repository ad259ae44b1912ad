// The single-threaded CPU kernel, of which there is one for each instruction set.
#pragma once

#include <atomic>

#include "capability.h"
#include "warpmax/attention/work.h"

namespace warpmax::attention::cpu_backend {

inline constexpr int kTileKeys = 256;  // longer sums would round worse than a plain product's

struct Kernels {
  // Takes items until none is left.
  void (*forward)(const KernelArgs&, std::atomic<uint32_t>& next_item);
};

WARPMAX_DECLARE_KERNELS(Kernels)

}  // namespace warpmax::attention::cpu_backend
