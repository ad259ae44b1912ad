// Two blocks of a cluster that share a tile of keys, with half of the features each. Their warps
// of the same number trade their sums of S and of dP, so that both have the whole sums.
#pragma once

#include "warpmax/mma/warp.cuh"
#include "warpmax/ptx/barrier.cuh"
#include "warpmax/ptx/cluster.cuh"

namespace warpmax::attention::sm80 {

enum Product : uint8_t { kScores, kGrads };

// In each step a warp sends S, takes S, sends dP and takes dP. It sends either only after it has
// read the other, and its partner waits for that before it sends the other again. So a slot is
// never overwritten early, and a mailbox is never more than one round ahead of its reader.
// The waits end, as a cluster's blocks run together and take the same steps. A block takes all that
// is sent to it, so it does not end before that has landed.
template <int kWarps, int kKeys>
class Partner {
  using Sums = Fragment<float, kKeys>;
  static constexpr int kVectors = Sums::kSize / 4;

 public:
  // The whole block calls this first.
  WARPMAX_DEVICE void meet() {
    if (threadIdx.x < 2 * kWarps) ptx::make_mailbox(&mailboxes_[threadIdx.x / 2][threadIdx.x % 2]);
    if (threadIdx.x == 2 * kWarps) ptx::make_mailbox(&item_mailbox_);
    ptx::sync_threads();  // they are made
    ptx::cluster_arrive();
    ptx::cluster_wait();  // and so are the partner's
  }

  // One thread of each block calls this. Both get the number that the first takes.
  WARPMAX_DEVICE uint32_t claim(uint32_t* counter) {
    if (ptx::cluster_rank() == 0) {
      const uint32_t number = atomicAdd(counter, 1);
      ptx::send(1, &item_, number, &item_mailbox_);
      return number;
    }
    ptx::expect_bytes(&item_mailbox_, sizeof(item_));
    ptx::await_bytes(&item_mailbox_);
    return item_.get();
  }

  // `zero` is what the last take() returned.
  WARPMAX_DEVICE void send(Product product, int warp, const Sums& sums, uint32_t zero) {
    const int lane = fresh_lane_index() + zero;
    WARPMAX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      ptx::send(ptx::cluster_rank() ^ 1, &slots_[warp][product][v][lane],
                {sums[4 * v], sums[4 * v + 1], sums[4 * v + 2], sums[4 * v + 3]},
                &mailboxes_[warp][product]);
    }
  }

  // Adds the partner's sums. Returns 0, but only once they have been read.
  WARPMAX_DEVICE uint32_t take(Product product, int warp, uint32_t step, Sums& sums) {
    const int lane = fresh_lane_index();
    if (lane == 0) ptx::expect_bytes(&mailboxes_[warp][product], sizeof(slots_[0][0]));
    testing::delay_around([&] { ptx::await_bytes(&mailboxes_[warp][product], step); });
    uint32_t zero = ptx::unknown_zero();
    WARPMAX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const float4 four = slots_[warp][product][v][lane];
      sums[4 * v] += four.x;
      sums[4 * v + 1] += four.y;
      sums[4 * v + 2] += four.z;
      sums[4 * v + 3] += four.w;
      zero &= __float_as_uint(four.x);
    }
    return zero;
  }

 private:
  float4 slots_[kWarps][2][kVectors][kLanes];
  uint64_t mailboxes_[kWarps][2];
  uint64_t item_mailbox_;
  ptx::Message<uint32_t> item_;
};

struct NoPartner {};

}  // namespace warpmax::attention::sm80
