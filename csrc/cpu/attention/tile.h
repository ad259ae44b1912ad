// The scores of an item's rows against one tile of keys, on the CPU.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "cpu/attention/kernels.h"
#include "cpu/attention/masks.h"
#include "cpu/attention/ordered_product.h"
#include "cpu/row_scores.h"
#include "warpmax/attention/plan/dropout_mask.h"

namespace warpmax::attention::cpu_backend {
inline namespace CPU_CAPABILITY {

template <class T>
inline constexpr at::ScalarType kWorkingType = c10::CppTypeToScalarType<Accumulator<T>>::value;

// Copies rows of T into a matrix in the working precision.
template <class T, class Source>
void fill(Matrix& matrix, int rows, int columns, Source source_of_row) {
  using Acc = Accumulator<T>;
  matrix.reshape(rows, columns);
  for (int row = 0; row < rows; ++row) {
    const char* source = source_of_row(row);
    Acc* target = matrix.row<Acc>(row);
    for_each_vector<Acc>(columns, [&](int64_t at, auto count) {
      store(target + at, count, load<Acc, T>(source + at * sizeof(T), count));
    });
  }
}

// Writes sums * factor. A factor of 0 gives zeros, whatever the sums hold.
template <class T>
void write_sums(T* target, const double* sums, int features, double factor) {
  using Acc = Accumulator<T>;
  Acc scaled[kMaxHeadSize];
  for (int d = 0; d < features; ++d)
    scaled[d] = factor == 0 ? 0 : static_cast<Acc>(sums[d] * factor);
  for_each_vector<Acc>(features, [&](int64_t at, auto count) {
    store(target + at, count, Vectorized<Acc>::loadu(scaled + at, count));
  });
}

inline int64_t most_rows(const KernelArgs& args) {
  return smaller<int64_t>(args.tile_queries.value(), args.size[kQuery]) * args.packed_heads.value();
}

inline int64_t most_keys(const KernelArgs& args) {
  return smaller<int64_t>(kTileKeys, args.size[kKey]);
}

template <class T>
class ScoreTile {
  using Acc = Accumulator<T>;
  using V = Vectorized<Acc>;

 public:
  // `chunked` is the same call's, if it reads a cache or is batch-invariant.
  explicit ScoreTile(const KernelArgs& args, const ChunkedArgs* chunked = nullptr)
      : args_(args),
        chunked_(chunked),
        q_(kWorkingType<T>, most_rows(args) * args.head_size),
        k_(kWorkingType<T>, most_keys(args) * args.head_size),
        scores_(kWorkingType<T>, most_rows(args) * most_keys(args)) {
    if (is_invariant()) transposed_k_.emplace(kWorkingType<T>, most_keys(args) * args.head_size);
  }

  void start(const Work& work) {
    work_ = work;
    rows_ = (work.last_query - work.first_query + 1) * args_.packed_heads.value();
    fill<T>(q_, rows_, args_.head_size,
            [&](int row) { return args_.q.row(work.token(index(row))); });
  }

  bool is_invariant() const { return chunked_ != nullptr && chunked_->batch_invariant; }
  int rows() const { return rows_; }
  RowIndex<int> index(int row) const { return work_.row(args_, row).index; }
  KeyRange<int> keys() const { return keys_; }
  const Matrix& q() const { return q_; }
  const Matrix& k() const { return k_; }
  const Matrix& matrix() const { return scores_; }
  Acc* row(int row) const { return scores_.row<Acc>(row); }

  // Copies this tile's tokens of k or v.
  void read(const View& view, int features, Matrix& target) const {
    fill<T>(target, keys_.end - keys_.begin, features, [&](int row) {
      const RowIndex<int> token = work_.key_token(keys_.begin + row);
      return view.row(chunked_ != nullptr ? chunked_->cache.locate(token) : token);
    });
  }

  // Calls step() with the products of each tile that has something visible.
  template <class Step>
  void for_each_tile(Step step) {
    const TileMasks masks(args_, work_, rows_);
    const auto [begin, end] = masks.span();
    // A chunked call's tiles lie at fixed places. A cache may not have the keys before `begin`.
    const int alignment = chunked_ != nullptr ? kTileKeys : kWordKeys;
    const int first_key = chunked_ != nullptr && chunked_->cache ? begin : 0;
    for (int key = begin / alignment * alignment; key < end; key += kTileKeys) {
      keys_ = {larger(key, first_key), smaller(key + kTileKeys, end)};
      if (masks.hide_all(keys_)) continue;
      read(args_.k, args_.head_size, k_);
      multiply_keys();
      for (int number = 0; args_.has_compact_mask() && number < rows_; ++number)
        masks.hide_products(number, keys_, row(number));
      step();
    }
  }

  // The columns that the band shows a row.
  KeyRange<int> visible(int row) const {
    const KeyRange<int> keys = work_.visible(index(row).query);
    return {clamped(keys.begin, keys_.begin, keys_.end) - keys_.begin,
            clamped(keys.end, keys_.begin, keys_.end) - keys_.begin};
  }

  // Turns a row's visible products into scores, and the rest into 0. Returns the maximum.
  // `derivatives`, if given, gets those of transform_score().
  Acc apply_rules(int number, Acc max, Acc* derivatives = nullptr) const {
    const RowScores<T> rules(args_, index(number), work_.band.diagonal);
    const KeyRange<int> columns = visible(number);
    Acc* scores = row(number);
    std::fill(scores, scores + columns.begin, Acc(0));
    std::fill(scores + columns.end, scores + (keys_.end - keys_.begin), Acc(0));
    scores += columns.begin;
    V maxima(max);
    const int64_t first_key = keys_.begin + columns.begin;
    const auto each_vector = [&](const auto& score_of) {
      for_each_vector<Acc>(columns.end - columns.begin, [&](int64_t at, auto count) {
        const V score = score_of(V::loadu(scores + at, count), first_key + at, count);
        maxima = Math<V>::max(maxima, score);
        store(scores + at, count, score);
      });
    };
    if (derivatives == nullptr) {
      rules.with_scores(each_vector);
    } else {
      each_vector([&](V x, int64_t key, int64_t count) {
        const Transformed<V> result = rules.of(x, key, count);
        store(derivatives + (key - keys_.begin), count, result.derivative);
        return result.score;
      });
    }
    return lane_max(maxima);
  }

  // With dropout, heads are not packed, so rows are consecutive queries.
  void drop(const Matrix& values) const {
    const Dropout& dropout = args_.dropout;
    if (dropout.seed == nullptr) return;
    const uint64_t stream = dropout.stream(work_.batch, work_.head);
    const auto multiply = [&](int query, int key, bool is_kept) {
      const int number = query - work_.first_query;
      if (number < rows_ && key < keys_.end)
        values.row<Acc>(number)[key - keys_.begin] *= Acc(is_kept);
    };
    for (int query = work_.first_query; query < work_.first_query + rows_; query += kWarpRows) {
      for (int key = keys_.begin; key < keys_.end; key += kWordKeys) {
        for (int lane = 0; lane < kLanes; ++lane)
          for_each_in_word(dropout, stream, query, key, lane, multiply);
      }
    }
  }

 private:
  void multiply_keys() {
    if (!transposed_k_) return scores_.set_product_with_transposed(q_, k_);
    set_transposed<Acc>(*transposed_k_, k_);
    set_ordered_product<Acc>(scores_, q_, *transposed_k_);
  }

  const KernelArgs& args_;
  const ChunkedArgs* chunked_;
  Work work_{};
  int rows_ = 0;
  KeyRange<int> keys_;
  Matrix q_;
  Matrix k_;
  Matrix scores_;
  std::optional<Matrix> transposed_k_;  // in a batch-invariant call
};

}  // namespace CPU_CAPABILITY
}  // namespace warpmax::attention::cpu_backend
