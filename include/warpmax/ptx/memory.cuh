// Predicated global accesses. Written in C++ they become branches, and the compiler then waits for
// one load before it issues the next.
#pragma once

#include <cstdint>

#include "warpmax/core/portability.h"

namespace warpmax::ptx {

WARPMAX_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// If `wanted`, reads kBytes into `words`, zero-extended to a word; otherwise leaves them alone.
template <int kBytes>
WARPMAX_DEVICE void load_if(bool wanted, const char* address, uint32_t* words) {
  const int flag = wanted;
  if constexpr (kBytes == 1) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u8 %0, [%2];}"
                 : "+r"(words[0])
                 : "r"(flag), "l"(address));
  } else if constexpr (kBytes == 2) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u16 %0, [%2];}"
                 : "+r"(words[0])
                 : "r"(flag), "l"(address));
  } else if constexpr (kBytes == 4) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u32 %0, [%2];}"
                 : "+r"(words[0])
                 : "r"(flag), "l"(address));
  } else if constexpr (kBytes == 8) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.v2.u32 {%0, %1}, [%3];}"
                 : "+r"(words[0]), "+r"(words[1])
                 : "r"(flag), "l"(address));
  } else {
    static_assert(kBytes % 16 == 0);
    asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%5];}"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "r"(flag), "l"(address));
    if constexpr (kBytes > 16) load_if<kBytes - 16>(wanted, address + 16, words + 4);
  }
}

template <class T>
WARPMAX_DEVICE T load_or_zero(bool wanted, const T* address) {
  uint32_t words[sizeof(T) > 16 ? sizeof(T) / 4 : 4] = {};
  load_if<sizeof(T)>(wanted, reinterpret_cast<const char*>(address), words);
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

WARPMAX_DEVICE void store_if(bool wanted, void* address, const uint32_t (&words)[4]) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5};}" ::"r"(
          int{wanted}),
      "l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

// Hides where a value came from, so that the compiler computes it once and adds constants to it,
// instead of deriving each sum from its ingredients.
WARPMAX_DEVICE void opaque(int& value) { asm("" : "+r"(value)); }
WARPMAX_DEVICE void opaque(float& value) { asm("" : "+f"(value)); }
WARPMAX_DEVICE void opaque(int64_t& value) { asm("" : "+l"(value)); }

// 0 in a one-dimensional grid. Adding it hides a value from ptxas too, for one instruction.
WARPMAX_DEVICE uint32_t unknown_zero() { return blockIdx.y; }

// ptxas moves loads down to their uses to save registers, which makes a thread wait for memory
// several times over. It moves none past a branch, even this one that is never taken.
WARPMAX_DEVICE void issue_loads_now() {
  if (blockIdx.z != 0) __trap();
}

// The same for arithmetic: all that leads to a value that is never negative comes before this.
// It exits, because around a trap ptxas forgets the registers that setmaxnreg gave.
WARPMAX_DEVICE void finish_first(float value) {
  asm volatile("{.reg .pred p; setp.lt.f32 p, %0, 0.0; @p exit;}" ::"f"(value) : "memory");
}

template <class T>
WARPMAX_DEVICE T* opaque(T* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// What it points to then stays in the thread's local memory, and takes no registers.
template <class T>
WARPMAX_DEVICE T* opaque_local(T* local) {
  asm("" : "+l"(local));
  __builtin_assume(__isLocal(local));
  return local;
}

}  // namespace warpmax::ptx
