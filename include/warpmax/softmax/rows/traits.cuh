// Everything a kernel knows at compile time.
#pragma once

#include "warpmax/softmax/rows/groups.cuh"

namespace warpmax::softmax {

template <class XType, class YType, Pass kPassOf, Variant kVariant, int kLanes, int kVectorsOf,
          bool kStreams, int kRegistersOf>
struct KernelTraits {
  using X = XType;
  using Y = YType;
  using Acc = Accumulator<X>;
  using Index = std::conditional_t<kStreams, int64_t, int>;  // of keys
  using Partial = std::conditional_t<kPassOf == Pass::kForward, WeightSum<Acc>, Acc>;
  using Group = std::conditional_t<kLanes == 0, BlockGroup<Partial>, WarpGroup<Partial, kLanes>>;

  static constexpr Pass kPass = kPassOf;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  static constexpr int kWidth = vector_width(sizeof(Y));
  static constexpr int kVectors = kVectorsOf;
#if __CUDA_ARCH__ == 900
  static constexpr int kRegisters = kRegistersOf;
#else  // not tuned, so with room not to spill
  static constexpr int kRegisters = smaller(kRegistersOf + 24, 128);
#endif

  static constexpr bool kHide = has(kVariant, Variant::kHide);
  static constexpr bool kBias = has(kVariant, Variant::kBias);
  static constexpr bool kUnaligned = has(kVariant, Variant::kUnaligned);
  static constexpr bool kLogarithm =
      has(kVariant, Variant::kLogarithm) && kPass != Pass::kBackwardFromX;
  static constexpr bool kTransform = has(kVariant, Variant::kTransform);
  static constexpr bool kPositionTerm = has(kVariant, Variant::kPositionTerm);
  static constexpr bool kMayLackHide =
      has(kVariant, kRulesVariant) || (kPass == Pass::kBackwardFromX && !kBias);
  static constexpr bool kAnyScale = kGeneral;
  static constexpr bool kMayShiftInputs = kGeneral;

  static_assert(kRegisters * kMaxBlockThreads <= 64 * 1024);
};

}  // namespace warpmax::softmax
