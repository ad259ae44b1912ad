// From S to P, and from dP to dS, for one warp's 16 rows.
#pragma once

#include "warpmax/attention/schedule/key_work.h"
#include "warpmax/attention/tile/rules.cuh"
#include "warpmax/ptx/atomic.cuh"
#include "warpmax/ptx/half.cuh"

namespace warpmax::attention {

// A lane's elements of a tile in shared memory.
template <class T, class Tile>
struct OwnElements {
  using Acc = Accumulator<T>;

  Tile& tile;
  int first_row;
  int first_column;
  int lane = fresh_lane_index();

  WARPMAX_DEVICE T* pair(int element) const {
    return tile.pair(lane, first_row, first_column, element);
  }

  WARPMAX_DEVICE void operator()(int element, Acc even, Acc odd) const {
    if constexpr (sizeof(T) == 2) {
      *reinterpret_cast<uint32_t*>(pair(element)) = ptx::pack<T>(even, odd);
    } else {
      pair(element)[0] = even;
      pair(element)[1] = odd;
    }
  }

  template <int kColumns>
  WARPMAX_DEVICE void store(const Fragment<Acc, kColumns>& values) const {
    WARPMAX_UNROLL
    for (int e = 0; e < values.kSize; e += 2) (*this)(e, values[e], values[e + 1]);
  }

  template <int kPairs>
  WARPMAX_DEVICE void store(const uint32_t (&pairs)[kPairs]) const {
    WARPMAX_UNROLL
    for (int p = 0; p < kPairs; ++p) *reinterpret_cast<uint32_t*>(pair(2 * p)) = pairs[p];
  }

  WARPMAX_DEVICE Acc operator[](int element) const {
    if constexpr (sizeof(T) == 2) {
      return ptx::unpack<T>(*reinterpret_cast<const uint32_t*>(pair(element & ~1)), element % 2);
    } else {
      return pair(element & ~1)[element % 2];
    }
  }
};

// The terms of a lane's two rows.
template <class Terms>
struct LaneTerms {
  Terms row[2];

  LaneTerms() = default;

  // `rows` are those of the lane's warp.
  WARPMAX_DEVICE LaneTerms(const Terms* rows, int lane)
      : row{rows[lane_row(lane, 0)], rows[lane_row(lane, 1)]} {}

  // From a tile's terms in global memory, which end with its sequence.
  WARPMAX_DEVICE LaneTerms(const Terms* tile, TileRows rows, int first_row, int lane) {
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int number = first_row + lane_row(lane, r);
      if (number < rows.count) row[r] = tile[number];
    }
  }
};

// Adds dS of a warp's rows, from `key` on, to the bias's gradient.
template <class Sum = float, int kKeys>
WARPMAX_DEVICE void add_bias_gradient(const BackwardArgs& args, const Work& work, int first_row,
                                      int key, const Fragment<float, kKeys>& grads) {
  const int lane = fresh_lane_index();
  const int first = key + lane_column(lane);
  WARPMAX_UNROLL
  for (int r = 0; r < 2; ++r) {
    const TileRow row = work.row(args, first_row + lane_row(lane, r));
    Sum* target = args.grad.bias.row<Sum>(row.index) + first;
    const int columns = row.exists ? work.keys.length - first : 0;
    if (sizeof(Sum) == 4 && columns >= kKeys - lane_column(lane) &&
        reinterpret_cast<uintptr_t>(target) % 8 == 0) {
      WARPMAX_UNROLL
      for (int e = 2 * r; e < grads.kSize; e += 4)
        ptx::add_to(target + column_of(e), grads[e], grads[e + 1]);
      continue;
    }
    WARPMAX_UNROLL
    for (int e = 0; e < grads.kSize; ++e) {
      if (row_of(e) == r && column_of(e) < columns) ptx::add_to(target + column_of(e), grads[e]);
    }
  }
}

struct Nothing {
  WARPMAX_DEVICE void operator()() const {}
};

// `derivatives` below are OwnElements in which those of transform_score() wait, for want of
// registers.
template <class T, int kKeys, Options kOptions, int kBiasKeys = 16>
class TileGradients {
  static constexpr bool kGeneral = (kOptions & kAnyOptions) != 0;
  using Acc = Accumulator<T>;
  using Scores = Fragment<Acc, kKeys>;
  using Terms = LaneTerms<ShortTerms<Acc>>;

 public:
  // Does all that needs no products, so that it can run while they are computed.
  WARPMAX_DEVICE TileGradients(const BackwardArgs& args, const Work& work, int first_row,
                               KeyTile tile)
      : args_(args),
        work_(work),
        first_row_(first_row),
        key_(tile.key),
        rules_(args, work, first_row, tile) {}

  // S = options(Q·Kᵀ)
  template <class Derivatives, class StagedBias = NoStagedBias>
  WARPMAX_DEVICE void find_scores(Scores& scores, const Derivatives& derivatives,
                                  const StagedBias& staged_bias = {}) const {
    rules_.apply(scores, staged_bias, derivatives);
  }

