// Compiled once for each instruction set, which CPU_CAPABILITY names.
#include "cpu/attention/kernels.h"

#include "cpu/attention/backward.h"
#include "cpu/attention/forward.h"

namespace warpmax::attention::cpu_backend {
namespace {

void forward(const ChunkedArgs& args, std::atomic<uint32_t>& next_item) {
  dispatch_type<at::Half, at::BFloat16>(args.type, [&]<class T>() {
    Forward<T> pass(args, args.cache || args.batch_invariant ? &args : nullptr);
    for (uint32_t item = next_item++; item < args.order.items(); item = next_item++) {
      Work work{};
      if (find_work(args, item, work)) pass.run(work);
    }
  });
}

void backward(const KernelArgs& args, const Gradients& grad, std::atomic<uint32_t>& next_item) {
  dispatch_type<at::Half, at::BFloat16>(args.type, [&]<class T>() {
    Backward<T> pass(args, grad);
    const BackwardItems items(args, grad);
    for (uint32_t item = next_item++; item < items.count(); item = next_item++) {
      items.for_each_plane(item, [&](int batch, int key_head) { pass.run(batch, key_head); });
    }
  });
}

}  // namespace

const Kernels C10_CONCATENATE(kKernels, CPU_CAPABILITY){forward, backward};

}  // namespace warpmax::attention::cpu_backend
