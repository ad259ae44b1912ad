// Records an op's Derivative in the autograd graph of an ordinary eager call. A Function in Python
// would cost more than launching the kernels does.
#pragma once

#include "op.h"

namespace warpmax::ops {

Values call_and_record(const Op& op, const Derivative& derivative, const Values& arguments);

}  // namespace warpmax::ops
