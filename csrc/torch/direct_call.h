// Calls an op through the dispatcher but past autograd, without torch.ops' argument boxing.
// Profilers, dispatch modes and fake tensors still see the call.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "softmax_ops.h"

namespace warpmax::ops {

template <auto kKernel, class Signature = std::remove_pointer_t<decltype(kKernel)>>
struct DirectCall;

template <auto kKernel, class Result, class... Args>
struct DirectCall<kKernel, Result(Args...)> {
  static Result call(const char* name, Args... args) {
    static const auto op =
        c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Result(Args...)>();
    const at::AutoDispatchBelowADInplaceOrView past_autograd;
    return op.call(std::forward<Args>(args)...);
  }
};

}  // namespace warpmax::ops
