// The threads that share a row: some lanes of a warp, or the blocks of a cluster.
#pragma once

#include "warpmax/core/probability.h"
#include "warpmax/ptx/cluster.cuh"
#include "warpmax/softmax/plan.h"

namespace warpmax::softmax {

template <class Acc>
struct Maximum {
  static WARPMAX_DEVICE Acc identity() { return initial_max<Acc>(); }
  static WARPMAX_DEVICE Acc combine(Acc a, Acc b) { return Math<Acc>::max_or_nan(a, b); }
};

template <class Acc>
struct Sum {
  static WARPMAX_DEVICE Acc identity() { return 0; }
  static WARPMAX_DEVICE Acc combine(Acc a, Acc b) { return a + b; }
};

// A butterfly leaves the result in every lane, where CUB's reductions would need a broadcast.
template <class Op, int kLanes, class Acc>
WARPMAX_DEVICE Acc reduce_lanes(Acc value) {
  WARPMAX_UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = Op::combine(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
  }
  return value;
}

template <class Acc, int kLanesPerRow>
class WarpGroup {
 public:
  static constexpr int kLanes = kLanesPerRow;
  static_assert(kLanes > 0 && kWarpSize % kLanes == 0);

  WARPMAX_DEVICE uint32_t slot() const {
    return blockIdx.x * (blockDim.x / kLanes) + threadIdx.x / kLanes;
  }
  WARPMAX_DEVICE int rank() const { return threadIdx.x % kLanes; }
  WARPMAX_DEVICE int size() const { return kLanes; }

  WARPMAX_DEVICE Acc max(Acc value) { return reduce_lanes<Maximum<Acc>, kLanes>(value); }
  WARPMAX_DEVICE Acc sum(Acc value) { return reduce_lanes<Sum<Acc>, kLanes>(value); }
};

// One block, or a cluster of them. Every thread calls sum() once, and before it max() once if
// kReductions is 2. Each reduction has its own storage, so none waits for the last one's readers.
template <class Acc, int kReductions>
class BlockGroup {
  static constexpr int kPartials = 16;
  static_assert(kMaxBlockThreads / kWarpSize <= kPartials && kMaxClusterBlocks <= kPartials);

  struct Exchange {
    uint64_t mailbox;
    Acc from_warp[kPartials];
    Acc from_block[kPartials];
  };

 public:
  static constexpr int kLanes = kWarpSize;

  WARPMAX_DEVICE BlockGroup() {
    if (ptx::cluster_blocks() == 1) return;
    if (threadIdx.x < kReductions) {
      ptx::expect_bytes(&exchange(threadIdx.x).mailbox, ptx::cluster_blocks() * sizeof(Acc));
    }
    __syncwarp();
    ptx::cluster_arrive();
  }

  WARPMAX_DEVICE uint32_t slot() const { return ptx::cluster_index(); }
  WARPMAX_DEVICE int rank() const { return ptx::cluster_rank() * blockDim.x + threadIdx.x; }
  WARPMAX_DEVICE int size() const { return ptx::cluster_blocks() * blockDim.x; }

  WARPMAX_DEVICE Acc max(Acc value) { return reduce<Maximum<Acc>, 0>(value); }
  WARPMAX_DEVICE Acc sum(Acc value) { return reduce<Sum<Acc>, kReductions - 1>(value); }

 private:
  static WARPMAX_DEVICE Exchange& exchange(int reduction) {
    __shared__ Exchange storage[kReductions];
    return storage[reduction];
  }

  template <class Op>
  static WARPMAX_DEVICE Acc fold(const Acc* partials, uint32_t count) {
    const uint32_t index = threadIdx.x % kPartials;
    return reduce_lanes<Op, kPartials>(index < count ? partials[index] : Op::identity());
  }

  template <class Op, int kReduction>
  WARPMAX_DEVICE Acc reduce(Acc value) {
    Exchange& shared = exchange(kReduction);
    value = reduce_lanes<Op, kWarpSize>(value);
    if (threadIdx.x % kWarpSize == 0) shared.from_warp[threadIdx.x / kWarpSize] = value;
    __syncthreads();  // every warp's partial is written
    value = fold<Op>(shared.from_warp, blockDim.x / kWarpSize);
    if (ptx::cluster_blocks() == 1) return value;

    if (kReduction == 0) ptx::cluster_wait();  // every block has started and made its mailboxes
    if (threadIdx.x < ptx::cluster_blocks()) {
      ptx::send(threadIdx.x, &shared.from_block[ptx::cluster_rank()], value, &shared.mailbox);
    }
    ptx::await_bytes(&shared.mailbox);  // all partials are here, so none arrives after we exit
    return fold<Op>(shared.from_block, ptx::cluster_blocks());
  }
};

}  // namespace warpmax::softmax
