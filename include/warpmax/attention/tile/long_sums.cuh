// Keeps the sums of a fragment exact over any number of steps. A half type needs nothing for that.
#pragma once

#include "warpmax/attention/tile/online_softmax.cuh"

namespace warpmax::attention {

// A step adds kStepTerms to each of the sums, of which kParts fragments are in registers.
template <class T, int kColumns, int kParts, int kStepTerms>
class LongSums {
  using Sums = Fragment<float, kColumns>[kParts];

 public:
  struct Memory {};

  WARPMAX_DEVICE explicit LongSums(Memory&) {}

  WARPMAX_DEVICE void rescale(const RowFactors<float>& factors, Sums& sums, int part) {
    factors.apply(sums[part]);
  }

  WARPMAX_DEVICE void end_step(Sums&) {}
  WARPMAX_DEVICE void finish(Sums&, int, RowFactors<float>&) {}
  WARPMAX_DEVICE void finish(Sums&, int) {}
};

// In fp32, small terms would vanish beside a large one. So every few steps the registers are added
// to fp64 sums in the thread's local memory.
template <int kColumns, int kParts, int kStepTerms>
class LongSums<float, kColumns, kParts, kStepTerms> {
  using Sums = Fragment<float, kColumns>[kParts];
  static constexpr int kSize = kColumns / 2;
  static constexpr int kStepsInRegisters = 256 / kStepTerms;

 public:
  // Apart from the rest, which then stays in registers.
  struct Memory {
    double sum[kParts][kSize];
  };

  WARPMAX_DEVICE explicit LongSums(Memory& memory) : memory_(ptx::opaque_local(&memory)) {}

  WARPMAX_DEVICE void rescale(const RowFactors<double>& factors, Sums& sums, int part) {
    RowFactors<float> rounded;
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) {
      pending_[part].factor[r] *= factors.factor[r];
      rounded.factor[r] = static_cast<float>(factors.factor[r]);
    }
    rounded.apply(sums[part]);
  }

  // The last step needs none.
  WARPMAX_DEVICE void end_step(Sums& sums) {
    if (++steps_ % kStepsInRegisters != 0) return;
    WARPMAX_UNROLL
    for (int p = 0; p < kParts; ++p) {
      WARPMAX_UNROLL
      for (int e = 0; e < kSize; ++e)
        memory_->sum[p][e] = total(sums, p, e, steps_ > kStepsInRegisters);
      sums[p].clear();
      pending_[p] = {};
    }
  }

  // Afterwards sums * final is the whole result. Only that has to fit fp32.
  WARPMAX_DEVICE void finish(Sums& sums, int part, RowFactors<float>& final) {
    if (steps_ < kStepsInRegisters) return;
    WARPMAX_UNROLL
    for (int e = 0; e < kSize; ++e)
      sums[part][e] = static_cast<float>(total(sums, part, e, true) * final.factor[row_of(e)]);
    for (float& factor : final.factor) factor = factor == 0 ? 0 : 1;
  }

  WARPMAX_DEVICE void finish(Sums& sums, int part) {
    RowFactors<float> ones;
    finish(sums, part, ones);
  }

 private:
  WARPMAX_DEVICE double total(const Sums& sums, int part, int e, bool has_earlier) const {
    const double earlier = has_earlier ? memory_->sum[part][e] : 0;
    return fma(earlier, pending_[part].factor[row_of(e)], double{sums[part][e]});
  }

  Memory* memory_;
  RowFactors<double> pending_[kParts];  // what those in memory are still to be multiplied by
  uint32_t steps_ = 0;
};

}  // namespace warpmax::attention
