// Attention's tensors as the kernels see them. Missing leading dimensions are broadcast.
#pragma once

#include "back_end.h"
#include "warpmax/core/view.h"

namespace warpmax::ops {

// The tensor's last dimensions, last first, lie along `axes`.
inline View view_along(const Tensor& tensor, std::initializer_list<Axis> axes) {
  View view;
  if (!tensor.defined()) return view;
  view.data = address_of(tensor);
  int64_t dim = tensor.dim();
  for (const Axis axis : axes) {
    if (--dim < 0) break;
    if (tensor.size(dim) != 1)
      view.strides.along[axis] = tensor.stride(dim) * tensor.element_size();
  }
  return view;
}

inline View tokens_of(const Tensor& tensor) {
  return view_along(tensor, {kKey, kHead, kQuery, kBatch});
}
inline View scores_of(const Tensor& tensor) {
  return view_along(tensor, {kKey, kQuery, kHead, kBatch});
}
inline View rows_of(const Tensor& tensor) { return view_along(tensor, {kQuery, kHead, kBatch}); }

}  // namespace warpmax::ops
