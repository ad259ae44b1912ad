#include "back_end.h"

namespace warpmax::ops {

DType dtype_of(at::ScalarType type) {
  if (type == at::kHalf) return DType::kFloat16;
  if (type == at::kBFloat16) return DType::kBFloat16;
  return type == at::kFloat ? DType::kFloat32 : DType::kFloat64;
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
