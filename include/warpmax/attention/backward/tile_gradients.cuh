// From products to probabilities, and on to the scores' gradient, for one warp's 16 rows.
#pragma once

#include "warpmax/attention/backward/work.h"
#include "warpmax/attention/tile_rules.cuh"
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

  WARPMAX_DEVICE Acc operator[](int element) const {
    if constexpr (sizeof(T) == 2) {
      return ptx::unpack<T>(*reinterpret_cast<const uint32_t*>(pair(element & ~1)), element % 2);
    } else {
      return *pair(element);
    }
  }
};

// `slopes` below are OwnElements in which a softcap's derivative waits, for want of registers.
template <class T, int kKeys, bool kGeneral>
class TileGradients {
  using Acc = Accumulator<T>;
  using Scores = Fragment<Acc, kKeys>;

 public:
  // Does all that needs no products, so that it can run while they are computed.
  WARPMAX_DEVICE TileGradients(const BackwardArgs& args, const Work& work, uint32_t slot,
                               int first_row, KeyTile tile)
      : args_(args),
        work_(work),
        first_row_(first_row),
        key_(tile.key),
        terms_{args.terms_of<Acc>(slot)[first_row + lane_row(fresh_lane_index(), 0)],
               args.terms_of<Acc>(slot)[first_row + lane_row(fresh_lane_index(), 1)]},
        rules_(args, work, first_row, tile) {}

  // From q * k to scores.
  template <class Slopes, class StagedBias = NoStagedBias>
  WARPMAX_DEVICE void find_scores(Scores& scores, const Slopes& slopes,
                                  const StagedBias& staged_bias = {}) const {
    rules_.apply(scores, staged_bias, slopes);
  }

  // On to the probabilities before dropout.
  WARPMAX_DEVICE void find_probabilities(Scores& scores) const {
    if constexpr (sizeof(T) == 2) {
      const float offset[2] = {fused_offset(0), fused_offset(1)};
      if (__all_sync(kAllLanes, can_fuse(0) & can_fuse(1))) {
        WARPMAX_UNROLL
        for (int e = 0; e < Scores::kSize; ++e) {
          scores[e] =
              ptx::exp2(fmaf(scores[e], args_.score_unit_log2.as<float>(), offset[row_of(e)]));
        }
        return;
      }
    }
    WARPMAX_UNROLL
    for (int e = 0; e < Scores::kSize; ++e) {
      scores[e] =
          terms_[row_of(e)].probability(apply_scale<true>(scores[e], args_.score_unit.as<Acc>()));
    }
  }

  // The weights that the values were summed with, but for dropout's keep_scale.
  template <class Elements>
  WARPMAX_DEVICE void store_kept(Scores probabilities, const Elements& target) const {
    if (!rules_.drops()) return target.store(probabilities);
    rules_.drop(probabilities);
    target.store(probabilities);
  }

  // From grad_out * v to the gradient of the finished scores, which is also the bias's.
  WARPMAX_DEVICE void find_score_gradients(const Scores& probabilities, Scores& grads) const {
    rules_.drop(grads);
    const Acc keep_scale = kGeneral ? args_.dropout.keep_scale.as<Acc>() : 1;
    WARPMAX_UNROLL
    for (int e = 0; e < Scores::kSize; ++e) {
      const Acc centred = fma(grads[e], keep_scale, -terms_[row_of(e)].dot);
      grads[e] = sizeof(T) == 2 ? probabilities[e] * centred : weighted(probabilities[e], centred);
    }
  }

  // On to the gradient of q * k, but for the scale.
  template <class Slopes>
  WARPMAX_DEVICE void pass_through_options(Scores& grads, const Slopes& slopes) const {
    if constexpr (kGeneral) {
      if constexpr (sizeof(T) == 2) {
        if (args_.adds_bias_gradient) add_bias_gradient(grads);
      }
      if (args_.softcap.as<Acc>() == 0) return;
      WARPMAX_UNROLL
      for (int e = 0; e < Scores::kSize; ++e) grads[e] = weighted(grads[e], slopes[e]);
    }
  }

 private:
  WARPMAX_DEVICE float fused_offset(int r) const {
    return (terms_[r].lse + terms_[r].residual) * -static_cast<float>(M_LOG2E);
  }

  // As in OnlineSoftmax.
  WARPMAX_DEVICE bool can_fuse(int r) const {
    return fabsf(terms_[r].lse) < 700 || terms_[r].lse == INFINITY;
  }

  WARPMAX_DEVICE void add_bias_gradient(const Scores& grads) const {
    const int lane = fresh_lane_index();
    const int first = key_ + lane_column(lane);
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) {
      const TileRow row = work_.row(args_, first_row_ + lane_row(lane, r));
      float* target = args_.grad.bias.row<float>(row.index) + first;
      const int columns = row.exists ? work_.keys.length - first : 0;
      if (columns >= kKeys - lane_column(lane) && reinterpret_cast<uintptr_t>(target) % 8 == 0) {
        WARPMAX_UNROLL
        for (int e = 2 * r; e < Scores::kSize; e += 4)
          ptx::add_to(target + column_of(e), grads[e], grads[e + 1]);
        continue;
      }
      WARPMAX_UNROLL
      for (int e = 0; e < Scores::kSize; ++e) {
        if (row_of(e) == r && column_of(e) < columns) ptx::add_to(target + column_of(e), grads[e]);
      }
    }
  }

  const BackwardArgs& args_;
  const Work& work_;
  int first_row_;
  int key_;
  RowTerms<Acc> terms_[2];
  TileRules<T, kKeys, kGeneral ? Options::kAny : Options::kNone, 16> rules_;
};

}  // namespace warpmax::attention
