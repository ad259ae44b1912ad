// The backward pass on the CPU, for one key head of one sequence at a time.
#pragma once

#include "cpu/attention/tile.h"

namespace warpmax::attention::cpu_backend {
inline namespace CPU_CAPABILITY {

template <class T>
class Backward {
  using Acc = Accumulator<T>;
  using V = Vectorized<Acc>;

 public:
  Backward(const KernelArgs& args, const Gradients& grad)
      : args_(args),
        grad_(grad),
        tile_(args),
        grad_out_(kWorkingType<T>, most_rows(args) * args.value_size),
        v_(kWorkingType<T>, most_keys(args) * args.value_size),
        weights_(kWorkingType<T>, most_rows(args) * most_keys(args)),
        grads_(kWorkingType<T>, most_rows(args) * most_keys(args)),
        part_(kWorkingType<T>,
              larger(most_rows(args), most_keys(args)) * larger(args.head_size, args.value_size)),
        derivatives_(args.active().transform ? most_rows(args) * kTileKeys : 0) {}

  void run(int batch, int key_head) {
    start_sequence(args_, batch, work_);
    const int64_t keys = work_.keys.length;
    grad_k_.assign(keys * args_.head_size, 0);
    grad_v_.assign(keys * args_.value_size, 0);
    const int group = args_.heads_per_key_head.value();
    for (int head = key_head * group; head < (key_head + 1) * group; ++head) {
      for (int tile = 0; tile < ceil_div(work_.queries.length, args_.tile_queries.value());
           ++tile) {
        set_query_tile(args_, head, tile, work_);
        run_query_tile();
      }
    }
    work_.key_head = key_head;
    for (int key = 0; key < keys; ++key) {
      write(grad_.k.row<T>(work_.key_token(key)), grad_k_, key, args_.head_size, args_.scale);
      write(grad_.v.row<T>(work_.key_token(key)), grad_v_, key, args_.value_size,
            args_.dropout.keep_scale);
    }
  }

 private:
  void run_query_tile() {
    tile_.start(work_);
    const int rows = tile_.rows();
    fill<T>(grad_out_, rows, args_.value_size, [&](int row) { return grad_.out.row(token(row)); });
    terms_.resize(rows);
    for (int row = 0; row < rows; ++row)
      terms_[row] =
          SavedRow<Acc>(args_, grad_, token(row)).terms(args_, grad_, token(row), dot(row));
    grad_q_.assign(rows * args_.head_size, 0);

    tile_.for_each_tile([&] {
      const int64_t key = tile_.keys().begin;
      const int keys = tile_.keys().end - tile_.keys().begin;
      weights_.reshape(rows, keys);
      for (int row = 0; row < rows; ++row) find_probabilities(row, keys);
      tile_.drop(weights_);
      tile_.read(args_.v, args_.value_size, v_);
      grads_.set_product_with_transposed(grad_out_, v_);
      shared_grad_bias_.assign(rows_share_bias() ? keys : 0, 0);
      for (int row = 0; row < rows; ++row) find_ds(row, keys);
      for (size_t k = 0; k < shared_grad_bias_.size(); ++k) grad_bias(0)[k] += shared_grad_bias_[k];

      part_.set_transposed_product(weights_, grad_out_);
      part_.add_to<Acc>(&grad_v_[key * args_.value_size]);
      part_.set_transposed_product(grads_, tile_.q());
      part_.add_to<Acc>(&grad_k_[key * args_.head_size]);
      part_.set_product(grads_, tile_.k());
      part_.add_to<Acc>(grad_q_.data());
    });
    for (int row = 0; row < rows; ++row)
      write(grad_.q.row<T>(token(row)), grad_q_, row, args_.head_size, args_.scale);
  }

  RowIndex<int> token(int row) const { return work_.token(tile_.index(row)); }
  Acc* derivatives(int row) {
    return derivatives_.empty() ? nullptr : &derivatives_[row * kTileKeys];
  }

  bool rows_share_bias() const { return grad_.bias && grad_.bias.strides.along[kQuery] == 0; }
  Acc* grad_bias(int row) const {
    return grad_.bias ? grad_.bias.row<Acc>(tile_.index(row)) + tile_.keys().begin : nullptr;
  }

  Acc dot(int row) const {
    const char* out = args_.out.row(token(row));
    V sums(0);
    for_each_vector<Acc>(args_.value_size, [&](int64_t at, auto count) {
      sums +=
          load<Acc, T>(out + at * sizeof(T), count) * V::loadu(grad_out_.row<Acc>(row) + at, count);
    });
    return lane_sum(sums);
  }

  // In the tile, and a copy for dropout in weights_.
  void find_probabilities(int row, int keys) {
    tile_.apply_rules(row, 0, derivatives(row));
    const KeyRange<int> columns = tile_.visible(row);
    Acc* scores = tile_.row(row) + columns.begin;
    const RowTerms<Acc> terms = terms_[row];
    for_each_vector<Acc>(columns.end - columns.begin, [&](int64_t at, auto count) {
      store(scores + at, count, terms.probability(V::loadu(scores + at, count)));
    });
    std::copy_n(tile_.row(row), keys, weights_.row<Acc>(row));
  }

  // From grad_out * v to the gradient of q * k, but for the scale.
  void find_ds(int row, int keys) {
    const Acc* probabilities = tile_.row(row);
    const Acc* weights = weights_.row<Acc>(row);
    const Acc* derivative = derivatives(row);
    Acc* grads = grads_.row<Acc>(row);
    Acc* bias_sums = rows_share_bias() ? shared_grad_bias_.data() : grad_bias(row);
    const V keep_scale(args_.dropout.keep_scale.as<Acc>());
    const V dot(terms_[row].dot);
    for_each_vector<Acc>(keys, [&](int64_t at, auto count) {
      const V kept = Math<V>::where(V::loadu(weights + at, count) == V(0), V(0),
                                    V::loadu(grads + at, count) * keep_scale);
      const V grad = score_gradient(V::loadu(probabilities + at, count), kept, dot);
      if (bias_sums != nullptr)
        store(bias_sums + at, count, V::loadu(bias_sums + at, count) + grad);
      store(grads + at, count,
            derivative == nullptr ? grad : weighted(grad, V::loadu(derivative + at, count)));
    });
  }

  static void write(T* target, const std::vector<double>& sums, int64_t row, int features,
                    Real factor) {
    write_sums(target, &sums[row * features], features, factor.as<double>());
  }

  const KernelArgs& args_;
  const Gradients& grad_;
  Work work_{};
  ScoreTile<T> tile_;
  Matrix grad_out_;
  Matrix v_;
  Matrix weights_;
  Matrix grads_;
  Matrix part_;
  std::vector<Acc> derivatives_;
  std::vector<Acc> shared_grad_bias_;  // a tile's, so that the whole sum is rounded less often
  std::vector<RowTerms<Acc>> terms_;
  std::vector<double> grad_q_;
  std::vector<double> grad_k_;
  std::vector<double> grad_v_;
};

}  // namespace CPU_CAPABILITY
}  // namespace warpmax::attention::cpu_backend
