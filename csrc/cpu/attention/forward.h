// One item of the forward pass on the CPU.
#pragma once

#include "cpu/attention/tile.h"
#include "warpmax/attention/tile/row_result.h"

namespace warpmax::attention::cpu_backend {
inline namespace CPU_CAPABILITY {

template <class T>
class Forward {
  using Acc = Accumulator<T>;
  using V = Vectorized<Acc>;

 public:
  Forward(const KernelArgs& args, const ChunkedArgs* chunked)
      : args_(args),
        tile_(args, chunked),
        v_(kWorkingType<T>, most_keys(args) * args.value_size),
        part_(kWorkingType<T>, most_rows(args) * args.value_size) {}

  void run(const Work& work) {
    tile_.start(work);
    totals_.assign(tile_.rows(), {});
    out_.assign(tile_.rows() * args_.value_size, 0);

    tile_.for_each_tile([&] {
      for (int row = 0; row < tile_.rows(); ++row) add_weights(row);
      tile_.drop(tile_.matrix());
      tile_.read(args_.v, args_.value_size, v_);
      if (tile_.is_invariant()) {
        set_ordered_product<Acc>(part_, tile_.matrix(), v_);
      } else {
        part_.set_product(tile_.matrix(), v_);
      }
      part_.add_to<Acc>(out_.data());
    });

    for (int row = 0; row < tile_.rows(); ++row) write_row(work, row);
    if (args_.probs) write_probs();
  }

 private:
  struct Total {
    Acc max = initial_max<Acc>();
    double sum = 0;

    WeightSum<Acc> rounded() const { return {max, static_cast<Acc>(sum)}; }
  };

  // Turns a row's products into weights, and rescales its sums so far if its maximum grew.
  void add_weights(int row) {
    Total& total = totals_[row];
    const Acc max = tile_.apply_rules(row, total.max);
    const KeyRange<int> columns = tile_.visible(row);
    Acc* scores = tile_.row(row) + columns.begin;
    V sums(0);
    for_each_vector<Acc>(columns.end - columns.begin, [&](int64_t at, auto count) {
      const V score = fill_from(count, V::loadu(scores + at, count), hidden_score<Acc>());
      const V weight = quick_weight_of(score, V(max));
      sums += weight;
      store(scores + at, count, weight);
    });
    if (max != total.max && total.sum != 0) {
      const double factor = weight_of<double>(total.max, max);
      total.sum *= factor;
      double* out = &out_[row * args_.value_size];
      for (int d = 0; d < args_.value_size; ++d) out[d] *= factor;
    }
    total = {max, total.sum + lane_sum(sums)};
  }

  void write_row(const Work& work, int row) const {
    const RowIndex<int> token = work.token(tile_.index(row));
    const RowResult<Acc> result = finish_row(args_, token.head, totals_[row].rounded());
    result.write_lse(args_, token);
    write_maximum(args_, token, totals_[row].rounded());
    write_sums(args_.out.row<T>(token), &out_[row * args_.value_size], args_.value_size,
               result.factor);
  }

  void write_probs() {
    for (int row = 0; row < tile_.rows(); ++row) {
      std::fill_n(args_.probs.row<T>(tile_.index(row)), args_.size[kKey], T(0));
    }
    tile_.for_each_tile([&] {
      for (int row = 0; row < tile_.rows(); ++row) set_probabilities(row);
      tile_.drop(tile_.matrix());
      const KeyRange<int> keys = tile_.keys();
      for (int row = 0; row < tile_.rows(); ++row) {
        T* probs = args_.probs.row<T>(tile_.index(row)) + keys.begin;
        for_each_vector<Acc>(keys.end - keys.begin, [&](int64_t at, auto count) {
          store(probs + at, count, V::loadu(tile_.row(row) + at, count));
        });
      }
    });
  }

  void set_probabilities(int row) {
    const WeightSum<Acc> total = totals_[row].rounded();
    const RowStats<V> stats{V(total.max),
                            V(finish_row(args_, tile_.index(row).head, total).factor)};
    tile_.apply_rules(row, total.max);
    const KeyRange<int> columns = tile_.visible(row);
    Acc* scores = tile_.row(row) + columns.begin;
    for_each_vector<Acc>(columns.end - columns.begin, [&](int64_t at, auto count) {
      store(scores + at, count, probability_of(V::loadu(scores + at, count), stats));
    });
  }

  const KernelArgs& args_;
  ScoreTile<T> tile_;
  Matrix v_;
  Matrix part_;
  std::vector<double> out_;
  std::vector<Total> totals_;
};

}  // namespace CPU_CAPABILITY
}  // namespace warpmax::attention::cpu_backend
