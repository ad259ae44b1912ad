// From a row's sum of weights to what its weighted sum of values is multiplied by.
#pragma once

#include "warpmax/attention/plan/params.h"
#include "warpmax/score/probability.h"

namespace warpmax::attention {

// Whether a split's sums of values are divided by its sum of weights. Large values in fp32 would
// overflow otherwise.
template <class T>
inline constexpr bool kSplitsHoldMeans = sizeof(T) == 4;

template <class Acc>
struct RowResult {
  Acc factor;  // 0: the row is zeros, whatever its sum of values holds
  WeightSum<Acc> with_sink;

  template <class Index>
  WARPMAX_INLINE void write_lse(const Params& params, RowIndex<Index> row) const {
    if (!params.lse) return;
    const Acc log_sum = std::log(with_sink.sum);
    const Acc lse = with_sink.max + log_sum;
    *params.lse.row<Acc>(row) = lse;
    if (params.lse_residual)
      *params.lse_residual.row<Acc>(row) = is_hidden(lse) ? 0 : log_sum - (lse - with_sink.max);
  }
};

template <class Acc, class Index>
WARPMAX_INLINE void write_maximum(const Params& params, RowIndex<Index> row, WeightSum<Acc> keys) {
  if (!params.row_maxima) return;
  // A sum that is not positive is 0 or NaN.
  *params.row_maxima.row<Acc>(row) = keys.sum > 0    ? keys.max
                                     : keys.sum == 0 ? hidden_score<Acc>()
                                                     : keys.sum;
}

template <class Acc>
WARPMAX_INLINE RowResult<Acc> finish_row(const Params& params, int64_t head, WeightSum<Acc> keys) {
  const WeightSum<Acc> all = params.sink ? keys.with_score(params.sink_of<Acc>(head)) : keys;
  const Acc factor =
      weight_of(keys.max, all.max) * inverse_of_sum(all.sum) * params.dropout.keep_scale.as<Acc>();
  return {keys.sum == 0 ? Acc(0) : factor, all};
}

}  // namespace warpmax::attention
