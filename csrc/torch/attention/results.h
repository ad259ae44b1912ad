// The shapes of attention's results, and their memory.
#pragma once

#include "values.h"

namespace warpmax::ops {

c10::SymDimVector out_shape(const Tensor& q, const Tensor& v);

// `order` lists the dimensions but the last, from the outermost in memory. None: as they come.
Tensor allocate_out(const Tensor& q, const Tensor& v, const c10::IValue& order);

// Of a result with one number for each row, as `lse` is.
c10::SymDimVector rows_shape(const Tensor& q);
Tensor allocate_rows(const Tensor& q);

}  // namespace warpmax::ops
