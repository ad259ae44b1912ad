// Calls an op through the dispatcher but past autograd, without torch.ops' argument boxing.
// Profilers, dispatch modes and fake tensors still see the call.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace warpmax::ops {

// Each op that is called so specialises this with its name.
template <auto kKernel>
inline constexpr const char* kOpName = nullptr;

template <auto kKernel, class Signature = std::remove_pointer_t<decltype(kKernel)>>
struct DirectCall;

template <auto kKernel, class Result, class... Args>
struct DirectCall<kKernel, Result(Args...)> {
  static Result call(Args... args) {
    static const auto op = c10::Dispatcher::singleton()
                               .findSchemaOrThrow(kOpName<kKernel>, "")
                               .template typed<Result(Args...)>();
    const at::AutoDispatchBelowADInplaceOrView past_autograd;
    return op.call(std::forward<Args>(args)...);
  }
};

}  // namespace warpmax::ops
