// Into how many splits the long items of a call are cut, so that its work fills the GPU. Costs are
// in steps of the kernel concerned.
#pragma once

#include "warpmax/core/integers.h"

namespace warpmax::attention {

inline constexpr int kMaxSplits = 128;

// A call's items before they are split.
struct Workload {
  int64_t items;
  int64_t longest;  // steps of an item
  double mean;
  int64_t resident_blocks;
  bool ragged = false;  // then shorter items have fewer splits

  constexpr bool is_even() const { return mean >= 0.9 * static_cast<double>(longest); }
};

// Going by a few tiles, spread over a sequence. `steps` takes a tile's first token.
template <class Steps>
constexpr double mean_steps(int64_t tokens, int64_t tile_tokens, Steps steps) {
  constexpr int kSamples = 8;
  int64_t sum = 0;
  for (int sample = 0; sample < kSamples; ++sample)
    sum += steps(tokens * (2 * sample + 1) / (2 * kSamples) / tile_tokens * tile_tokens);
  return static_cast<double>(sum) / kSamples;
}

struct SplitCosts {
  double item;     // to start and to end one
  double partial;  // more for one that is a split, to write its sums and to read them again
  double combine;  // to launch the kernel that does so
  int most_items;  // for each resident block, which bounds the workspace
};

inline constexpr SplitCosts kForwardSplitCosts{2, 0, 1.5, 4};
inline constexpr SplitCosts kBackwardSplitCosts{1.5, 3.5, 2, 8};

constexpr double estimate_steps(const Workload& load, const SplitCosts& costs, int64_t splits) {
  const auto steps = static_cast<double>(ceil_div(load.longest, splits));
  const double ends = costs.item + (splits > 1 ? costs.partial : 0);
  const double combine = splits > 1 ? costs.combine : 0;
  if (load.is_even()) {
    const auto waves = static_cast<double>(ceil_div(load.items * splits, load.resident_blocks));
    return waves * (steps + ends) + combine;
  }
  const double own_splits =
      load.ragged && splits > 1 ? load.mean / steps + 0.5 : static_cast<double>(splits);
  // How far apart the blocks end: little, if the shortest items come last.
  const double tail = steps / (load.ragged ? 3 : 8);
  const double per_block =
      static_cast<double>(load.items) / static_cast<double>(load.resident_blocks);
  return larger(1.1 * steps + ends, per_block * (load.mean + own_splits * ends) + tail) + combine;
}

// The most steps that a split is to have: `load.longest` if splitting would gain little.
constexpr int64_t choose_split_steps(const Workload& load, const SplitCosts& costs,
                                     int64_t most_splits) {
  int64_t best = 1;
  double best_cost = 0.9 * estimate_steps(load, costs, 1);
  const int64_t most = smaller<int64_t>(smaller(most_splits, load.longest), kMaxSplits);
  for (int64_t splits = 2; splits <= most; splits += load.is_even() ? 1 : splits) {
    if (load.is_even()) {  // of the counts that take as many waves, the largest is the best
      const int64_t waves = ceil_div(load.items * splits, load.resident_blocks);
      splits = smaller(waves * load.resident_blocks / load.items, most);
    }
    if (const double cost = estimate_steps(load, costs, splits); cost < best_cost) {
      best = splits;
      best_cost = cost;
    }
  }
  return ceil_div(load.longest, best);
}

}  // namespace warpmax::attention
