// Records an op's Derivative in the autograd graph of an ordinary eager call. A Function in Python
// would cost more than launching the kernels does.
#pragma once

#include "op.h"

namespace warpmax::ops {

// These name an op's nodes, in profiles and in errors.
struct Attention;
struct CrossEntropy;
struct LogSoftmax;
struct Softmax;

// The results named `unasked` are only saved for the backward pass, which costs less than
// returning them.
template <class OpName>
Values call_and_record(const Op& op, const Values& arguments, const Names& unasked);

}  // namespace warpmax::ops
