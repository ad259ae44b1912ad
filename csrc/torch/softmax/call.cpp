#include "softmax/call.h"

#include <algorithm>

#include "back_end.h"
#include "cpu/softmax/entry.h"
#ifdef WARPMAX_WITH_CUDA
#include "warpmax/softmax/cuda.h"
#endif

namespace warpmax::ops {
namespace {

constexpr int64_t kTrailingDims = 3;  // heads, queries, keys

}  // namespace

SoftmaxCall::SoftmaxCall(const Tensor& scores, at::ScalarType x_type, at::ScalarType y_type,
                         Values options)
    : device_(scores.device()), options_(std::move(options)) {
  check_back_end(device_);
  Dims sizes(std::max<int64_t>(0, kTrailingDims + 1 - scores.dim()), 1);
  sizes.append(scores.sizes().begin(), scores.sizes().end());
  leading_sizes_.assign(sizes.begin(), sizes.end() - kTrailingDims);
  std::copy(sizes.end() - kTrailingDims, sizes.end(), params.size + kHead);

  Dims positions(sizes.size(), 1);
  for (size_t dim = sizes.size() - 1; dim > 0; --dim)
    positions[dim - 1] = positions[dim] * sizes[dim];
  std::copy(positions.end() - kTrailingDims, positions.end(),
            params.position_strides.along + kHead);
  operands_.push_back({nullptr, Dims(positions.begin(), positions.end() - kTrailingDims)});

  params.x_type = dtype_of(x_type);
  params.y_type = dtype_of(y_type);
  params.band = Band::make(params.size[kQuery], params.size[kKey], window_of(options_));
  params.dropout = Dropout::make(seed_of(options_), dropout_p_of(options_));
  set_options(params, options_, x_type,
              [&](View& view, const Tensor& tensor, int lacking) { bind(view, tensor, lacking); });
}

void SoftmaxCall::bind(View& view, const Tensor& tensor, int lacking) {
  if (!tensor.defined()) return;
  Dims strides(leading_sizes_.size() + kTrailingDims, 0);
  const int64_t first = static_cast<int64_t>(strides.size()) - lacking - tensor.dim();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) != 1) strides[first + dim] = tensor.stride(dim) * tensor.element_size();
  }
  if (params.size[kKey] == 1) strides.back() = tensor.element_size();

  view.data = address_of(tensor);
  std::copy(strides.end() - kTrailingDims, strides.end(), view.strides.along + kHead);
  operands_.push_back({&view, Dims(strides.begin(), strides.end() - kTrailingDims)});
}

// Leaves size 1 behind in a dimension that it merges into a later one.
void SoftmaxCall::merge_leading_dims() {
  size_t inner = leading_sizes_.size() - 1;
  for (size_t outer = inner; outer-- > 0;) {
    if (leading_sizes_[outer] == 1) continue;
    const bool merges =
        std::all_of(operands_.begin(), operands_.end(), [&](const Operand& operand) {
          return operand.leading[outer] == operand.leading[inner] * leading_sizes_[inner];
        });
    if (merges) {
      leading_sizes_[inner] *= std::exchange(leading_sizes_[outer], 1);
    } else {
      inner = outer;
    }
  }
}

// The kernels have one batch axis. It takes the largest leading dimension after merging; the rest,
// which only tensors of five or more dimensions can have, cost a launch per entry and no copy.
void SoftmaxCall::for_each_batch(c10::function_ref<void()> launch) {
  merge_leading_dims();
  const size_t batch =
      std::max_element(leading_sizes_.begin(), leading_sizes_.end()) - leading_sizes_.begin();
  params.size[kBatch] = std::exchange(leading_sizes_[batch], 1);
  for (const Operand& operand : operands_) {
    (operand.view != nullptr ? operand.view->strides : params.position_strides).along[kBatch] =
        operand.leading[batch];
  }

  const auto move = [&](size_t dim, int64_t steps) {
    for (const Operand& operand : operands_) {
      if (operand.view != nullptr) {
        operand.view->data += steps * operand.leading[dim];
      } else {
        params.first_position += steps * operand.leading[dim];
      }
    }
  };
  Dims index(leading_sizes_.size(), 0);
  while (true) {
    launch();
    size_t dim = 0;
    for (; dim < index.size() && index[dim] + 1 == leading_sizes_[dim]; ++dim) {
      move(dim, -std::exchange(index[dim], 0));
    }
    if (dim == index.size()) return;
    ++index[dim];
    move(dim, 1);
  }
}

#ifdef WARPMAX_WITH_CUDA
void SoftmaxCall::launch_on_gpu(Kernel kernel) {
  namespace gpu = softmax::cuda_backend;
  const c10::cuda::CUDAGuard guard(device_);
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device_.index());
  const auto launch = [&] {
    if (kernel == Kernel::kForward) return gpu::forward(params, stream);
    if (kernel == Kernel::kTokenSums) return gpu::token_sums(params, tokens, stream);
    if (kernel == Kernel::kTokenSumsBackward)
      return gpu::token_sums_backward(params, tokens, stream);
    return grad_bias.sums ? gpu::backward(params, grad_bias, stream)
                          : gpu::backward(params, stream);
  };
  for_each_batch([&] { check_launch(launch()); });
}
#endif

void SoftmaxCall::run(Kernel kernel) {
#ifdef WARPMAX_WITH_CUDA
  if (device_.is_cuda()) return launch_on_gpu(kernel);
#endif
  namespace cpu = softmax::cpu_backend;
  for_each_batch([&] {
    if (kernel == Kernel::kForward) return cpu::forward(params);
    if (kernel == Kernel::kTokenSums) return cpu::token_sums(params, tokens);
    if (kernel == Kernel::kTokenSumsBackward) return cpu::token_sums_backward(params, tokens);
    cpu::backward(params);
    if (grad_bias.sums) cpu::bias_grad(params, grad_bias);
  });
}

}  // namespace warpmax::ops
