// Tuning, as data: which head sizes are compiled, and each kernel's tiles for them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "warpmax/core/portability.h"

namespace warpmax::attention {

enum class Kernel : uint8_t {
  kSm90,     // TMA and wgmma
  kSm80,     // mma.sync
  kShort,    // mma.sync on whole sequences, several to a block
  kDecode,   // mma.sync on up to 16 rows, in the forward pass
  kFp32,     // those of kSm80 on split operands
  kGeneric,  // fp64, fp32 that kFp32 does not take, and `probs` of any type
};

enum class Variant : uint8_t {
  kPlain,    // a positive scale, the band and a sink; see also plain_takes_mask()
  kGeneral,  // branches once per tile on each other option
};

// In the forward pass. The other plain kernels have no registers left for it.
constexpr bool plain_takes_mask(Kernel kernel, int value_size) {
  return kernel == Kernel::kSm90 && value_size <= 128;
}

struct TileShape {
  int rows;
  int keys;
};

// A call takes the first entry that holds its sizes, or a later one if tile_choice.h finds that
// quicker.
struct HeadShape {
  int head_size;
  int value_size;
  TileShape sm90[2];  // by variant; a warpgroup has 64 rows
  TileShape sm80[2];  // by variant; four warps share the rows
};

// clang-format off
inline constexpr HeadShape kHeadShapes[] = {
    { 16,  16, {{192, 128}, {128, 128}}, {{128, 128}, {64, 64}}},
    { 16,  16, {{128, 128}, {128, 128}}, {{128, 128}, {64, 64}}},
    { 32,  32, {{192, 128}, {128, 128}}, {{128, 128}, {64, 64}}},
    { 32,  32, {{128, 128}, {128, 128}}, {{128, 128}, {64, 64}}},
    { 32,  32, {{128,  64}, {128,  64}}, {{128, 128}, {64, 64}}},
    { 64,  64, {{192, 128}, {128, 128}}, {{128, 128}, {64, 64}}},
    { 64,  64, {{128, 128}, {128, 128}}, {{128, 128}, {64, 64}}},
    { 64,  64, {{128,  64}, {128, 128}}, {{128, 128}, {64, 64}}},
    { 80,  80, {{128, 128}, {128, 128}}, {{128,  64}, {64, 64}}},
    { 96,  96, {{128, 128}, {128, 128}}, {{128,  64}, {64, 64}}},
    {128, 128, {{128, 128}, {128, 128}}, {{128,  64}, {64, 64}}},
    {192, 128, {{128, 128}, {128, 128}}, {{ 64,  64}, {64, 64}}},
    {192, 192, {{128,  64}, {128,  64}}, {{ 64,  64}, {64, 64}}},
    {256, 256, {{128,  64}, {128,  64}}, {{ 64,  64}, {64, 64}}},
    {512, 256, {{128,  32}, {128,  32}}, {{ 64,  16}, {64, 16}}},
};
// clang-format on
inline constexpr int kHeadShapeCount = std::extent_v<decltype(kHeadShapes)>;

// Hopper's kernels take longest to compile, so each half of the list has a file of its own.
#define WARPMAX_FOR_SMALL_HEAD_SHAPES(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7)
#define WARPMAX_FOR_LARGE_HEAD_SHAPES(DO) DO(8) DO(9) DO(10) DO(11) DO(12) DO(13) DO(14)
static_assert(kHeadShapeCount == 15);

// How many of Hopper's forward blocks fit a multiprocessor. Two hide each other's latencies, which
// bound items of few steps.
constexpr int blocks_side_by_side(int size, int tile_keys) {
  return size <= 64 && tile_keys == 64 ? 2 : 1;
}

// Registers hold the sums of no more values. A larger value size takes a forward pass for each run
// of these.
inline constexpr int kPassValueSize = 256;

// The backward pass gives a block the tile's keys, and goes through the queries by its rows.
struct BackwardShape {
  int head_size;
  int value_size;  // the mma.sync kernel pads it to the head size
  TileShape sm90;  // empty: Hopper takes the mma.sync kernel too
  TileShape sm80;
  // How many planes' tiles are mixed at least, whatever L2 holds: to even out tiles of different
  // lengths, and so that few tiles of a plane are in deterministic order at once, each a step after
  // the last.
  int uneven_planes;
  int uneven_grouped_planes;  // where a plane has several heads' queries, and so fills L2 sooner
  int ordered_planes;
};

// clang-format off
inline constexpr BackwardShape kBackwardShapes[] = {
    { 32,  32, {64, 128}, {64, 64}, 8, 8, 16},
    { 64,  64, {64, 128}, {64, 64}, 8, 8, 16},
    { 96,  96, {64, 128}, {64, 64}, 8, 4, 16},
    {128, 128, {64, 128}, {64, 64}, 8, 4, 16},
    {192, 128, {64, 128}, {32, 32}, 2, 2,  8},
    {192, 192, {64, 128}, {32, 32}, 2, 2,  8},
    {256, 256, {64, 128}, {32, 32}, 2, 2,  8},
    {512, 512, {       }, {16, 16}, 2, 2,  8},
    {512, 512, {       }, {64, 64}, 2, 2,  8},  // for Hopper, where two blocks share it
};
// clang-format on
inline constexpr int kBackwardShapeCount = std::extent_v<decltype(kBackwardShapes)>;

#define WARPMAX_FOR_SMALL_BACKWARD_SHAPES(DO) DO(0) DO(1) DO(2)
#define WARPMAX_FOR_LARGE_BACKWARD_SHAPES(DO) DO(3) DO(4) DO(5) DO(6)
#define WARPMAX_FOR_SM80_ONLY_BACKWARD_SHAPES(DO) DO(7) DO(8)
static_assert(kBackwardShapeCount == 9);

// A block of the mma.sync backward kernel.
struct BackwardBlock {
  int warps;
  int resident;  // blocks on one multiprocessor
};

// Four warps have registers for dK and dV of 64 by 128, and in fp32 for half as many. There, eight
// also hide more latencies, if the tile has enough scores for them.
constexpr BackwardBlock backward_block(bool is_fp32, int size, int keys) {
  if (size * keys > (is_fp32 ? 64 * 64 : 64 * 128)) return {8, 1};
  return {is_fp32 && size == 64 ? 8 : 4, 2};
}

// How many of those blocks share a tile, each with a part of the features.
constexpr int blocks_sharing_features(int size, int keys) { return size * keys > 64 * 256 ? 2 : 1; }

// The products take so long in fp32 that the general variant serves every call.
struct Fp32Shape {
  int head_size;
  int value_size;
  TileShape forward;
  TileShape backward;
};

// clang-format off
inline constexpr Fp32Shape kFp32Shapes[] = {
    { 32,  32, {64, 64}, {64, 64}},
    { 64,  64, {64, 64}, {64, 64}},
    {128, 128, {64, 64}, {32, 32}},
    {128, 128, {64, 64}, {64, 64}},  // for Hopper, whose shared memory holds it
    {256, 256, {64, 16}, {16, 16}},
};
// clang-format on
inline constexpr int kFp32ShapeCount = std::extent_v<decltype(kFp32Shapes)>;

constexpr bool has_larger_fp32_tile(int shape) {
  return shape + 1 < kFp32ShapeCount &&
         kFp32Shapes[shape + 1].head_size == kFp32Shapes[shape].head_size;
}

// The kernels for short sequences, in both passes.
struct ShortShape {
  int head_size;
  int value_size;
};

inline constexpr ShortShape kShortShapes[] = {{32, 32}, {64, 64}, {128, 128}};
inline constexpr int kShortShapeCount = std::extent_v<decltype(kShortShapes)>;
// In fp32 only the backward pass takes them, and only these first ones fit shared memory.
inline constexpr int kFp32ShortShapeCount = 2;
inline constexpr int kShortTokens = 64;  // a block's rows, and so the most in a sequence

struct DecodeShape {
  int head_size;
  int value_size;
  int keys;    // of a tile
  int blocks;  // that a multiprocessor holds
};

inline constexpr DecodeShape kDecodeShapes[] = {
    {32, 32, 128, 5}, {64, 64, 128, 5}, {128, 128, 128, 3}, {256, 256, 64, 2}};
inline constexpr int kDecodeShapeCount = std::extent_v<decltype(kDecodeShapes)>;

// How many of Hopper's blocks share a tile of keys: one has registers for 128 by 128 gradients.
WARPMAX_INLINE constexpr int blocks_sharing_keys(int size) { return size > 128 ? 2 : 1; }

// Whether such a block has room to stage dQ in shared memory.
WARPMAX_INLINE constexpr bool has_dq_writers(int size) { return size < 256; }

inline constexpr TileShape kGenericTile{64, 64};
inline constexpr int kGenericValueColumns = 64;  // of the output, per block

// The first of `shapes` that holds both sizes, or their count.
template <class Shape, int kCount>
constexpr int shape_for(const Shape (&shapes)[kCount], int head_size, int value_size) {
  for (int shape = 0; shape < kCount; ++shape) {
    if (shapes[shape].head_size >= head_size && shapes[shape].value_size >= value_size)
      return shape;
  }
  return kCount;
}

constexpr TileShape tile_shape(Kernel kernel, int head_shape, Variant variant) {
  if (kernel == Kernel::kGeneric) return kGenericTile;
  if (kernel == Kernel::kFp32) return kFp32Shapes[head_shape].forward;
  const HeadShape& shape = kHeadShapes[head_shape];
  return (kernel == Kernel::kSm90 ? shape.sm90 : shape.sm80)[static_cast<int>(variant)];
}

// Everything that one compiled kernel fixes.
template <class Element, int kHeadFeatures, int kValueFeatures, int kTileRows, int kTileKeys,
          Variant kVariant>
struct Traits {
  using T = Element;
  static constexpr int kHeadSize = kHeadFeatures;
  static constexpr int kValueSize = kValueFeatures;
  static constexpr int kRows = kTileRows;
  static constexpr int kKeys = kTileKeys;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;

