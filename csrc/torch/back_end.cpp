#include "back_end.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#ifdef WARPMAX_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#endif

namespace warpmax::ops {

DType dtype_of(at::ScalarType type) {
  if (type == at::kHalf) return DType::kFloat16;
  if (type == at::kBFloat16) return DType::kBFloat16;
  return type == at::kFloat ? DType::kFloat32 : DType::kFloat64;
}

Tensor allocate(const Tensor& like, c10::SymIntArrayRef shape, at::ScalarType type) {
#ifdef WARPMAX_WITH_CUDA
  // Past the dispatcher, which small calls would notice, unless a mode is there to see it or
  // deterministic mode to fill it.
  if (like.is_cuda() && !c10::impl::dispatch_mode_enabled() &&
      !at::globalContext().deterministicAlgorithms()) {
    const c10::cuda::CUDAGuard guard(like.device());
    return at::detail::empty_generic(C10_AS_INTARRAYREF_SLOW(shape),
                                     c10::cuda::CUDACachingAllocator::get(),
                                     c10::DispatchKeySet(c10::DispatchKey::CUDA), type, {});
  }
#endif
  return at::empty_symint(shape, like.options().dtype(type));
}

void check_back_end([[maybe_unused]] at::Device device) {
#ifndef WARPMAX_WITH_CUDA
  TORCH_CHECK(device.is_cpu(), "this build of warpmax is CPU-only and got a tensor on ", device,
              "; reinstall it with nvcc on the PATH");
#endif
}

#ifdef WARPMAX_WITH_CUDA
void check_launch(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or PyTorch's next launch would report it again
  TORCH_CHECK(false, "warpmax could not launch a kernel: ", cudaGetErrorString(status),
              status == cudaErrorNoKernelImageForDevice
                  ? ". Reinstall it with TORCH_CUDA_ARCH_LIST naming this GPU"
                  : "");
}
#endif

}  // namespace warpmax::ops
