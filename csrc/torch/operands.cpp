#include "operands.h"

namespace warpmax::ops {

DType dtype_of(at::ScalarType type) {
  if (type == at::kHalf) return DType::kFloat16;
  if (type == at::kBFloat16) return DType::kBFloat16;
  return type == at::kFloat ? DType::kFloat32 : DType::kFloat64;
}

Window window_of(const ScoreOptions& options) {
  const auto bound_of = [](const WindowBound& bound) {
    return bound ? bound->expect_int() : kUnbounded;
  };
  return {bound_of(options.left), bound_of(options.right), options.top_left};
}

const uint64_t* seed_of(const ScoreOptions& options) {
  if (options.dropout_p == 0) return nullptr;
  return static_cast<const uint64_t*>(options.seed.const_data_ptr());
}

void set_scalars(ScoreParams& params, const ScoreOptions& options) {
  params.scale = Real(options.scale);
  if (options.softcap) params.set_softcap(*options.softcap);
  if (options.bias.defined()) params.bias_type = dtype_of(options.bias.scalar_type());
}

Tensor converted(const Tensor& tensor, at::ScalarType type) {
  return !tensor.defined() || tensor.scalar_type() == type ? tensor : tensor.to(type);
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
