// A matrix product whose sums always run from their first term to their last. ATen's GEMM chooses
// its order by the shapes, so there a row's bits depend on how many rows are beside it.
#pragma once

#include "cpu/attention/matrix.h"
#include "cpu/vectors.h"

namespace warpmax {
inline namespace CPU_CAPABILITY {

template <class Acc>
void set_ordered_product(Matrix& product, const Matrix& a, const Matrix& b) {
  using V = Vectorized<Acc>;
  constexpr int kRowsAtOnce = 8;
  const int64_t rows = a.rows();
  const int64_t terms = a.columns();
  product.reshape(rows, b.columns());
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    const Acc* factors[kRowsAtOnce];
    for (int r = 0; r < kRowsAtOnce; ++r) factors[r] = a.row<Acc>(smaller(first + r, rows - 1));
    for_each_vector<Acc>(b.columns(), [&](int64_t at, auto count) {
      V sums[kRowsAtOnce];
      std::fill_n(sums, kRowsAtOnce, V(0));
      for (int64_t term = 0; term < terms; ++term) {
        const V values = V::loadu(b.row<Acc>(term) + at, count);
        for (int r = 0; r < kRowsAtOnce; ++r)
          sums[r] = at::vec::fmadd(V(factors[r][term]), values, sums[r]);
      }
      for (int r = 0; r < kRowsAtOnce && first + r < rows; ++r)
        store(product.row<Acc>(first + r) + at, count, sums[r]);
    });
  }
}

template <class Acc>
void set_transposed(Matrix& transposed, const Matrix& matrix) {
  const int64_t rows = matrix.rows();
  const int64_t columns = matrix.columns();
  transposed.reshape(columns, rows);
  for (int64_t column = 0; column < columns; ++column) {
    Acc* target = transposed.row<Acc>(column);
    for (int64_t row = 0; row < rows; ++row) target[row] = matrix.row<Acc>(row)[column];
  }
}

}  // namespace CPU_CAPABILITY
}  // namespace warpmax
