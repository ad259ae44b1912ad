// The threads that share a row: some lanes of a warp, or the blocks of a cluster.
#pragma once

#include "warpmax/mma/warp.cuh"
#include "warpmax/ptx/barrier.cuh"
#include "warpmax/ptx/cluster.cuh"
#include "warpmax/score/probability.h"
#include "warpmax/softmax/plan/plan.h"

namespace warpmax::softmax {

using warpmax::lane_sum;

// What a group adds up: plain numbers, or sums of weights that each have their own maximum.
template <int kLanes, int kApart = 1, class Acc>
WARPMAX_DEVICE WeightSum<Acc> lane_sum(WeightSum<Acc> weights) {
  const Acc max = lane_max<kLanes, kApart>(weights.max);
  return {max, lane_sum<kLanes, kApart>(weights.sum_relative_to(max))};
}

// kRunLanes adjacent lanes, or two such runs. Both groups take the plan's `row_lanes`.
template <class Partial, int kRunLanes>
class WarpGroup {
 public:
  static constexpr int kLanes = kRunLanes;
  static_assert(kLanes > 0 && kWarpSize % kLanes == 0);

  explicit WARPMAX_DEVICE WarpGroup(int row_lanes)
      : has_two_runs_(most_lanes(kLanes) > kLanes && row_lanes > kLanes) {}

  WARPMAX_DEVICE uint32_t slot() const {
    constexpr uint32_t kRuns = kWarpShapeThreads / kLanes;
    return blockIdx.x * (kRuns >> has_two_runs_) + (fresh_thread_index() / kLanes >> has_two_runs_);
  }
  WARPMAX_DEVICE uint32_t rank() const { return fresh_thread_index() & (size() - 1); }
  WARPMAX_DEVICE uint32_t size() const { return kLanes << has_two_runs_; }

  WARPMAX_DEVICE Partial total(Partial of_run) {
    return has_two_runs_ ? lane_sum<2, kLanes>(of_run) : of_run;
  }
  WARPMAX_DEVICE void prepare_next_total() {}
  WARPMAX_DEVICE bool may_abstain() const { return false; }
  WARPMAX_DEVICE void abstain() {}

 private:
  bool has_two_runs_;
};

// One warp, one block, or a cluster of them. Each warp calls either total() or abstain(), once.
template <class Partial>
class BlockGroup {
  static constexpr int kPartials = 16;
  static_assert(kMaxBlockThreads / kWarpSize <= kPartials && kMaxClusterBlocks <= kPartials);

  struct Shared {
    uint64_t mailbox;
    ptx::Message<Partial> from_warp[kPartials];
    ptx::Message<Partial> from_block[kPartials];
  };

 public:
  static constexpr int kLanes = kWarpSize;

  explicit WARPMAX_DEVICE BlockGroup(int row_lanes) : is_warp_(row_lanes != 0) {
    if (ptx::cluster_blocks() == 1) return;
    if (threadIdx.x == 0) ptx::make_mailbox(&shared().mailbox);
    __syncwarp();
    ptx::cluster_arrive();
  }

  WARPMAX_DEVICE uint32_t slot() const {
    return is_warp_ ? blockIdx.x * (kWarpShapeThreads / kLanes) + warp_index()
                    : ptx::cluster_index();
  }
  WARPMAX_DEVICE uint32_t rank() const {
    const uint32_t thread = fresh_thread_index();
    return is_warp_ ? thread % kLanes : ptx::cluster_rank() * blockDim.x + thread;
  }
  WARPMAX_DEVICE uint32_t size() const {
    return is_warp_ ? kLanes : ptx::cluster_blocks() * blockDim.x;
  }

  // From each warp's partial to the row's.
  WARPMAX_DEVICE Partial total(Partial of_warp) {
    if (is_warp_) return of_warp;
    publish(of_warp);
    ptx::block_sync();  // every warp's partial is written
    const uint32_t index = threadIdx.x % kPartials;
    const Partial of_block = lane_sum<kPartials>(
        index < blockDim.x / kWarpSize ? shared().from_warp[index].get() : Partial{});
    if (ptx::cluster_blocks() == 1) return of_block;

    ptx::cluster_wait();  // every block has started and made its mailbox
    if (threadIdx.x < ptx::cluster_blocks() && threadIdx.x != ptx::cluster_rank()) {
      ptx::send(threadIdx.x, &shared().from_block[ptx::cluster_rank()], of_block,
                &shared().mailbox);
    }
    if (threadIdx.x == 0) {
      ptx::expect_bytes(&shared().mailbox, (ptx::cluster_blocks() - 1) * sizeof(Partial));
    }
    // The mailbox has one phase, and a cluster's blocks all run. The first warp never abstains, so
    // the block cannot end while a partial is on its way here.
    ptx::await_bytes(&shared().mailbox);
    __syncwarp();
    Partial partial = index == ptx::cluster_rank() ? of_block : Partial{};
    if (index < ptx::cluster_blocks() && index != ptx::cluster_rank())
      partial = shared().from_block[index].get();
    return lane_sum<kPartials>(partial);
  }

  // Lets a group of one block call total() again: every warp has read the last partials.
  WARPMAX_DEVICE void prepare_next_total() {
    if (!is_warp_) ptx::block_sync();
  }

  // A warp with nothing to add need not wait for the total. The first speaks for its block.
  WARPMAX_DEVICE bool may_abstain() const { return !is_warp_ && threadIdx.x >= kWarpSize; }
  WARPMAX_DEVICE void abstain() {
    publish(Partial{});
    ptx::block_arrive();
    if (ptx::cluster_blocks() > 1) ptx::cluster_wait();  // pairs with the constructor's arrival
  }

 private:
  static WARPMAX_DEVICE Shared& shared() {
    __shared__ Shared storage;
    return storage;
  }

  static WARPMAX_DEVICE void publish(Partial of_warp) {
    if (threadIdx.x % kWarpSize == 0) shared().from_warp[threadIdx.x / kWarpSize].set(of_warp);
    __syncwarp();
  }

  bool is_warp_;
};

// Any number of warps, in any blocks, for a pass that adds nothing up.
class LooseGroup {
 public:
  static constexpr int kLanes = kWarpSize;

  explicit WARPMAX_DEVICE LooseGroup(const Divisor& row_warps)
      : slot_(blockIdx.x * (blockDim.x / kLanes) + warp_index()),
        warp_(row_warps.take_digit(slot_)),
        size_(row_warps.value() * kLanes) {}

  WARPMAX_DEVICE uint32_t slot() const { return slot_; }
  WARPMAX_DEVICE uint32_t rank() const { return warp_ * kLanes + lane_index(); }
  WARPMAX_DEVICE uint32_t size() const { return size_; }

 private:
  uint32_t slot_;
  uint32_t warp_;
  uint32_t size_;
};

}  // namespace warpmax::softmax
