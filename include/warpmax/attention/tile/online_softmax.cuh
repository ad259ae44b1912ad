// The running maximum and sum of a lane's two rows.
#pragma once

#include "warpmax/attention/plan/kernel_args.h"
#include "warpmax/mma/warp.cuh"
#include "warpmax/ptx/memory.cuh"

namespace warpmax::attention {

// What the sums of values of a lane's two rows are multiplied by.
template <class Acc>
struct RowFactors {
  Acc factor[2] = {1, 1};

  template <int kColumns>
  WARPMAX_DEVICE void apply(Fragment<Acc, kColumns>& values) const {
    WARPMAX_UNROLL
    for (int e = 0; e < values.kSize; ++e) values[e] *= factor[row_of(e)];
  }
};

// A base, as nvcc lays out arrays wrongly whose elements have a [[no_unique_address]] member.
struct TrackedScores {
  int largest_bits[2] = {};  // of this lane's positive scores
  bool has_limits = false;   // both are max + headroom, positive, and not huge
};
struct UntrackedScores {};

// kTracksLargest keeps each row's largest score apart from its maximum; see tracks_largest().
template <class T, bool kTracksLargest = false>
class OnlineSoftmax : std::conditional_t<kTracksLargest, TrackedScores, UntrackedScores> {
  using Acc = Accumulator<T>;
  static constexpr bool kHalf = sizeof(T) == 2;
  // Of what runs along a whole row. In fp32, a long row's roundings would pass fp32's own bound.
  using Sum = std::conditional_t<kHalf, float, double>;

 public:
  // For half types, a row's maximum is only a reference point: it is updated when a score passes it
  // by the headroom, so most tiles need no rescaling and no exchange between lanes.
  // Otherwise the whole warp calls rescale(RowFactors). kSeldomGrows puts a cheaper test first, and
  // needs kTracksLargest.
  template <bool kSeldomGrows = false, int kKeys, class Rescale>
  WARPMAX_DEVICE void update_maxima(const KernelArgs& args, Fragment<Acc, kKeys>& scores,
                                    Rescale rescale) {
    if constexpr (kSeldomGrows) {
      const bool passes = passes_limit(args, scores, 0) | passes_limit(args, scores, 1);
      if (!__any_sync(kAllLanes, passes | !this->has_limits)) return;
    }
    const Acc unit = args.score_unit_log2.as<Acc>();
    Acc largest[2];
    bool unusual = false;
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) {
      largest[r] = largest_in_row(scores, r);
      if constexpr (kTracksLargest)
        this->largest_bits[r] = max(this->largest_bits[r], __float_as_int(largest[r]));
      unusual |= (largest[r] > limit(args, max_[r])) | !can_fuse(max_[r], unit);
    }
    if (!__any_sync(kAllLanes, unusual)) return;

