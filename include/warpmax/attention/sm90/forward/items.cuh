// How a block comes by its items.
#pragma once

#include "warpmax/attention/sm90/forward/pipeline.cuh"
#include "warpmax/ptx/atomic.cuh"

namespace warpmax::attention::sm90 {

// A whole warp calls these.
class ClaimedItems {
 public:
  // use(work) calls claim_next() once, as late as hides the answer's latency.
  template <class Args, class Use>
  WARPMAX_DEVICE void for_each(const Args& args, Use use) {
    next_ = blockIdx.x;
    if (args.counter != nullptr) claim_next(args);
    for (uint32_t item; (item = uniform(next_)) < item_count(args);) {
      Work work;
      find_split_work(args, item, work) ? use(work) : claim_next(args);
    }
  }

  // Without a counter the blocks take items back and forth, which evens out falling lengths.
  WARPMAX_DEVICE void claim_next(const KernelArgs& args) {
    if (args.counter == nullptr) {
      next_ += 2 * (gridDim.x - next_ % gridDim.x) - 1;
    } else if (fresh_lane_index() == 0) {
      next_ = ptx::take_number(args.counter);
    }
  }

 private:
  uint32_t next_ = 0;  // in lane 0
};

// The producer's, which it finds itself.
template <class Traits>
struct Items : ClaimedItems {
  WARPMAX_DEVICE explicit Items(Pipeline<Traits>&) {}

  // Before each step of an item is loaded. The answer comes while the last one is.
  WARPMAX_DEVICE void before_step(const KernelArgs& args, const Work&, KeyTile, bool is_last) {
    if (is_last) claim_next(args);
  }

  // Once the item's slot is free.
  WARPMAX_DEVICE void keep(const Work& found, Work& slot) const {
    if (ptx::elected()) slot = found;
    __syncwarp();  // the other lanes read it from there, which frees their registers
  }
};

}  // namespace warpmax::attention::sm90
