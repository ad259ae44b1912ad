// A warp's matrix product, and the loads that feed it.
#pragma once

#include "warpmax/ptx/half.cuh"
#include "warpmax/ptx/memory.cuh"
#include "warpmax/testing/delays.cuh"

namespace warpmax::ptx {

// Four 8x8 matrices. Lanes 8m to 8m + 7 each name a row of matrix m.
template <bool kTransposed = false>
WARPMAX_DEVICE void load_matrices(uint32_t row_address, uint32_t* m) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row_address)
                 : "memory");
  }
}

// The other way, from sm_90 on.
WARPMAX_DEVICE void store_matrices(uint32_t row_address, const uint32_t* m) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
      : "memory");
}

WARPMAX_DEVICE uint32_t transposed(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// d[16 x 8] += a[16 x 16] * b[16 x 8]
template <class T>
WARPMAX_DEVICE void mma(float* d, const uint32_t* a, const uint32_t* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.%10.%10.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "C"(HalfName<T>::kName));
}

// The same over 8 terms of tf32, which is fp32 without its last 13 bits. With r = lane / 4 and
// c = lane % 4, `a` holds [r, c], [r + 8, c], [r, c + 4] and [r + 8, c + 4], and `b` [c, r] and
// [c + 4, r].
WARPMAX_DEVICE void mma_tf32(float* d, const uint32_t* a, const uint32_t* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Adds between a third and two thirds of tf32's last unit, so that truncating then about rounds.
// Exactly half would take one more instruction.
inline constexpr float kTf32Nudge = 1 + 0x1p-11F * 0.6875F;

// Unlike cvt, this never rounds to infinity.
WARPMAX_DEVICE float near_tf32(float x) {
  return __uint_as_float(__float_as_uint(__fmul_rz(x, kTf32Nudge)) & 0xFFFFE000);
}

// Starts to copy 16 bytes to shared memory, or to write zeros there without reading.
WARPMAX_DEVICE void copy_or_zero(uint32_t target, const char* source, bool copies) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(copies ? 16 : 0)
               : "memory");
}

WARPMAX_DEVICE void await_copies() {
  testing::delay();
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Closes a group of this thread's copies.
WARPMAX_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kLatestGroups>
WARPMAX_DEVICE void await_copies_but() {
  testing::delay();
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatestGroups) : "memory");
}

}  // namespace warpmax::ptx
