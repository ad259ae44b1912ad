// The kernels of the ops `token_sums` and `token_sums_backward`, for other ops to build on.
#pragma once

#include "values.h"

namespace warpmax::ops {

// With the flags `with_loss` and `with_counted` it also gives those views of TokenParams.
Values token_sums_op(const Values& arguments);
Values token_sums_backward_op(const Values& arguments);

}  // namespace warpmax::ops