  static_assert(kKeys % 64 == 0 || 64 % kKeys == 0, "dropout comes in words of 64 keys");
};

// Only in Hopper's plain kernel would a size under 32 earn its build time.
constexpr int compiled_size(int size, Kernel kernel, Variant variant) {
  return size >= 32 || (kernel == Kernel::kSm90 && variant == Variant::kPlain) ? size : 32;
}

// Nor would a plain kernel for the largest heads, whose products hide the options' branches.
constexpr Variant compiled_variant(int size, Variant variant) {
  return size > 256 ? Variant::kGeneral : variant;
}

// Entries with equal numbers share a kernel.
template <class T, Kernel kKernel, int kShape, Variant kVariant>
using TraitsOf =
    Traits<T, compiled_size(kHeadShapes[kShape].head_size, kKernel, kVariant),
           compiled_size(kHeadShapes[kShape].value_size, kKernel, kVariant),
           tile_shape(kKernel, kShape, kVariant).rows, tile_shape(kKernel, kShape, kVariant).keys,
           compiled_variant(kHeadShapes[kShape].head_size, kVariant)>;

constexpr TileShape backward_tile(Kernel kernel, int shape) {
  if (kernel == Kernel::kGeneric) return kGenericTile;
  if (kernel == Kernel::kFp32) return kFp32Shapes[shape].backward;
  return kernel == Kernel::kSm90 ? kBackwardShapes[shape].sm90 : kBackwardShapes[shape].sm80;
}

template <class T, Kernel kKernel, int kShape, Variant kVariant>
using BackwardTraitsOf =
    Traits<T, kBackwardShapes[kShape].head_size,
           kKernel == Kernel::kSm90 ? kBackwardShapes[kShape].value_size
                                    : kBackwardShapes[kShape].head_size,
           backward_tile(kKernel, kShape).rows, backward_tile(kKernel, kShape).keys,
           compiled_variant(kBackwardShapes[kShape].head_size, kVariant)>;

template <int kShape, TileShape Fp32Shape::*kTile>
using Fp32TraitsOf =
    Traits<float, kFp32Shapes[kShape].head_size, kFp32Shapes[kShape].value_size,
           (kFp32Shapes[kShape].*kTile).rows, (kFp32Shapes[kShape].*kTile).keys, Variant::kGeneral>;

}  // namespace warpmax::attention
