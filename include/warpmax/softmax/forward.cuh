// The forward kernels: one holds a row in registers and reads it once, one streams it twice.
#pragma once

#include "warpmax/softmax/fragment.cuh"
#include "warpmax/softmax/scores.cuh"

namespace warpmax::softmax {

// Computes a fragment's scores and returns the largest of them and `max`.
template <class Traits, class Acc>
WARPMAX_DEVICE Acc compute_scores(Fragment<Traits, Scores>& fragment, const Row<Traits>& row,
                                  Acc max) {
  fragment.for_each([&](auto& scores, auto span) {
    scores.compute(row, span);
    for_each_key(scores.value, [&](int k) { max = Math<Acc>::max_or_nan(max, scores.value[k]); });
  });
  return max;
}

template <class Traits, class Acc>
WARPMAX_DEVICE Acc with_sink(const Row<Traits>& row, Acc max) {
  return row.has_sink() ? Math<Acc>::max_or_nan(max, row.sink()) : max;
}

// Replaces the scores by exp(score - max) and returns their sum.
template <class Traits, class Acc>
WARPMAX_DEVICE Acc exponentiate(Fragment<Traits, Scores>& fragment, Acc max) {
  Acc sum = 0;
  fragment.for_each([&](auto& scores, auto) {
    for_each_key(scores.value, [&](int k) {
      scores.value[k] = weight_of(scores.value[k], max);
      sum += scores.value[k];
    });
  });
  return sum;
}

// Adds the sink to a row's sum and saves the statistics if they are wanted.
template <class Traits, class Acc>
WARPMAX_DEVICE RowStats<Acc> finish_stats(const Row<Traits>& row, int rank, Acc max, Acc sum) {
  if (row.has_sink()) sum += weight_of(row.sink(), max);
  const RowStats<Acc> stats{max, inverse_of_sum(sum)};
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

template <class Traits>
__global__ __maxnreg__(Traits::kRegisters) void forward_kernel(
    const __grid_constant__ KernelArgs args) {
  using Acc = typename Traits::Acc;
  typename Traits::Group group;
  const Row<Traits> row(args, args.order.row(group.slot()));
  Fragment<Traits, Scores> fragment(row, group);

  const Acc max = with_sink(row, group.max(compute_scores(fragment, row, initial_max<Acc>())));

  // A visible NaN or +inf makes the visible keys NaN. The hidden ones must stay 0, which they
  // would not through a multiplication by 1 / NaN.
  const bool poisoned = !(max < INFINITY);
  Acc sum = NAN;
  if (poisoned) {
    fragment.for_each([&](auto& scores, auto) {
      for_each_key(scores.value, [&](int k) { scores.value[k] = is_hidden(scores.value[k]) ? 0 : NAN; });
    });
  } else {
    sum = exponentiate(fragment, max);
  }

  const RowStats<Acc> stats = finish_stats(row, group.rank(), max, group.sum(sum));
  write_probabilities(fragment, row, poisoned ? Acc(1) : stats.inverse_sum);
}

template <class Traits>
__global__ __maxnreg__(Traits::kRegisters) void streaming_forward_kernel(
    const __grid_constant__ KernelArgs args) {
  using Acc = typename Traits::Acc;
  using Tile = Fragment<Traits, Scores>;
  typename Traits::Group group;
  const Row<Traits> row(args, args.order.row(group.slot()));

  // Each thread keeps a running maximum, and a sum relative to it.
  Acc own_max = initial_max<Acc>();
  double own_sum = 0;
  for (int64_t offset = 0; offset < row.keys; offset += Tile::tile_keys(group)) {
    Tile tile(row, group, offset);
    const Acc max = compute_scores(tile, row, own_max);
    if (max != own_max) own_sum *= weight_of(own_max, max);
    own_sum += exponentiate(tile, max);
    own_max = max;
  }
  const Acc max = with_sink(row, group.max(own_max));
  const Acc sum = group.sum(static_cast<Acc>(own_sum) * weight_of(own_max, max));
  const RowStats<Acc> stats = finish_stats(row, group.rank(), max, sum);

  for (int64_t offset = 0; offset < row.keys; offset += Tile::tile_keys(group)) {
    Tile tile(row, group, offset);
    tile.for_each([&](auto& scores, auto span) {
      scores.compute(row, span);
      for_each_key(scores.value,
                   [&](int k) { scores.value[k] = probability_of(scores.value[k], stats); });
    });
    write_probabilities(tile, row, Acc(1));
  }
}

}  // namespace warpmax::softmax
