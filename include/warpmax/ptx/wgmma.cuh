// A warpgroup's asynchronous matrix product (sm_90a).
#pragma once

#include "warpmax/ptx/half.cuh"

namespace warpmax::ptx {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupRows = 64;

// A matrix in shared memory, as TMA's 128-byte swizzle leaves it: panels of 64 columns, each on a
// 1024-byte boundary.
class SharedMatrix {
 public:
  static constexpr int kPanelColumns = 64;
  static constexpr int kRowBytes = 128;

  WARPMAX_DEVICE SharedMatrix(uint32_t address, int panel_rows)
      : low_((address & 0x3FFFF) >> 4 | (panel_rows * kRowBytes >> 4) << 16),
        panel_rows_(panel_rows) {}

  // The descriptor of the part that starts at a multiple of 8 rows and 16 columns.
  WARPMAX_DEVICE uint64_t at(int row, int column) const {
    constexpr uint32_t kSwizzle128 = 1U << 30;
    constexpr uint32_t kEightRows = 8 * kRowBytes >> 4;
    const int panel = column / kPanelColumns;
    const int bytes = (panel * panel_rows_ + row) * kRowBytes + column % kPanelColumns * 2;
    return uint64_t{kSwizzle128 | kEightRows} << 32 | (low_ + (bytes >> 4));
  }

 private:
  uint32_t low_;
  int panel_rows_;
};

// Comes before a group of products, after the last ordinary access to their registers.
WARPMAX_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

WARPMAX_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
WARPMAX_DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Keeps the compiler from moving uses of these registers across the neighbouring fence or wait.
template <int kCount>
WARPMAX_DEVICE void pin(float (&registers)[kCount]) {
  WARPMAX_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int kCount>
WARPMAX_DEVICE void pin(uint32_t (&registers)[kCount]) {
  WARPMAX_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

template <int kRegisters>
WARPMAX_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
WARPMAX_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Which way a product's sum runs through a matrix in shared memory.
enum class Sum : uint8_t { kAlongRows, kDownColumns };

// d[64 x N] (+)= a * b, summing over 16. With `a` from registers, the sum runs down b's columns.
template <int N>
struct Product;

// An asm statement cannot take a list of operands, so each width spells its own.
// clang-format off
#define WARPMAX_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define WARPMAX_NAMES_32 WARPMAX_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WARPMAX_NAMES_64 WARPMAX_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23" \
  ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WARPMAX_NAMES_80 WARPMAX_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define WARPMAX_NAMES_96 WARPMAX_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define WARPMAX_NAMES_128 WARPMAX_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55" \
  ", %56, %57, %58, %59, %60, %61, %62, %63"
#define WARPMAX_NAMES_192 WARPMAX_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71" \
  ", %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87" \
  ", %88, %89, %90, %91, %92, %93, %94, %95"
#define WARPMAX_NAMES_256 WARPMAX_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103" \
  ", %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119" \
  ", %120, %121, %122, %123, %124, %125, %126, %127"

#define WARPMAX_EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define WARPMAX_VALUES_16 WARPMAX_EIGHT(0)
#define WARPMAX_VALUES_32 WARPMAX_VALUES_16, WARPMAX_EIGHT(8)
#define WARPMAX_VALUES_64 WARPMAX_VALUES_32, WARPMAX_EIGHT(16), WARPMAX_EIGHT(24)
#define WARPMAX_VALUES_80 WARPMAX_VALUES_64, WARPMAX_EIGHT(32)
#define WARPMAX_VALUES_96 WARPMAX_VALUES_80, WARPMAX_EIGHT(40)
#define WARPMAX_VALUES_128 WARPMAX_VALUES_96, WARPMAX_EIGHT(48), WARPMAX_EIGHT(56)
#define WARPMAX_VALUES_192 WARPMAX_VALUES_128, WARPMAX_EIGHT(64), WARPMAX_EIGHT(72), \
  WARPMAX_EIGHT(80), WARPMAX_EIGHT(88)
#define WARPMAX_VALUES_256 WARPMAX_VALUES_192, WARPMAX_EIGHT(96), WARPMAX_EIGHT(104), \
  WARPMAX_EIGHT(112), WARPMAX_EIGHT(120)

// i0 to i6 number the operands that follow the N / 2 accumulators.
#define WARPMAX_PRODUCT(N, i0, i1, i2, i3, i4, i5, i6)                                             \
  template <>                                                                                      \
  struct Product<N> {                                                                              \
    template <class T, Sum kInA = Sum::kAlongRows, Sum kInB = Sum::kAlongRows>                     \
    static WARPMAX_DEVICE void from_shared(float (&d)[N / 2], uint64_t a, uint64_t b, bool adds) { \
      asm volatile("{.reg .pred adds; setp.ne.b32 adds, %" #i1 ", 0;"                              \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.%" #i0 ".%" #i0                 \
                   " {" WARPMAX_NAMES_##N "}, %" #i2 ", %" #i3 ", adds, 1, 1, %" #i4 ", %" #i5 ";}"\
                   : WARPMAX_VALUES_##N                                                            \
                   : "C"(HalfName<T>::kName), "r"(int{adds}), "l"(a), "l"(b),                      \
                     "n"(static_cast<int>(kInA)), "n"(static_cast<int>(kInB)));                    \
    }                                                                                              \
    template <class T>                                                                             \
    static WARPMAX_DEVICE void from_registers(float (&d)[N / 2], const uint32_t* a, uint64_t b,    \
                                              bool adds) {                                         \
      asm volatile("{.reg .pred adds; setp.ne.b32 adds, %" #i1 ", 0;"                              \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.%" #i0 ".%" #i0                 \
                   " {" WARPMAX_NAMES_##N "}, {%" #i2 ", %" #i3 ", %" #i4 ", %" #i5 "}, %" #i6     \
                   ", adds, 1, 1, 1;}"                                                             \
                   : WARPMAX_VALUES_##N                                                            \
                   : "C"(HalfName<T>::kName), "r"(int{adds}), "r"(a[0]), "r"(a[1]), "r"(a[2]),     \
                     "r"(a[3]), "l"(b));                                                           \
    }                                                                                              \
  };

WARPMAX_PRODUCT(16, 8, 9, 10, 11, 12, 13, 14)
WARPMAX_PRODUCT(32, 16, 17, 18, 19, 20, 21, 22)
WARPMAX_PRODUCT(64, 32, 33, 34, 35, 36, 37, 38)
WARPMAX_PRODUCT(80, 40, 41, 42, 43, 44, 45, 46)
WARPMAX_PRODUCT(96, 48, 49, 50, 51, 52, 53, 54)
WARPMAX_PRODUCT(128, 64, 65, 66, 67, 68, 69, 70)
WARPMAX_PRODUCT(192, 96, 97, 98, 99, 100, 101, 102)
WARPMAX_PRODUCT(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace warpmax::ptx
