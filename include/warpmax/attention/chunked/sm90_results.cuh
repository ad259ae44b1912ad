// The end of a chunk on Hopper. Its sums are folded into those of the item's earlier chunks, which
// are parked in shared memory or the workspace. An item that has all of its rows' keys writes their
// results itself, with the arithmetic of finish_kernel().
#pragma once

#include "warpmax/attention/chunked/fold.cuh"
#include "warpmax/attention/sm90/forward/results.cuh"

namespace warpmax::attention::sm90 {

template <class Traits>
class Results<Chunked<Traits>> {
  using Shared = Pipeline<Chunked<Traits>>;
  using End = Ending<Chunked<Traits>>;
  using Sums = Fragment<float, Traits::kValueSize>;

 public:
  struct Factors {
    chunked::Fold folds[2];
    RowFactors<float> final;
  };

  template <class Softmax>
  WARPMAX_DEVICE Factors finish(const End& at, const Softmax& softmax) {
    Factors factors;
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) {
      factors.folds[r] = {parked_totals_[r], softmax.total(at.args, r)};
      parked_totals_[r] = at.ends_item ? WeightSum<float>{} : factors.folds[r].total();
    }
    if (!at.ends_item) return factors;

    const OwnRow row(at.args, at.work, at.first_row());
    const WeightSum<float> total = row.of(factors.folds[0].total(), factors.folds[1].total());
    if (uniform(at.work.split) == kOnlySplit) {
      factors.final = row.finish(at.args, at.work, total);
    } else if (row.writes) {
      at.args.split_sums[partial_row(at.args, at.work.queries, row.index, at.work.split)] = total;
    }
    return factors;
  }

  WARPMAX_DEVICE void store(const End& at, Sums& out, const Factors& factors) {
    // Around a branch the largest size would spill, so with nothing parked it folds in zeros.
    if (has_parked_ || !Shared::kHoldsParkedSums) fold_parked(at, out, factors);
    has_parked_ = !at.ends_item;
    if (has_parked_) return park(at, out);
    if (uniform(at.work.split) != kOnlySplit)
      return chunked::store_partial(at.args, at.work, at.first_row(), out);
    if (at.args.batch_invariant) {
      WARPMAX_UNROLL
      for (int e = 0; e < out.kSize; ++e) out[e] = chunked::without_negative_zero(out[e]);
    }
    __syncwarp();  // the parked sums have been read, where the rows now pass through
    at.store_staged(out, factors.final);
  }

 private:
  // Where a lane parks four sums from `element` on. No other thread touches them.
  static WARPMAX_DEVICE float4& parked(const End& at, int lane, int element) {
    if constexpr (!Shared::kHoldsParkedSums) {
      const uint32_t warp = blockIdx.x * Shared::kConsumerWarps + at.warp;
      float4* own =
          reinterpret_cast<float4*>(at.args.parked_sums) + (warp * Sums::kSize / 4 * kLanes + lane);
      return own[element / 4 * kLanes];
    }
    // A warp's first ones lie in its own `rows`.
    using Rows = typename Shared::Rows;
    constexpr int kElements = sizeof(Rows) / sizeof(float) / kLanes;
    Rows* rows = element < kElements ? at.shared.rows
                                     : reinterpret_cast<Rows*>(at.shared.annex()) +
                                           (element / kElements - 1) * Shared::kConsumerWarps;
    return reinterpret_cast<float4*>(rows + at.warp)[element % kElements / 4 * kLanes + lane];
  }

  static WARPMAX_DEVICE void park(const End& at, const Sums& out) {
    const int lane = fresh_lane_index();
    WARPMAX_UNROLL
    for (int e = 0; e < out.kSize; e += 4)
      parked(at, lane, e) = {out[e], out[e + 1], out[e + 2], out[e + 3]};
  }

  WARPMAX_DEVICE void fold_parked(const End& at, Sums& out, const Factors& factors) const {
    const int lane = fresh_lane_index();
    WARPMAX_UNROLL
    for (int e = 0; e < out.kSize; e += 4) {
      const float4& place = parked(at, lane, e);
      const float4 four = Shared::kHoldsParkedSums ? place : ptx::load_or_zero(has_parked_, &place);
      const float so_far[] = {four.x, four.y, four.z, four.w};
      WARPMAX_UNROLL
      for (int n = 0; n < 4; ++n)
        out[e + n] = factors.folds[row_of(e + n)].add(so_far[n], out[e + n]);
    }
  }

  WeightSum<float> parked_totals_[2];
  bool has_parked_ = false;
};

}  // namespace warpmax::attention::sm90
