#include "attention/results.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <numeric>

#include "back_end.h"

namespace warpmax::ops {

c10::SymDimVector out_shape(const Tensor& q, const Tensor& v) {
  c10::SymDimVector shape(q.sym_sizes());
  shape.back() = v.sym_size(-1);
  return shape;
}

Tensor allocate_out(const Tensor& q, const Tensor& v, const c10::IValue& order) {
  const c10::SymDimVector shape = out_shape(q, v);
  if (order.isNone()) return allocate(q, shape, q.scalar_type());
  const std::vector<int64_t> dims = order.toIntVector();
  at::DimVector all(shape.size() - 1);
  std::iota(all.begin(), all.end(), 0);
  TORCH_CHECK_VALUE(std::ranges::is_permutation(dims, all), "out_order got ", dims,
                    "; it takes a permutation of ", all);
  c10::SymDimVector strides(shape.size(), 1);
  c10::SymInt stride = shape.back();
  for (auto dim = dims.rbegin(); dim != dims.rend(); ++dim) {
    strides[*dim] = stride;
    stride *= shape[*dim];
  }
  return at::empty_strided_symint(shape, strides, q.options());
}

c10::SymDimVector rows_shape(const Tensor& q) {
  c10::SymDimVector shape(q.sym_sizes());
  shape.pop_back();
  std::swap(shape.end()[-1], shape.end()[-2]);
  return shape;
}

Tensor allocate_rows(const Tensor& q) {
  return allocate(q, rows_shape(q), at::toOpMathType(q.scalar_type()));
}

}  // namespace warpmax::ops
