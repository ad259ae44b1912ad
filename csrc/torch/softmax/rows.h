// What the ops on rows share: the layout that their kernels need, and the types that they give.
#pragma once

#include <ATen/ops/empty_strided.h>

#include "back_end.h"
#include "checks.h"
#include "score_options.h"
#include "values.h"

namespace warpmax::ops {

inline bool has_adjacent_keys(const Tensor& tensor) {
  return tensor.dim() == 0 || tensor.size(-1) == 1 || tensor.stride(-1) == 1;
}

// A tensor whose keys are not adjacent is copied: into `result` if that can hold it, because the
// kernels then work in place and nothing more is allocated.
inline Tensor with_adjacent_keys(const Tensor& tensor, const Tensor& result = {}) {
  if (has_adjacent_keys(tensor)) return tensor;
  if (result.defined() && result.dtype() == tensor.dtype()) return result.copy_(tensor);
  return tensor.contiguous();
}

// An input that shares memory with the result is safe only if each element is its own result.
inline Tensor safe_from(const Tensor& result, const Tensor& input) {
  if (!input.defined() || !input.is_alias_of(result)) return input;
  const bool same = input.const_data_ptr() == result.const_data_ptr() &&
                    input.sizes() == result.sizes() && input.strides() == result.strides() &&
                    input.dtype() == result.dtype();
  return same ? input : input.clone();
}

// Calls write() with `result`, or with a stand-in that has adjacent keys.
template <class Write>
void overwrite(const Tensor& result, const char* name, const Write& write) {
  if (result.is_meta() || result.numel() == 0) return;
  check_writable(result, name);
  result.unsafeGetTensorImpl()->bump_version();
  result.mutable_data_ptr();
  const Tensor target = with_adjacent_keys(result);
  write(target);
  if (!target.is_same(result)) result.copy_(target);
}

// x's own type, or fp32 for a half type.
inline void check_result_type(at::ScalarType x_type, at::ScalarType y_type) {
  const bool half = x_type == at::kHalf || x_type == at::kBFloat16;
  TORCH_CHECK_TYPE(y_type == x_type || (half && y_type == at::kFloat), "scores of ",
                   name_of(x_type), " cannot have probabilities of ", name_of(y_type),
                   "; the kernels keep the type, or widen a half type to torch.float32");
}

inline at::ScalarType type_or(const c10::IValue& type, const Tensor& like) {
  return type.isNone() ? like.scalar_type() : type.toScalarType();
}

// It is contiguous, or will be once its last dimension is moved to the argument `keys_at`.
inline Tensor allocate_scores(const Tensor& like, at::ScalarType type, const Values& arguments) {
  if (!arguments.has("keys_at")) return allocate(like, like.sym_sizes(), type);
  const int64_t keys_at = arguments["keys_at"].toInt();
  TORCH_CHECK_VALUE(keys_at < 0 && keys_at >= -like.dim(), "keys_at got ", keys_at,
                    "; it takes a dimension of the scores, counted from the end");
  c10::SymDimVector strides(like.dim());
  c10::SymInt stride = 1;
  for (int64_t place = -1; place >= -like.dim(); --place) {
    const int64_t dim = like.dim() + (place == keys_at ? -1 : place > keys_at ? place - 1 : place);
    strides[dim] = stride;
    stride *= like.sym_size(dim).max(1);
  }
  return at::empty_strided_symint(like.sym_sizes(), strides, like.options().dtype(type));
}

inline Tensor check_and_allocate_y(const Tensor& x, const Values& arguments) {
  const at::ScalarType y_type = type_or(arguments["dtype"], x);
  check_floating(x, "x");
  check_result_type(x.scalar_type(), y_type);
  check_options(arguments, ScoresLike::of(x));
  return allocate_scores(x, y_type, arguments);
}

}  // namespace warpmax::ops
