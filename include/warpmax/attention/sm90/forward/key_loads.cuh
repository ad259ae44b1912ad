// How the producer loads a step's keys, and then its values with the next step.
#pragma once

#include "warpmax/attention/sm90/forward/pipeline.cuh"

namespace warpmax::attention::sm90 {

// The whole warp calls each of these, in their order.
template <class Traits>
class KeyLoads {
  using Shared = Pipeline<Traits>;

 public:
  // Before the stage is awaited. Only pages have to be looked up.
  WARPMAX_DEVICE void look_up(const KernelArgs&, const Work&, int) {}

  // Their bytes have been announced to `loaded`.
  WARPMAX_DEVICE void load_keys(const KernelArgs& args, const TensorMaps& maps, const Work& work,
                                int key, ptx::SharedBarrier& loaded, char* target) const {
    if (!ptx::elected()) return;
    load_panels<Shared::kHeadPanels, Traits::kKeys>(args, loaded, target, maps.k,
                                                    address(args, work, key));
  }

  // Those of the step before, of which the very first step has none.
  WARPMAX_DEVICE void load_values(const KernelArgs& args, const TensorMaps& maps, Shared& shared,
                                  uint32_t step, bool exist) const {
    ptx::SharedBarrier& loaded = shared.expect_values(step, exist);
    if (!exist || !ptx::elected()) return;
    load_panels<Shared::kValuePanels, Traits::kKeys>(
        args, loaded, shared.values[Shared::stage(step)], maps.v, pending_);
  }

  WARPMAX_DEVICE void finish_step(const KernelArgs& args, const Work& work, int key) {
    pending_ = address(args, work, key);
  }

 private:
  static WARPMAX_DEVICE TokenAddress address(const KernelArgs& args, const Work& work, int key) {
    return TokenAddress::of(args, work.batch, work.key_head, work.keys, key);
  }

  TokenAddress pending_{};
};

}  // namespace warpmax::attention::sm90
