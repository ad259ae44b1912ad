// Holds back TMA loads at random, so that they land late and out of order. A producer that merely
// paused would keep their order. So it leaves the load in a table, and whichever warp next waits at
// a barrier after the load is due issues it.
#pragma once

#include "warpmax/testing/delays.cuh"

namespace warpmax::testing {

// Each block has a table, so this build must run one kernel at a time. A table for each
// multiprocessor would not do: a block that is preempted may resume on another, with another clock.
template <class Load>
class LateLoads {
 public:
  // One lane of a warp calls this. False: the load is not held, and the caller issues it.
  static WARPMAX_DEVICE bool hold(const Load& load) {
    const uint32_t draw = scrambled(cycles());
    Entry& entry = entry_at(draw);
    if (draw / kEntries % 8 != 0 || atomicCAS(&entry.due, kFree, kTaken) != kFree) return false;
    entry.load = load;
    __threadfence_block();
    atomicExch(&entry.due, (cycles() + (draw >> 19)) | (kTaken + 1));
    return true;
  }

  // Each lane of a warp looks after one entry.
  static WARPMAX_DEVICE void issue_due() {
    Entry& entry = entry_at(threadIdx.x);
    const uint32_t due = *static_cast<volatile uint32_t*>(&entry.due);
    if (due <= kTaken || due - cycles() <= kLongestWait) return;
    if (atomicCAS(&entry.due, due, kTaken) != due) return;
    __threadfence_block();
    entry.load.issue();
    __threadfence_block();
    atomicExch(&entry.due, kFree);
  }

 private:
  static constexpr uint32_t kEntries = 32;
  static constexpr uint32_t kMaxBlocks = 512;  // a TMA kernel has up to two for a multiprocessor
  static constexpr uint32_t kLongestWait = 1 << 13;  // cycles, or 4 microseconds
  static constexpr uint32_t kFree = 0;
  static constexpr uint32_t kTaken = 1;

  struct Entry {
    uint32_t due;  // in cycles, or one of the two above
    Load load;
  };

  static WARPMAX_DEVICE Entry& entry_at(uint32_t number) {
    static Entry entries[kMaxBlocks][kEntries];
    return entries[blockIdx.x][number % kEntries];
  }
};

}  // namespace warpmax::testing