    RowFactors<Sum> factors;
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) {
      largest[r] = quad_max(largest[r]);
      const Acc max = largest[r] > limit(args, max_[r]) ? largest[r] : max_[r];
      factors.factor[r] = exp2((Sum{max_[r]} - max) * args.score_unit_log2.as<Sum>());
      sum_[r] *= factors.factor[r];
      max_[r] = max;
    }
    if constexpr (kTracksLargest) {
      const auto is_usual = [&](Acc max) { return can_fuse(max, unit) & (limit(args, max) > 0); };
      this->has_limits = is_usual(max_[0]) & is_usual(max_[1]);
    }
    if (__any_sync(kAllLanes, !can_fuse(max_[0], unit) | !can_fuse(max_[1], unit))) {
      subtract_huge_maxima(scores, unit);
    }
    rescale(factors);
  }

  // Then turns the scores into weights.
  template <int kKeys>
  WARPMAX_DEVICE void add_weights(const KernelArgs& args, Fragment<Acc, kKeys>& scores) {
    const Acc unit = args.score_unit_log2.as<Acc>();
    Acc offset[2];
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) {
      if constexpr (kHalf) ptx::opaque(max_[r]);  // or this is copied into each branch above
      offset[r] = can_fuse(max_[r], unit) ? -max_[r] * unit : 0;
    }
    // Summed apart from the other tiles, or each small weight would vanish beside a large one.
    // These are zeros. Given literal ones, ptxas starts the exponentials late.
    Acc of_tile[2] = {offset[0] * 0, offset[1] * 0};
    WARPMAX_UNROLL
    for (int e = 0; e < scores.kSize; ++e) {
      scores[e] = exp2(fma(scores[e], unit, offset[row_of(e)]));
      of_tile[row_of(e)] += scores[e];
    }
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) sum_[r] += of_tile[r];
  }

  struct Merged {
    RowFactors<Sum> own;
    RowFactors<Sum> other;
  };

  // Takes in the same rows' weights of other keys, once both have seen all of theirs.
  WARPMAX_DEVICE Merged merge(const KernelArgs& args, const OnlineSoftmax& other) {
    Merged factors;
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) {
      const Acc max = Math<Acc>::max(max_[r], other.max_[r]);
      const auto unit = args.score_unit_log2.as<Sum>();
      factors.own.factor[r] = exp2((Sum{max_[r]} - max) * unit);
      factors.other.factor[r] = exp2((Sum{other.max_[r]} - max) * unit);
      sum_[r] = sum_[r] * factors.own.factor[r] + other.sum_[r] * factors.other.factor[r];
      max_[r] = max;
    }
    return factors;
  }

  // Depends on every weight so far, and is not negative.
  WARPMAX_DEVICE Acc checksum() const { return sum_[0] + sum_[1]; }

  // The whole quad calls this.
  WARPMAX_DEVICE WeightSum<Acc> total(const KernelArgs& args, int r) const {
    const auto sum = static_cast<Acc>(quad_sum(sum_[r]));
    return {sum == 0 ? initial_max<Acc>() : max_[r] * args.score_unit.as<Acc>(), sum};
  }

  // The row's largest score, in a call that asks for those. The whole quad calls this.
  WARPMAX_DEVICE Acc largest(const KernelArgs& args, int r) const requires kTracksLargest {
    const float positive = quad_max(__int_as_float(this->largest_bits[r]));
    return (max_[r] > 0 ? positive : max_[r]) * args.score_unit.as<Acc>();
  }

 private:
  // What a score must pass to become the maximum. Only positive scores are tracked, so a call that
  // asks for the largest gives other maxima no headroom.
  static WARPMAX_DEVICE Acc limit(const KernelArgs& args, Acc max) {
    if constexpr (kTracksLargest) return max > args.headroom_above ? max + args.headroom : max;
    return kHalf ? max + args.headroom : max;
  }

  static WARPMAX_DEVICE float exp2(float x) { return ptx::exp2(x); }
  static WARPMAX_DEVICE double exp2(double x) { return ::exp2(x); }

  // score * unit + offset is one instruction, but the offset is rounded, which a huge one shows.
  static WARPMAX_DEVICE bool can_fuse(Acc max, Acc unit) {
    return kHalf && Math<Acc>::abs(max * unit) < 1024;
  }

  // Against a positive limit floats compare as their bits do, and Hopper takes the largest of three
  // integers at once.
  template <class Scores>
  WARPMAX_DEVICE bool passes_limit(const KernelArgs& args, const Scores& scores, int r) {
    int largest[2] = {__float_as_int(scores[2 * r]), __float_as_int(scores[2 * r + 1])};
    WARPMAX_UNROLL
    for (int e = 4 + 2 * r; e < Scores::kSize; e += 4) {
      int& chain = largest[e / 4 % 2];
      chain = __vimax3_s32(chain, __float_as_int(scores[e]), __float_as_int(scores[e + 1]));
    }
    this->largest_bits[r] = __vimax3_s32(this->largest_bits[r], largest[0], largest[1]);
    return this->largest_bits[r] > __float_as_int(max_[r] + args.headroom);
  }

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
  WARPMAX_DEVICE void subtract_huge_maxima(Scores& scores, Acc unit) const {
    const Acc subtracted[2] = {can_fuse(max_[0], unit) ? 0 : max_[0],
                               can_fuse(max_[1], unit) ? 0 : max_[1]};
    WARPMAX_UNROLL
    for (int e = 0; e < Scores::kSize; ++e) scores[e] -= subtracted[row_of(e)];
  }

  Acc max_[2] = {initial_max<Acc>(), initial_max<Acc>()};
  Sum sum_[2] = {};  // of this lane's weights only
};

}  // namespace warpmax::attention
