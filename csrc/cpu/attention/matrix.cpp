#include "cpu/attention/matrix.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm_cpu_dispatch.h>

namespace warpmax {

// Past the dispatcher, so that autocast and autograd never see these.
Matrix::Matrix(at::ScalarType type, int64_t capacity)
    : tensor_(at::detail::empty_cpu({capacity}, type)),
      transposed_(at::from_blob(tensor_.data_ptr(), {capacity}, type)),
      data_(tensor_.data_ptr()) {}

void Matrix::reshape(int64_t rows, int64_t columns) {
  using Shape = at::IntArrayRef;
  columns_ = columns;
  tensor_.unsafeGetTensorImpl()->set_sizes_and_strides(Shape{rows, columns}, Shape{columns, 1});
  transposed_.unsafeGetTensorImpl()->set_sizes_and_strides(Shape{columns, rows}, Shape{1, columns});
}

void Matrix::set_product_with_transposed(const Matrix& a, const Matrix& b) {
  reshape(a.tensor_.size(0), b.tensor_.size(0));
  at::cpu::mm_out(tensor_, a.tensor_, b.transposed_);
}

void Matrix::set_transposed_product(const Matrix& a, const Matrix& b) {
  reshape(a.tensor_.size(1), b.tensor_.size(1));
  at::cpu::mm_out(tensor_, a.transposed_, b.tensor_);
}

void Matrix::set_product(const Matrix& a, const Matrix& b) {
  reshape(a.tensor_.size(0), b.tensor_.size(1));
  at::cpu::mm_out(tensor_, a.tensor_, b.tensor_);
}

}  // namespace warpmax
