// A thread's scratch matrix, and its products by ATen's GEMM.
#pragma once

#include <ATen/core/Tensor.h>

#include "warpmax/core/portability.h"

namespace warpmax {

// Row-major. It changes shape without allocating, which tiles of a few rows would notice.
class Matrix {
 public:
  Matrix(at::ScalarType type, int64_t capacity);

  void reshape(int64_t rows, int64_t columns);
  int64_t rows() const { return tensor_.size(0); }
  int64_t columns() const { return columns_; }

  template <class T>
  T* row(int64_t index) const {
    return static_cast<T*>(data_) + index * columns_;
  }

  // Sums over many tiles are in fp64, or small terms would vanish beside a large one.
  template <class T>
  WARPMAX_INLINE void add_to(double* sums) const {
    const T* values = row<T>(0);
    const int64_t count = tensor_.numel();
    for (int64_t at = 0; at < count; ++at) sums[at] += values[at];
  }

  // a * transposed b, transposed a * b, and a * b.
  void set_product_with_transposed(const Matrix& a, const Matrix& b);
  void set_transposed_product(const Matrix& a, const Matrix& b);
  void set_product(const Matrix& a, const Matrix& b);

 private:
  at::Tensor tensor_;
  at::Tensor transposed_;
  void* data_;
  int64_t columns_ = 0;
};

}  // namespace warpmax
