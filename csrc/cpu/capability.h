// The CPU kernels are compiled once for each instruction set, which CPU_CAPABILITY names.
#pragma once

#include <ATen/Version.h>

#include <string>

// Declares a set of kernels for each instruction set, and kernels(), which gives the set to use.
// That is PyTorch's own choice, so ATEN_CPU_CAPABILITY applies here too.
#ifdef __x86_64__
#define WARPMAX_DECLARE_KERNELS(Kernels)                            \
  extern const Kernels kKernelsDEFAULT;                             \
  extern const Kernels kKernelsAVX2;                                \
  extern const Kernels kKernelsAVX512;                              \
  inline const Kernels& kernels() {                                 \
    static const std::string capability = at::get_cpu_capability(); \
    if (capability == "AVX512") return kKernelsAVX512;              \
    return capability == "AVX2" ? kKernelsAVX2 : kKernelsDEFAULT;   \
  }
#else
#define WARPMAX_DECLARE_KERNELS(Kernels) \
  extern const Kernels kKernelsDEFAULT;  \
  inline const Kernels& kernels() { return kKernelsDEFAULT; }
#endif
