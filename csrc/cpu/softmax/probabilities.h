// Softmax's own rows, forward and backward.
#pragma once

#include "cpu/softmax/weights.h"
#include "warpmax/softmax/plan/bias_grad_params.h"

namespace warpmax::softmax::cpu_backend {
inline namespace CPU_CAPABILITY {

template <class X, class Y>
void write_probabilities(const Params& params, const RowWeights<X>& weights) {
  using Acc = Accumulator<X>;
  using V = Vectorized<Acc>;
  const Row<X>& row = weights.row;
  Acc* values = weights.values;
  const RowStats<Acc> stats{weights.max, inverse_of_sum(static_cast<Acc>(weights.sum))};
  if (params.stats) *params.stats.row<RowStats<Acc>>(weights.index) = stats;

  // A NaN row is also computed again: only its scores tell which of its keys stay 0.
  const bool recompute = !row.is_one_tile() || std::isnan(weights.sum);
  const V factor((recompute ? 1 : stats.inverse_sum) * params.dropout.keep_scale.as<Acc>());
  Y* y = params.y.row<Y>(weights.index);
  row.for_each_tile([&](int64_t key, int64_t length) {
    if (recompute) {
      for_each_vector<Acc>(length, [&](int64_t at, auto count) {
        const V score = row.scores(key + at, count).score;
        probability_of(score, {V(stats.max), V(stats.inverse_sum)}).store(values + at);
      });
    }
    row.drop(key, length, values, [](Acc value, bool kept) { return value * Acc(kept); });
    // Whole vectors where the row goes on; what lies outside the band is zeroed below.
    length = smaller(ceil_div(length, V::size()) * V::size(), params.size[kKey] - key);
    for_each_vector<Acc>(length, [=](int64_t at, auto count) {
      store(y + key + at, count, V::loadu(values + at) * factor);
    });
  });
  row.zero_outside_band(y);
}

// A tile's probabilities, from y or recomputed from x, and their gradient before dropout.
template <class X, class Y>
class GradientTerms {
  using Acc = Accumulator<X>;
  using V = Vectorized<Acc>;

 public:
  explicit GradientTerms(int64_t keys) : probability_(keys), grad_(keys), derivative_(keys) {}

  void compute(const Params& params, const Row<X>& row, RowIndex<int64_t> index, int64_t key,
               int64_t length) {
    const auto read = [&](const View& view, Acc* values) {
      const char* first = view.row(index) + key * sizeof(Y);
      for_each_vector<Acc>(length, [&](int64_t at, auto count) {
        load<Acc, Y>(first + at * sizeof(Y), count).store(values + at);
      });
    };
    read(params.grad_y, grad_.at(0));
    if (!params.x) return read(params.y, probability_.at(0));

    const auto stats = *params.stats.row<RowStats<Acc>>(index);
    for_each_vector<Acc>(length, [&](int64_t at, auto count) {
      const auto [score, derivative] = row.scores(key + at, count);
      probability_of(score, {V(stats.max), V(stats.inverse_sum)}).store(probability_.at(at));
      derivative.store(derivative_.at(at));
    });
    const Acc keep_scale = params.dropout.keep_scale.as<Acc>();
    row.drop(key, length, grad_.at(0),
             [&](Acc grad, bool kept) { return kept ? grad * keep_scale : 0; });
  }

  V probability(int64_t at) const { return V::loadu(probability_.at(at)); }
  V grad(int64_t at) const { return V::loadu(grad_.at(at)); }
  V derivative(int64_t at) const { return V::loadu(derivative_.at(at)); }

 private:
  TileBuffer<Acc> probability_;
  TileBuffer<Acc> grad_;
  TileBuffer<Acc> derivative_;
};

template <class X, class Y>
void backward_row(const Params& params, RowIndex<int64_t> index, GradientTerms<X, Y>& terms) {
  using Acc = Accumulator<X>;
  using V = Vectorized<Acc>;
  const Row<X> row(params, index);

  double total = 0;
  row.for_each_tile([&](int64_t key, int64_t length) {
    terms.compute(params, row, index, key, length);
    total += sum_of_vectors<Acc>(
        length, [&](int64_t at) { return weighted(terms.probability(at), terms.grad(at)); });
  });
  const auto dot = static_cast<Acc>(total);
  if (params.row_dot) *params.row_dot.row<Acc>(index) = dot;
  if (params.grad_sink) {
    const Acc probability = probability_of(row.sink(), *params.stats.row<RowStats<Acc>>(index));
    *params.grad_sink.row<Acc>(index) = score_gradient(probability, Acc(0), dot);
  }
  if (!params.grad_x) return;

  const V scale(params.scale.as<Acc>());
  const bool transformed = params.active().transform;
  X* grad_x = params.grad_x.row<X>(index);
  row.for_each_tile([&](int64_t key, int64_t length) {
    if (!row.is_one_tile()) terms.compute(params, row, index, key, length);
    for_each_vector<Acc>(length, [&](int64_t at, auto count) {
      V probability = terms.probability(at);
      if (transformed) probability = weighted(probability, terms.derivative(at));
      store(grad_x + key + at, count, scale * score_gradient(probability, terms.grad(at), V(dot)));
    });
  });
  row.zero_outside_band(grad_x);
}

template <class X, class Y>
void run_bias_grad_task(const Params& params, BiasGradTask task, GradientTerms<X, Y>& terms) {
  using Acc = Accumulator<X>;
  using V = Vectorized<Acc>;
  for (; !task.done(); task.advance()) {
    const Row<X> row(params, task.row());
    const V dot(*params.row_dot.row<Acc>(task.row()));
    row.for_each_tile([&](int64_t key, int64_t length) {
      terms.compute(params, row, task.row(), key, length);
      Acc* sums = reinterpret_cast<Acc*>(task.sums()) + key;
      for_each_vector<Acc>(length, [&](int64_t at, auto count) {
        const V gradient = score_gradient(terms.probability(at), terms.grad(at), dot);
        store(sums + at, count, V::loadu(sums + at, count) + gradient);
      });
    });
  }
}

}  // namespace CPU_CAPABILITY
}  // namespace warpmax::softmax::cpu_backend
