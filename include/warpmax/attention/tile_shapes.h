// Tuning, as data: which head sizes are compiled, and each kernel's tiles for them.
#pragma once

#include <cstdint>
#include <iterator>

#include "warpmax/core/portability.h"

namespace warpmax::attention {

enum class Kernel : uint8_t {
  kSm90,    // TMA and wgmma
  kSm80,    // mma.sync
  kSimple,  // fp32 and fp64, and `probs` of any type
};

enum class Variant : uint8_t {
  kPlain,    // a positive scale, the band and a sink
  kGeneral,  // branches once per tile on each other option
};

struct TileShape {
  int rows;
  int keys;
};

// A call takes the first entry that holds its sizes.
struct HeadShape {
  int head_size;
  int value_size;
  TileShape sm90[2];  // by variant; a warpgroup has 64 rows
  TileShape sm80[2];  // by variant; four warps share the rows
};

// clang-format off
inline constexpr HeadShape kHeadShapes[] = {
    { 64,  64, {{192, 128}, {128, 128}}, {{128, 64}, {64, 64}}},
    { 80,  80, {{128, 128}, {128, 128}}, {{128, 64}, {64, 64}}},
    { 96,  96, {{128, 128}, {128, 128}}, {{128, 64}, {64, 64}}},
    {128, 128, {{128, 128}, {128, 128}}, {{128, 64}, {64, 64}}},
    {192, 128, {{128, 128}, {128, 128}}, {{ 64, 64}, {64, 64}}},
    {256, 256, {{128,  80}, {128,  64}}, {{ 64, 64}, {64, 64}}},
};
// clang-format on
inline constexpr int kHeadShapeCount = std::size(kHeadShapes);

#define WARPMAX_FOR_EACH_HEAD_SHAPE(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5)
static_assert(kHeadShapeCount == 6);

inline constexpr TileShape kSimpleTile{64, 64};
inline constexpr int kSimpleValueColumns = 64;  // of the output, per block

constexpr int head_shape_for(int head_size, int value_size) {
  int shape = 0;
  while (kHeadShapes[shape].head_size < head_size || kHeadShapes[shape].value_size < value_size) {
    ++shape;
  }
  return shape;
}

constexpr TileShape tile_shape(Kernel kernel, int head_shape, Variant variant) {
  if (kernel == Kernel::kSimple) return kSimpleTile;
  const HeadShape& shape = kHeadShapes[head_shape];
  return (kernel == Kernel::kSm90 ? shape.sm90 : shape.sm80)[static_cast<int>(variant)];
}

// Everything that one compiled kernel fixes.
template <class Element, Kernel kKernel, int kHeadShape, Variant kVariant>
struct Traits {
  using T = Element;
  static constexpr int kHeadSize = kHeadShapes[kHeadShape].head_size;
  static constexpr int kValueSize = kHeadShapes[kHeadShape].value_size;
  static constexpr int kRows = tile_shape(kKernel, kHeadShape, kVariant).rows;
  static constexpr int kKeys = tile_shape(kKernel, kHeadShape, kVariant).keys;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;

  static_assert(!kGeneral || kKeys % 64 == 0, "masks and dropout come in words of 64 keys");
};

}  // namespace warpmax::attention
