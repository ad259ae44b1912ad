// Passing values between the blocks of a cluster through each other's shared memory. Before
// sm_90 every cluster is one block, and nothing here is called.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "warpmax/testing/delays.cuh"

namespace warpmax::ptx {

// A T in shared memory, as the words that it is sent in. <cuda/std/bit> is slow to compile.
template <class T>
struct alignas(sizeof(T)) Message {
  static constexpr int kWords = sizeof(T) / 4;
  uint32_t word[kWords];

  WARPMAX_DEVICE void set(T value) { *this = __builtin_bit_cast(Message, value); }
  WARPMAX_DEVICE T get() const { return __builtin_bit_cast(T, *this); }
};

#if __CUDA_ARCH__ >= 900

WARPMAX_DEVICE uint32_t cluster_blocks() { return __clusterSizeInBlocks(); }
WARPMAX_DEVICE uint32_t cluster_rank() { return __clusterRelativeBlockRank(); }
WARPMAX_DEVICE uint32_t cluster_index() { return __clusterIdx().x; }
WARPMAX_DEVICE void cluster_arrive() { __cluster_barrier_arrive_relaxed(); }
WARPMAX_DEVICE void cluster_wait() {
  testing::delay_around([] { __cluster_barrier_wait(); });
}

// A one-shot mailbox opens once it knows how many bytes to expect, and they have all been sent.
WARPMAX_DEVICE void make_mailbox(uint64_t* mailbox) {
  testing::delay();
  cuda::ptx::mbarrier_init(mailbox, 1);
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
}

WARPMAX_DEVICE void expect_bytes(uint64_t* mailbox, uint32_t bytes) {
  using namespace cuda::ptx;
  testing::delay();
  mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, mailbox, bytes);
}

// `slot` and `mailbox` are this block's addresses of the receiver's variables.
template <class T>
WARPMAX_DEVICE void send(uint32_t receiver, Message<T>* slot, T value, uint64_t* mailbox) {
  testing::delay();
  auto* words = static_cast<uint32_t*>(__cluster_map_shared_rank(slot, receiver));
  mailbox = static_cast<uint64_t*>(__cluster_map_shared_rank(mailbox, receiver));
  const auto message = __builtin_bit_cast(Message<T>, value);
  if constexpr (Message<T>::kWords == 1) {
    cuda::ptx::st_async(words, message.word[0], mailbox);
  } else {
    cuda::ptx::st_async(words, message.word, mailbox);
  }
}

WARPMAX_DEVICE void await_bytes(uint64_t* mailbox) {
  while (!cuda::ptx::mbarrier_try_wait_parity(mailbox, 0)) {
  }
}

#else

WARPMAX_DEVICE uint32_t cluster_blocks() { return 1; }
WARPMAX_DEVICE uint32_t cluster_rank() { return 0; }
WARPMAX_DEVICE uint32_t cluster_index() { return blockIdx.x; }
WARPMAX_DEVICE void cluster_arrive() { __trap(); }
WARPMAX_DEVICE void cluster_wait() { __trap(); }
WARPMAX_DEVICE void make_mailbox(uint64_t*) { __trap(); }
WARPMAX_DEVICE void expect_bytes(uint64_t*, uint32_t) { __trap(); }
template <class T>
WARPMAX_DEVICE void send(uint32_t, Message<T>*, T, uint64_t*) {
  __trap();
}
WARPMAX_DEVICE void await_bytes(uint64_t*) { __trap(); }

#endif

}  // namespace warpmax::ptx
