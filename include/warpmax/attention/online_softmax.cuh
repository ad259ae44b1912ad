// The running maximum and sum of a lane's two rows.
#pragma once

#include "warpmax/attention/kernel_args.h"
#include "warpmax/attention/warp.cuh"

namespace warpmax::attention {

// What the sums of values so far must be multiplied by.
template <class Acc>
struct Rescale {
  bool needed = false;  // the same in all lanes
  Acc factor[2] = {1, 1};

  template <int kColumns>
  WARPMAX_DEVICE void apply(Fragment<Acc, kColumns>& values) const {
    if (!needed) return;
    WARPMAX_UNROLL
    for (int e = 0; e < values.kSize; ++e) values[e] *= factor[row_of(e)];
  }
};

template <class T>
class OnlineSoftmax {
  using Acc = Accumulator<T>;
  static constexpr bool kHalf = sizeof(T) == 2;

 public:
  // Turns a tile's scores into weights. For half types, a row's maximum is only a reference point:
  // it is updated when a score passes it by the headroom, so most tiles need no rescaling and no
  // exchange between lanes.
  template <int kKeys>
  WARPMAX_DEVICE Rescale<Acc> add(const KernelArgs& args, Fragment<Acc, kKeys>& scores) {
    const Acc unit = args.score_unit_log2.as<Acc>();
    const Acc headroom = kHalf ? args.headroom : 0;
    Acc largest[2];
    Acc offset[2];
    bool unusual = false;
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) {
      largest[r] = largest_in_row(scores, r);
      offset[r] = -max_[r] * unit;
      unusual |= largest[r] > max_[r] + headroom || !can_fuse(offset[r]);
    }

    Rescale<Acc> rescale;
    if (__any_sync(kAllLanes, unusual)) {
      rescale.needed = true;
      WARPMAX_UNROLL
      for (int r = 0; r < 2; ++r) {
        largest[r] = quad_max(largest[r]);
        const Acc max = largest[r] > max_[r] + headroom ? largest[r] : max_[r];
        rescale.factor[r] = exp2((max_[r] - max) * unit);
        sum_[r] *= rescale.factor[r];
        max_[r] = max;
        offset[r] = -max * unit;
      }
      if (__any_sync(kAllLanes, !can_fuse(offset[0]) || !can_fuse(offset[1]))) {
        subtract_huge_maxima(scores, offset);
      }
    }

    Acc sums[2][2] = {{sum_[0], 0}, {sum_[1], 0}};
    WARPMAX_UNROLL
    for (int e = 0; e < scores.kSize; ++e) {
      scores[e] = exp2(fma(scores[e], unit, offset[row_of(e)]));
      sums[row_of(e)][e % 2] += scores[e];
    }
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) sum_[r] = sums[r][0] + sums[r][1];
    return rescale;
  }

  // Depends on every weight so far, and is not negative.
  WARPMAX_DEVICE Acc checksum() const { return sum_[0] + sum_[1]; }

  // The whole quad calls this.
  WARPMAX_DEVICE WeightSum<Acc> total(const KernelArgs& args, int r) const {
    const Acc sum = quad_sum(sum_[r]);
    return {sum == 0 ? initial_max<Acc>() : max_[r] * args.score_unit.as<Acc>(), sum};
  }

 private:
  static WARPMAX_DEVICE float exp2(float x) { return ptx::exp2(x); }
  static WARPMAX_DEVICE double exp2(double x) { return ::exp2(x); }

  // score * unit + offset is one instruction, but the offset is rounded, which a huge one shows.
  static WARPMAX_DEVICE bool can_fuse(Acc offset) { return kHalf && Math<Acc>::abs(offset) < 1024; }

  template <class Scores>
  static WARPMAX_DEVICE Acc largest_in_row(const Scores& scores, int r) {
    Acc even = scores[2 * r];
    Acc odd = scores[2 * r + 1];
    WARPMAX_UNROLL
    for (int e = 4 + 2 * r; e < Scores::kSize; e += 4) {
      even = Math<Acc>::max(even, scores[e]);
      odd = Math<Acc>::max(odd, scores[e + 1]);
    }
    return Math<Acc>::max(even, odd);
  }

  template <class Scores>
  WARPMAX_DEVICE void subtract_huge_maxima(Scores& scores, Acc (&offset)[2]) const {
    Acc subtracted[2] = {};
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (can_fuse(offset[r])) continue;
      subtracted[r] = max_[r];
      offset[r] = 0;
    }
    WARPMAX_UNROLL
    for (int e = 0; e < Scores::kSize; ++e) scores[e] -= subtracted[row_of(e)];
  }

  Acc max_[2] = {initial_max<Acc>(), initial_max<Acc>()};
  Acc sum_[2] = {};  // of this lane's weights only
};

}  // namespace warpmax::attention
