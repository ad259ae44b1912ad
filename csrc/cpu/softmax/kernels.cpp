// Compiled once for each instruction set, which CPU_CAPABILITY names.
#include "cpu/softmax/kernels.h"

#include <c10/core/CPUAllocator.h>

#include <optional>

#include "cpu/softmax/row.h"

namespace warpmax::softmax::cpu_backend {
namespace {

// Counts instead of dividing, which short rows would notice.
RowIndex<int64_t> next_row(const Params& params, RowIndex<int64_t> index, int64_t number) {
  return ++index.query < params.size[kQuery] ? index : params.row_index(number + 1);
}

// Room for a tile of a row, in whole vectors. A thread's stack may be too small for it.
template <class Acc>
class TileBuffer {
  using V = Vectorized<Acc>;

 public:
  explicit TileBuffer(int64_t keys)
      : memory_(c10::GetDefaultCPUAllocator()->allocate(
            ceil_div(smaller(keys, kTileKeys), V::size()) * sizeof(V))) {}

  Acc* at(int64_t offset) const { return static_cast<Acc*>(memory_.get()) + offset; }

 private:
  c10::DataPtr memory_;
};

// The forward pass of a row, in steps. `values` holds a tile's scores, then its weights.
template <class X, class Y>
class ForwardRow {
  using Acc = Accumulator<X>;
  using V = Vectorized<Acc>;

 public:
  ForwardRow(const Params& params, RowIndex<int64_t> index, Acc* values)
      : params_(params), index_(index), row_(params, index), values_(values) {
    if (!params.sink) return;
    max_ = Math<Acc>::max(max_, row_.sink());
    sum_ = weight_of(row_.sink(), max_);
  }

  // Leaves the last tile, which is usually the only one, for add_weights().
  void find_max() {
    row_.for_each_tile([&](int64_t key, int64_t length) {
      add_weights();
      V maxima(max_);
      row_.with_scores([&, values = values_](const auto& scores) {
        for_each_vector<Acc>(length, [&](int64_t at, auto count) {
          const V score = scores(key + at, count);
          maxima = Math<V>::max(maxima, score);
          score.store(values + at);
        });
      });
      const Acc max = lane_max(maxima);
      if (sum_ != 0) sum_ *= weight_of<double>(max_, max);
      max_ = max;
      pending_ = length;
    });
  }

  void add_weights() {
    if (pending_ == 0) return;
    sum_ += sum_of_vectors<Acc>(pending_, [max = V(max_), values = values_](int64_t at) {
      const V weight = quick_normal_weight_of(V::loadu(values + at), max);
      weight.store(values + at);
      return weight;
    });
    pending_ = 0;
  }

  void write() {
    const RowStats<Acc> stats{max_, inverse_of_sum(static_cast<Acc>(sum_))};
    if (params_.stats) *params_.stats.row<RowStats<Acc>>(index_) = stats;

    // A NaN row is also computed again: only its scores tell which of its keys stay 0.
    const bool recompute = !row_.is_one_tile() || std::isnan(sum_);
    const V factor((recompute ? 1 : stats.inverse_sum) * params_.dropout.keep_scale.as<Acc>());
    Y* y = params_.y.row<Y>(index_);
    row_.for_each_tile([&](int64_t key, int64_t length) {
      if (recompute) {
        for_each_vector<Acc>(length, [&](int64_t at, auto count) {
          const V score = row_.scores(key + at, count).score;
          probability_of(score, {V(stats.max), V(stats.inverse_sum)}).store(values_ + at);
        });
      }
      row_.drop(key, length, values_, [](Acc value, bool kept) { return value * Acc(kept); });
      // Whole vectors where the row goes on; what lies outside the band is zeroed below.
      length = smaller(ceil_div(length, V::size()) * V::size(), params_.size[kKey] - key);
      for_each_vector<Acc>(length, [=, values = values_](int64_t at, auto count) {
        store(y + key + at, count, V::loadu(values + at) * factor);
      });
    });
    row_.zero_outside_band(y);
  }

 private:
  const Params& params_;
  RowIndex<int64_t> index_;
  Row<X> row_;
  Acc* values_;
  Acc max_ = initial_max<Acc>();
  double sum_ = 0;
  int64_t pending_ = 0;
};

// A short row's steps each wait for a reduction, so several rows take each step together.
template <class X, class Y>
void forward_rows(const Params& params, int64_t begin, int64_t end) {
  using Acc = Accumulator<X>;
  constexpr int64_t kShortRow = 256;
  constexpr int64_t kRowsTogether = 8;
  const TileBuffer<Acc> values(larger(params.size[kKey], kRowsTogether * kShortRow));
  std::optional<ForwardRow<X, Y>> rows[kRowsTogether];

  RowIndex<int64_t> index = params.row_index(begin);
  for (int64_t number = begin; number < end;) {
    const int64_t count = params.size[kKey] <= kShortRow ? smaller(kRowsTogether, end - number) : 1;
    for (int64_t r = 0; r < count; ++r) {
      rows[r].emplace(params, index, values.at(r * kShortRow)).find_max();
      index = next_row(params, index, number++);
    }
    for (int64_t r = 0; r < count; ++r) rows[r]->add_weights();
    for (int64_t r = 0; r < count; ++r) rows[r]->write();
  }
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

template <class Run>
void with_types(const Params& params, Run run) {
  dispatch_types<at::Half, at::BFloat16>(params, run);
}

void forward(const Params& params, int64_t begin, int64_t end) {
  with_types(params, [&]<class X, class Y>() { forward_rows<X, Y>(params, begin, end); });
}

void backward(const Params& params, int64_t begin, int64_t end) {
  with_types(params, [&]<class X, class Y>() {
    GradientTerms<X, Y> terms(params.size[kKey]);
    RowIndex<int64_t> index = params.row_index(begin);
    for (int64_t number = begin; number < end; index = next_row(params, index, number++)) {
      backward_row(params, index, terms);
    }
  });
}

void bias_grad(const Params& params, const BiasGradParams& grad_bias, int64_t begin, int64_t end) {
  with_types(params, [&]<class X, class Y>() {
    GradientTerms<X, Y> terms(params.size[kKey]);
    for (int64_t task = begin; task < end; ++task) {
      run_bias_grad_task(params, BiasGradTask(params, grad_bias, task), terms);
    }
  });
}

}  // namespace

const Kernels C10_CONCATENATE(kKernels, CPU_CAPABILITY){forward, backward, bias_grad};

}  // namespace warpmax::softmax::cpu_backend
