// The threads that share a row of a tile: every row_threads-th of a block, in each of a cluster.
#pragma once

#include "warpmax/softmax/rows/groups.cuh"
#include "warpmax/softmax/staged/tile.cuh"

namespace warpmax::softmax {

// The sum of partial(0) to partial(count - 1), which are plain numbers or WeightSums.
template <class GetPartial>
WARPMAX_DEVICE auto serial_sum(uint32_t count, GetPartial partial) {
  decltype(partial(0)) total{};
  if constexpr (std::is_floating_point_v<decltype(total)>) {
    for (uint32_t i = 0; i < count; ++i) total += partial(i);
  } else {
    for (uint32_t i = 0; i < count; ++i) total.max = fmax(total.max, partial(i).max);
    for (uint32_t i = 0; i < count; ++i) total.sum += partial(i).sum_relative_to(total.max);
  }
  return total;
}

// Every thread of the cluster calls total(), once.
template <class Partial>
class ColumnGroup {
 public:
  explicit WARPMAX_DEVICE ColumnGroup(const StagedPlan& plan) : plan_(plan) {
    log_rows_ = __ffs(plan.row_threads) - 1;
    if (ptx::cluster_blocks() == 1) return;
    if (threadIdx.x == 0) ptx::make_mailbox(mailbox());
    __syncwarp();
    ptx::cluster_arrive();
  }

  WARPMAX_DEVICE int row() const { return threadIdx.x & (plan_.row_threads - 1); }

  // Within the block.
  WARPMAX_DEVICE int rank() const { return threadIdx.x >> log_rows_; }
  WARPMAX_DEVICE int size() const { return blockDim.x >> log_rows_; }

  // A row's keys are dealt out in turn.
  WARPMAX_DEVICE StagedKeys share_of(const Tile& tile) const {
    const StagedKeys all = tile.keys_of(row());
    const int count = (all.count - rank() + size() - 1) >> (__ffs(size()) - 1);
    return {all.first + rank() * all.stride, size() * all.stride, row() < tile.rows() ? count : 0};
  }

  WARPMAX_DEVICE Partial total(Partial own) const {
    const Partial of_block = size() == 1 ? own : block_total(own);
    if (ptx::cluster_blocks() == 1) return of_block;

    const auto slot = [&](uint32_t block) { return slots(blockDim.x + (block << log_rows_)); };
    ptx::cluster_wait();  // every block has started and made its mailbox
    for (uint32_t block = rank(); block < ptx::cluster_blocks(); block += size()) {
      if (block != ptx::cluster_rank())
        ptx::send(block, slot(ptx::cluster_rank()), of_block, mailbox());
    }
    if (threadIdx.x == 0)
      ptx::expect_bytes(mailbox(),
                        (ptx::cluster_blocks() - 1) * plan_.row_threads * sizeof(Partial));
    // The mailbox has one phase, and a cluster's blocks all run. Every thread waits here, so the
    // block cannot end while a partial is on its way.
    ptx::await_bytes(mailbox());
    __syncwarp();
    return serial_sum(ptx::cluster_blocks(), [&](uint32_t block) {
      return block == ptx::cluster_rank() ? of_block : slot(block)->get();
    });
  }

 private:
  template <int kApart = kWarpSize / 2>
  WARPMAX_DEVICE Partial warp_total(Partial own) const {
    if (kApart < plan_.row_threads) return own;
    own = lane_sum<2, kApart>(own);
    if constexpr (kApart > 1) own = warp_total<kApart / 2>(own);
    return own;
  }

  // A run of threads has each row once, or is a warp.
  WARPMAX_DEVICE Partial block_total(Partial own) const {
    const int log_run = larger(log_rows_, ceil_log2(kWarpSize));
    const Partial of_run = warp_total(own);
    if ((threadIdx.x & ((1 << log_run) - 1)) == row())
      slots(threadIdx.x >> log_run << log_rows_)->set(of_run);
    ptx::sync_threads();  // every run's partials are written
    return serial_sum(blockDim.x >> log_run,
                      [&](uint32_t run) { return slots(run << log_rows_)->get(); });
  }

  // This row's, among those that start at `first`.
  WARPMAX_DEVICE ptx::Message<Partial>* slots(uint32_t first) const {
    return reinterpret_cast<ptx::Message<Partial>*>(staging_memory() + plan_.partials) + first +
           row();
  }

  static WARPMAX_DEVICE uint64_t* mailbox() {
    __shared__ uint64_t storage;
    return &storage;
  }

  const StagedPlan& plan_;
  int log_rows_;
};

}  // namespace warpmax::softmax
