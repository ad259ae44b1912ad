// Adds attention over some keys to attention over others, as the ranks of a split sequence do.
#pragma once

#include "warpmax/core/dtype.h"
#include "warpmax/core/view.h"
#include "warpmax/score/probability.h"

namespace warpmax::attention {

struct Merge {
  int64_t size[kAxes] = {};  // batch, head, query and feature
  DType type = DType::kFloat32;

  // So far. A row's log-sum-exp is peak + log(total), so that huge scores lose nothing.
  View sums;   // Acc, with adjacent features
  View peak;   // double
  View total;  // double
  // The new part.
  View out;
  View lse;       // double
  View residual;  // Acc

  template <class Acc>
  struct Row {
    double peak;
    double total;
    Acc old_share;
    Acc new_share;

    WARPMAX_INLINE Acc merged(Acc sum, Acc out) const { return sum * old_share + out * new_share; }
  };

  WARPMAX_INLINE constexpr int64_t rows() const {
    return size[kBatch] * size[kHead] * size[kQuery];
  }

  // Heads are fastest, as in memory.
  WARPMAX_INLINE constexpr RowIndex<int64_t> index(int64_t number) const {
    const int64_t token = number / size[kHead];
    return {token / size[kQuery], number % size[kHead], token % size[kQuery]};
  }

  template <class Acc>
  WARPMAX_INLINE Row<Acc> read(RowIndex<int64_t> at) const {
    const double old_peak = *peak.row<double>(at);
    const double part = *lse.row<double>(at);
    const double new_peak = Math<double>::max(old_peak, part);
    // Finite, so that a row with nothing visible gets weights of 0 and not NaN.
    const double base = Math<double>::max(new_peak, initial_max<double>());
    const double old_weight = *total.row<double>(at) * weight_of(old_peak, base);
    const double new_weight = std::exp(part - base + *residual.row<Acc>(at));
    const double inverse = inverse_of_sum(old_weight + new_weight);
    return {new_peak, old_weight + new_weight, static_cast<Acc>(old_weight * inverse),
            static_cast<Acc>(new_weight * inverse)};
  }

  template <class Acc>
  WARPMAX_INLINE void write(RowIndex<int64_t> at, const Row<Acc>& row) const {
    *peak.row<double>(at) = row.peak;
    *total.row<double>(at) = row.total;
  }
};

}  // namespace warpmax::attention
