// The few numbers per row that a forward op leaves for its backward op.
//
// With dropout they are flat, and start with a copy of the seed. Checkpointing and the compiler may
// keep an op's results and yet draw its seed again, so only a seed among the results is sure to be
// the one that made them.
#pragma once

#include "values.h"

namespace warpmax::ops {

struct RowNumbers {
  Tensor result;             // what the op returns
  Tensor rows;               // what the kernels write
  uint64_t* seed = nullptr;  // where its copy goes

  // In the working precision of `like`.
  static RowNumbers allocate(const Tensor& like, c10::SymIntArrayRef shape, const Values& options);

  // For a call whose kernels do not.
  void copy_seed(const Values& options) const;
};

// If the result of that name among `arguments` carries a seed, puts both parts in their places.
void take_row_numbers(Values& arguments, Name name, c10::SymIntArrayRef shape);

}  // namespace warpmax::ops
