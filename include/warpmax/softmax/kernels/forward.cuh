// The forward kernels: one holds a row in registers and reads it once, one streams it twice.
#pragma once

#include "warpmax/score/logarithm.h"
#include "warpmax/softmax/rows/fragment.cuh"
#include "warpmax/softmax/rows/running_weights.cuh"
#include "warpmax/softmax/rows/scores.cuh"

namespace warpmax::softmax {

// Replaces the scores by exp(score - max) and returns their sum.
template <class Traits, class Acc>
WARPMAX_DEVICE Acc exponentiate(Fragment<Traits, Scores>& fragment, Acc max) {
  Acc sum = 0;
  fragment.for_each([&](auto& scores, auto) {
    for_each_key(scores.value,
                 [&](int k) { sum += scores.value[k] = weight_of(scores.value[k], max); });
  });
  return sum;
}

// Adds the sink to a row's weights and saves the statistics if they are wanted.
template <class Traits, class Acc>
WARPMAX_DEVICE RowStats<Acc> finish_stats(const Row<Traits>& row, int rank,
                                          WeightSum<Acc> weights) {
  if (row.has_sink()) weights = weights.with_score(row.sink());
  const RowStats<Acc> stats{weights.max, inverse_of_sum(weights.sum)};
  if (row.params.stats && rank == 0 && !row.idle()) {
    *row.params.stats.template row<RowStats<Acc>>(row.index) = stats;
  }
  return stats;
}

// Writes value * factor, through dropout.
template <class Traits, class Acc>
WARPMAX_DEVICE void write_probabilities(Fragment<Traits, Scores>& fragment, const Row<Traits>& row,
                                        Acc factor) {
  const auto write = [&](auto normalise) {
    fragment.for_each([&](auto& scores, auto span) {
      normalise(scores.value, span);
      store(row.result, span, scores.value);
    });
  };
  if (!row.has_dropout()) {
    write([&](auto& value, auto) { for_each_key(value, [&](int k) { value[k] *= factor; }); });
    return;
  }
  const Dropout& dropout = row.params.dropout;
  factor *= dropout.keep_scale.as<Acc>();
  const auto draws_of = row.dropout_draws();
  write([&](auto& value, auto span) {
    if (!span.shows()) return;
    const auto draws = draws_of(span);
    for_each_key(value, [&](int k) { value[k] *= draws.keeps(k, dropout) ? factor : 0; });
  });
}

template <class Traits, class Acc>
WARPMAX_DEVICE void write_logarithms(Fragment<Traits, Scores>& fragment, const Row<Traits>& row,
                                     WeightSum<Acc> weights) {
  const Acc log_sum = log(weights.sum);
  fragment.for_each([&](auto& scores, auto span) {
    for_each_key(scores.value, [&](int k) {
      scores.value[k] = log_probability_of(scores.value[k], weights.max, log_sum);
    });
    store(row.result, span, scores.value);
  });
}

// A visible NaN or +inf makes the row's visible keys NaN, and leaves the hidden ones 0. Weights do
// not tell them apart, so the scores are computed again, a key at a time.
template <class Traits>
WARPMAX_DEVICE void write_nan_row(const KernelArgs& args, const typename Traits::Group& group) {
  // Derived anew, so that ordinary rows keep no registers for this.
  const Row<Traits> row(args, args.order.row(group.slot() + ptx::unknown_zero()));
  const Share<Traits> share(row, group);
  using OneKey = Span<1, false, typename Traits::Index>;
  WARPMAX_NO_UNROLL
  for (int number = 0; number < share.kKeys; ++number) {
    OnePart<Traits, Scores, OneKey> one(row, row.template span_at<OneKey>(share.key(row, number)));
    one.part.compute(row, one.span);
    store(row.result, one.span, {is_hidden(one.part.value[0]) ? 0.0F : NAN});
  }
}

template <class Traits>
__global__ __maxnreg__(Traits::kRegisters) void forward_kernel(
    const __grid_constant__ KernelArgs args) {
  using Acc = typename Traits::Acc;
  typename Traits::Group group(args.row_lanes);
  const Row<Traits> row(args, args.order.row(group.slot()));
  if (leave_if_hidden(row, group)) return;

  // y = exp(s − m) / l. Each warp works relative to its own maximum, so the row needs only one
  // exchange.
  Fragment<Traits, Scores> fragment(row, {row, group});
  compute_scores(row, fragment);
  const Acc max = lane_max<group.kLanes>(largest_score(fragment, initial_max<Acc>()));
  if (Traits::kLogarithm && row.takes_logarithm()) {  // y = s − m − log l
    const Acc sum = lane_sum<group.kLanes>(sum_of_weights(fragment, max));
    return write_logarithms(fragment, row, group.total({max, sum}));
  }
  const Acc sum = lane_sum<group.kLanes>(exponentiate(fragment, max));
  const RowStats<Acc> stats = finish_stats(row, group.rank(), group.total({max, sum}));

  if (__builtin_expect(isnan(stats.inverse_sum), false)) return write_nan_row<Traits>(args, group);
  write_probabilities(fragment, row, weight_of(max, stats.max) * stats.inverse_sum);
}

template <class Traits>
__global__ __maxnreg__(Traits::kRegisters) void streaming_forward_kernel(
    const __grid_constant__ KernelArgs args) {
  using Acc = typename Traits::Acc;
  typename Traits::Group group(/*row_lanes=*/0);
  const Row<Traits> row(args, args.order.row(group.slot()));

  // Each thread keeps a running maximum, and a sum relative to it.
  RunningWeights<Acc> own;
  const int64_t tile_keys = Share<Traits>::tile_keys(group);
  int64_t offset = 0;
  for (; offset < row.keys; offset += tile_keys) {
    Fragment<Traits, Scores> tile(row, {row, group, offset});
    compute_scores(row, tile);
    const Acc max = largest_score(tile, own.max());
    own.add({max, sum_of_weights(tile, max)});
  }
  const WeightSum<Acc> weights = group.total(lane_sum<group.kLanes>(own.total()));
  const RowStats<Acc> stats = finish_stats(row, group.rank(), weights);

  // Last tile first, since that is what L2 still holds.
  while ((offset -= tile_keys) >= 0) {
    Fragment<Traits, Scores> tile(row, {row, group, offset});
    compute_scores(row, tile);
    if (Traits::kLogarithm && row.takes_logarithm()) {
      write_logarithms(tile, row, weights);
      continue;
    }
    tile.for_each([&](auto& scores, auto) {
      for_each_key(scores.value,
                   [&](int k) { scores.value[k] = probability_of(scores.value[k], stats); });
    });
    write_probabilities(tile, row, Acc(1));
  }
}

}  // namespace warpmax::softmax
