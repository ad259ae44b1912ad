// Lets one definition serve the host compiler and nvcc.
#pragma once

// Always inlined: the CPU kernels are compiled once per instruction set, and the linker must never
// hand an AVX-512 copy of a shared function to a caller that runs without AVX-512.
#ifdef __CUDACC__
#define WARPMAX_INLINE __host__ __device__ __forceinline__
#define WARPMAX_DEVICE __device__ __forceinline__
#else
#define WARPMAX_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define WARPMAX_UNROLL _Pragma("unroll")
#define WARPMAX_NO_UNROLL _Pragma("unroll 1")
#else
#define WARPMAX_UNROLL
#define WARPMAX_NO_UNROLL
#endif
