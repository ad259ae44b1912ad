// What every forward pass starts with: a row's maximum, and the sum of its weights.
#pragma once

#include <optional>

#include "cpu/softmax/row.h"

namespace warpmax::softmax::cpu_backend {
inline namespace CPU_CAPABILITY {

// `values` holds a tile's scores, then its weights.
template <class X>
class RowWeights {
 public:
  using Acc = Accumulator<X>;
  using V = Vectorized<Acc>;

  RowIndex<int64_t> index;
  Row<X> row;
  Acc* values;
  Acc max = initial_max<Acc>();
  double sum = 0;

  RowWeights(const Params& params, RowIndex<int64_t> index, Acc* values)
      : index(index), row(params, index), values(values) {
    if (!params.sink) return;
    max = Math<Acc>::max(max, row.sink());
    sum = weight_of(row.sink(), max);
  }

  // Leaves the last tile, which is usually the only one, for add_weights().
  void find_max() {
    row.for_each_tile([&](int64_t key, int64_t length) {
      add_weights();
      V maxima(max);
      row.with_scores([&, tile = values](const auto& scores) {
        for_each_vector<Acc>(length, [&](int64_t at, auto count) {
          const V score = scores(key + at, count);
          maxima = Math<V>::max(maxima, score);
          score.store(tile + at);
        });
      });
      const Acc new_max = lane_max(maxima);
      if (sum != 0) sum *= weight_of<double>(max, new_max);
      max = new_max;
      pending_ = length;
    });
  }

  void add_weights() {
    if (pending_ == 0) return;
    sum += sum_of_vectors<Acc>(pending_, [top = V(max), tile = values](int64_t at) {
      const V weight = quick_normal_weight_of(V::loadu(tile + at), top);
      weight.store(tile + at);
      return weight;
    });
    pending_ = 0;
  }

 private:
  int64_t pending_ = 0;
};

// Calls finish(weights) on each of rows [begin, end) that is_wanted(index). A short row's steps
// each wait for a reduction, so several rows take each step together.
template <class X, class IsWanted, class Finish>
void weigh_rows(const Params& params, int64_t begin, int64_t end, IsWanted is_wanted,
                Finish finish) {
  constexpr int64_t kShortRow = 256;
  constexpr int64_t kRowsTogether = 8;
  const TileBuffer<Accumulator<X>> values(larger(params.size[kKey], kRowsTogether * kShortRow));
  const int64_t together = params.size[kKey] <= kShortRow ? kRowsTogether : 1;
  std::optional<RowWeights<X>> rows[kRowsTogether];

  int64_t started = 0;
  int64_t left = end - begin;
  for_each_row(params, begin, end, [&](RowIndex<int64_t> index) {
    if (is_wanted(index)) {
      rows[started].emplace(params, index, values.at(started * kShortRow)).find_max();
      ++started;
    }
    if (--left != 0 && started != together) return;
    for (int64_t r = 0; r < started; ++r) rows[r]->add_weights();
    for (int64_t r = 0; r < started; ++r) finish(*rows[r]);
    started = 0;
  });
}

inline constexpr auto kEveryRow = [](RowIndex<int64_t> /*index*/) { return true; };

}  // namespace CPU_CAPABILITY
}  // namespace warpmax::softmax::cpu_backend