  template <int kUnrolled>
  WARPMAX_DEVICE void draw() {
    rules_.template draw<kUnrolled>();
  }

  WARPMAX_DEVICE bool drops() const { return rules_.drops(); }
  WARPMAX_DEVICE void keep(const FragmentBits<kKeys>& kept) { rules_.keep(kept); }

  // P = exp(S − lse), before dropout. For a half type, meanwhile() fills the pauses between
  // the exponentials.
  template <class Meanwhile = Nothing>
  WARPMAX_DEVICE void find_probabilities(Scores& scores, const Terms& terms,
                                         Meanwhile meanwhile = {}) const {
    if constexpr (sizeof(T) == 2) {
      float unit = args_.score_unit_log2.as<float>();
      float offset[2] = {terms.row[0].offset, terms.row[1].offset};
      if (!__all_sync(kAllLanes, terms.row[0].serves() & terms.row[1].serves())) {
        find_log_probabilities(scores);
        unit = M_LOG2E;
        offset[0] = offset[1] = 0;
      }
      meanwhile();
      WARPMAX_UNROLL
      for (int e = 0; e < Scores::kSize; ++e)
        ptx::exp2_in_place(scores[e], unit, offset[row_of(e)]);
    } else {
      find_log_probabilities(scores);
      WARPMAX_UNROLL
      for (int e = 0; e < Scores::kSize; ++e) scores[e] = Math<Acc>::exp(scores[e]);
    }
  }

  // On to the weights that the values were summed with, but for dropout's keep_scale.
  template <class ScoresOrPairs>
  WARPMAX_DEVICE void drop(ScoresOrPairs& probabilities) const {
    rules_.drop(probabilities);
  }

  // From dP to dS = P ∘ (dP − Δ), which is also the bias's gradient. A call
  // without a bias may leave a factor to BackwardArgs::dq_dk_scale.
  WARPMAX_DEVICE void find_ds(const Scores& probabilities, Scores& grads,
                              const Terms& terms) const {
    constexpr bool kOnlyDrops = (kOptions & ~kGivenDraws) == (kMask | kDropout);
    const Acc dot_scale = kGeneral || kOnlyDrops ? args_.dot_scale.as<Acc>() : 1;
    const Acc dots[2] = {terms.row[0].dot * dot_scale, terms.row[1].dot * dot_scale};
    if constexpr (kOnlyDrops) {
      rules_.for_each_draw([&](int e, bool is_kept) {
        const Acc if_dropped = probabilities[e] * -dots[row_of(e)];
        grads[e] = is_kept ? fma(probabilities[e], grads[e], if_dropped) : if_dropped;
      });
    } else {
      rules_.drop(grads);
      const Acc kept_scale = kGeneral || rules_.drops() ? args_.kept_scale.as<Acc>() : 1;
      WARPMAX_UNROLL
      for (int e = 0; e < Scores::kSize; ++e) {
        const Acc centred = fma(grads[e], kept_scale, -dots[row_of(e)]);
        grads[e] =
            sizeof(T) == 2 ? probabilities[e] * centred : weighted(probabilities[e], centred);
      }
    }
  }

  // On to the gradient of Q·Kᵀ, but for the scale. Of two warps that have the same scores, one
  // `adds_to_bias`.
  template <class Derivatives>
  WARPMAX_DEVICE void pass_through_options(Scores& grads, const Derivatives& derivatives,
                                           bool adds_to_bias = true) const {
    if constexpr (kGeneral && sizeof(T) <= 4) {
      if (adds_to_bias && args_.adds_bias_gradient && !args_.has_dbias_writer) {
        sizeof(T) == 4 && args_.grad.bias_is_fp64
            ? add_bias_gradient<double>(args_, work_, first_row_, key_, grads)
            : add_bias_gradient(args_, work_, first_row_, key_, grads);
      }
    }
    pass_through_transform(grads, derivatives);
  }

  // The same, for a caller that sees to the bias's gradient itself.
  template <class Derivatives>
  WARPMAX_DEVICE void pass_through_transform(Scores& grads, const Derivatives& derivatives) const {
    if constexpr (kGeneral || (kOptions & kTransform) != 0) {
      if (kGeneral && !args_.active().transform) return;
      WARPMAX_UNROLL
      for (int e = 0; e < Scores::kSize; ++e) grads[e] = weighted(grads[e], derivatives[e]);
    }
  }

 private:
  WARPMAX_DEVICE void find_log_probabilities(Scores& scores) const {
    const TileRows rows = args_.rows_of(work_);
    const LaneTerms terms(args_.terms_of<Acc>(rows), rows, first_row_, fresh_lane_index());
    WARPMAX_UNROLL
    for (int e = 0; e < Scores::kSize; ++e) {
      scores[e] = terms.row[row_of(e)].log_probability(
          apply_scale<true>(scores[e], args_.score_unit.as<Acc>()));
    }
  }

  const BackwardArgs& args_;
  const Work& work_;
  int first_row_;
  int key_;
  TileRules<T, kKeys, kOptions, kBiasKeys> rules_;
};

}  // namespace warpmax::attention
