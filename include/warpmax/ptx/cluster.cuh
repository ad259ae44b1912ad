// Passing values between the blocks of a cluster through each other's shared memory. Before
// sm_90 every cluster is one block, and nothing here is called.
#pragma once

#include <cstdint>

#include "warpmax/ptx/mbarrier.cuh"
#include "warpmax/testing/delays.cuh"

namespace warpmax::ptx {

// A T in shared memory, as the words that it is sent in. <cuda/std/bit> is slow to compile.
template <class T>
struct alignas(sizeof(T) % 8 == 0 ? 8 : 4) Message {
  static constexpr int kWords = sizeof(T) / 4;
  uint32_t word[kWords];

  WARPMAX_DEVICE void set(T value) { *this = __builtin_bit_cast(Message, value); }
  WARPMAX_DEVICE T get() const { return __builtin_bit_cast(T, *this); }
};

#if __CUDA_ARCH__ >= 900

WARPMAX_DEVICE uint32_t cluster_blocks() { return __clusterSizeInBlocks(); }
WARPMAX_DEVICE uint32_t cluster_rank() { return __clusterRelativeBlockRank(); }
// ptxas works the index out in fp32, which is exact only for the first 2^24 blocks. The row kernels
// have clusters only for thousands of keys, and no GPU has the memory for so many of those.
WARPMAX_DEVICE uint32_t cluster_index() {
  return cluster_blocks() == 1 ? blockIdx.x : __clusterIdx().x;
}
WARPMAX_DEVICE void cluster_arrive() { __cluster_barrier_arrive_relaxed(); }
WARPMAX_DEVICE void cluster_wait() {
  testing::delay_around([] { __cluster_barrier_wait(); });
}

// A mailbox opens once it knows how many bytes to expect, and they have all been sent.
WARPMAX_DEVICE void make_mailbox(uint64_t* mailbox) {
  testing::delay();
  init_barrier(mailbox, 1);
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

WARPMAX_DEVICE void expect_bytes(uint64_t* mailbox, uint32_t bytes) {
  testing::delay();
  arrive_expecting_at(mailbox, bytes);
}

WARPMAX_DEVICE uint32_t address_in(uint32_t block, const void* own) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(own)), "r"(block));
  return address;
}

// `slot` and `mailbox` are this block's addresses of the receiver's variables.
template <class T>
WARPMAX_DEVICE void send(uint32_t receiver, Message<T>* slot, T value, uint64_t* mailbox) {
  testing::delay();
  const auto message = __builtin_bit_cast(Message<T>, value);
  WARPMAX_UNROLL
  for (int w = 0; w < Message<T>::kWords; ++w) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
            address_in(receiver, slot) + 4 * w),
        "r"(message.word[w]), "r"(address_in(receiver, mailbox))
        : "memory");
  }
}

WARPMAX_DEVICE void send(uint32_t receiver, float4* slot, float4 value, uint64_t* mailbox) {
  testing::delay();
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address_in(receiver, slot)),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(address_in(receiver, mailbox))
      : "memory");
}

// `round` counts the mailbox's earlier openings.
WARPMAX_DEVICE void await_bytes(uint64_t* mailbox, uint32_t round = 0) {
  await_phase(mailbox, round % 2);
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
WARPMAX_DEVICE void send(uint32_t, float4*, float4, uint64_t*) { __trap(); }
WARPMAX_DEVICE void await_bytes(uint64_t*, uint32_t = 0) { __trap(); }

#endif

}  // namespace warpmax::ptx
