#include "checks.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>

namespace warpmax::ops {

bool is_floating(at::ScalarType type) {
  return type == at::kHalf || type == at::kBFloat16 || type == at::kFloat || type == at::kDouble;
}

bool broadcasts(c10::SymIntArrayRef shape, c10::SymIntArrayRef scores) {
  if (shape.size() > scores.size()) return false;
  const size_t skipped = scores.size() - shape.size();
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (!known_equal(shape[dim], 1) && !known_equal(shape[dim], scores[skipped + dim]))
      return false;
  }
  return true;
}

std::string name_of(at::ScalarType type) {
  return "torch." + std::string(c10::getDtypeNames(type).first);
}

void check_device(const Tensor& tensor, const char* name, at::Device device) {
  TORCH_CHECK_VALUE(tensor.device() == device, name, " is on ", tensor.device(), "; it must be on ",
                    device, " with the scores");
}

void check_floating(const Tensor& tensor, const char* name) {
  TORCH_CHECK_TYPE(is_floating(tensor.scalar_type()), name, " got ", name_of(tensor.scalar_type()),
                   "; it takes torch.float16, torch.bfloat16, torch.float32 or torch.float64");
}

void check_like(const Tensor& tensor, const char* name, const Tensor& model, const char* model_name,
                std::optional<at::ScalarType> dtype) {
  TORCH_CHECK_TYPE(!dtype || tensor.scalar_type() == *dtype, name, " got ",
                   name_of(tensor.scalar_type()), "; it takes ", model_name, "'s ",
                   name_of(dtype.value_or(tensor.scalar_type())));
  TORCH_CHECK_VALUE(tensor.sym_sizes() == model.sym_sizes(), name, " got shape ",
                    tensor.sym_sizes(), "; it takes ", model_name, "'s shape ", model.sym_sizes());
  check_device(tensor, name, model.device());
}

void check_broadcasts(c10::SymIntArrayRef shape, const char* name, c10::SymIntArrayRef scores) {
  if (broadcasts(shape, scores)) return;
  const bool per_key = shape.size() == 2 && scores.size() == 4 &&
                       known_equal(shape[0], scores[0]) && known_equal(shape[1], scores[3]);
  TORCH_CHECK_VALUE(false, name, " got shape ", shape, "; it must broadcast to the scores' shape ",
                    scores,
                    per_key ? c10::str(". For [B, Sk], pass ", name, "[:, None, None, :]") : "");
}

bool is_writable(const Tensor& tensor) {
  if (tensor.is_contiguous()) return true;
  c10::SmallVector<std::pair<int64_t, int64_t>, 8> dims;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1) dims.emplace_back(tensor.stride(dim), tensor.size(dim));
  }
  std::sort(dims.begin(), dims.end());
  int64_t reach = 0;
  for (const auto& [stride, size] : dims) {
    if (stride <= reach) return false;
    reach += stride * (size - 1);
  }
  return true;
}

void check_writable(const Tensor& tensor, const char* name) {
  TORCH_CHECK_VALUE(is_writable(tensor), name, " overlaps itself (shape ", tensor.sizes(),
                    ", strides ", tensor.strides(),
                    "), so it cannot be written in place; pass a clone()");
}

void check_has_memory(const Tensor& tensor, const char* name) {
  if (!tensor.defined() || tensor.is_meta() || !tensor.has_storage()) return;
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.element_size(), tensor.storage_offset());
  TORCH_CHECK_VALUE(tensor.storage().nbytes() >= needed, name, " has a storage of ",
                    tensor.storage().nbytes(), " bytes; its shape ", tensor.sizes(), " takes ",
                    needed, ". Was the storage freed?");
}

}  // namespace warpmax::ops
