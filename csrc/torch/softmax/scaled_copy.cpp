// The op that scales `linear_cross_entropy`'s summed gradients, with no second fp32 tensor.
#include <ATen/ops/mul.h>

#include "back_end.h"
#include "checks.h"
#include "op.h"
#ifdef WARPMAX_WITH_CUDA
#include "warpmax/softmax/cuda.h"
#endif

namespace warpmax::ops {
namespace {

Values scaled_copy_op(const Values& arguments) {
  const Tensor sums = arguments.tensor("sums");
  const Tensor factor = arguments.tensor("factor");
  const at::ScalarType type = arguments["dtype"].toScalarType();
  TORCH_CHECK_TYPE((type == at::kHalf || type == at::kBFloat16) &&
                       sums.scalar_type() == at::kFloat && factor.scalar_type() == at::kFloat,
                   "scaled_copy takes sums and a factor in torch.float32, and gives a half type");
  TORCH_CHECK_VALUE(factor.dim() == 0, "factor got shape ", factor.sym_sizes(),
                    "; it takes one number");
  check_device(factor, "factor", sums.device());
  Tensor result = allocate(sums, sums.sym_sizes(), type);
#ifdef WARPMAX_WITH_CUDA
  if (sums.is_cuda() && sums.is_contiguous() &&
      reinterpret_cast<uintptr_t>(address_of(sums)) % 16 == 0) {
    const c10::cuda::CUDAGuard guard(sums.device());
    check_launch(softmax::cuda_backend::scaled_copy(
        sums.const_data_ptr<float>(), factor.const_data_ptr<float>(), address_of(result),
        dtype_of(type), sums.numel(), c10::cuda::getCurrentCUDAStream()));
    return {{"result", result}};
  }
#endif
  if (!sums.is_meta()) at::mul_out(result, sums, factor);
  return {{"result", result}};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpmax, library) {
  Op::define(library, "scaled_copy", "Tensor sums, Tensor factor, ScalarType dtype", {"result"},
             scaled_copy_op);
}

}  // namespace warpmax::ops
