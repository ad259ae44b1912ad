// Joins attention over several sets of keys into attention over all of them, as the ranks of a
// split sequence do. It is bound by memory, so one pass takes several pieces.
#pragma once

#include "warpmax/core/dtype.h"
#include "warpmax/core/view.h"
#include "warpmax/score/probability.h"

namespace warpmax::attention {

struct Merge {
  static constexpr int kMostPieces = 4;
  static constexpr int kEarlier = kMostPieces;  // the part that an earlier merge gave
  static constexpr int kParts = kMostPieces + 1;

  // Attention's results for a run of the queries. An absent part has no tokens.
  struct Part {
    View out;  // with adjacent features
    View lse;
    View residual;
    int64_t start = 0;
    int64_t tokens = 0;
  };

  // The merged row is the sum of shares[n] * outs[n], over the parts that have the row.
  template <class Acc>
  struct Row {
    const char* outs[kParts];
    Acc shares[kParts];
    char* merged;
  };

  int64_t size[kAxes] = {};  // batch, head, query and feature
  DType type = DType::kFloat32;
  // A piece's `out` has that type, and so has the last merge's. All else has the working type.
  bool is_last = false;
  Part parts[kParts];
  Part merged;

  WARPMAX_INLINE constexpr int64_t rows() const {
    return size[kBatch] * size[kHead] * size[kQuery];
  }

  // It also writes the row's log-sum-exp. Rows are numbered with the heads fastest, as in memory.
  template <class Acc>
  WARPMAX_INLINE Row<Acc> weigh_row(int64_t number) const {
    const int64_t token = number / size[kHead];
    const RowIndex<int64_t> at{token / size[kQuery], number % size[kHead], token % size[kQuery]};
    Row<Acc> row{{}, {}, merged.out.row(at)};
    double large[kParts];
    double small[kParts] = {};
    WARPMAX_UNROLL
    for (int n = 0; n < kParts; ++n) {
      const RowIndex<int64_t> own{at.batch, at.head, at.query - parts[n].start};
      large[n] = -INFINITY;
      if (own.query < 0 || own.query >= parts[n].tokens) continue;
      row.outs[n] = parts[n].out.row(own);
      large[n] = *parts[n].lse.row<Acc>(own);
      small[n] = *parts[n].residual.row<Acc>(own);
    }
    // A huge lse would swallow its residual, so the largest is taken out first.
    const double peak = largest(large);
    WARPMAX_UNROLL
    for (int n = 0; n < kParts; ++n) small[n] += large[n] - peak;
    const double rest = share_out(small, row.shares);
    const auto lse = static_cast<Acc>(peak + rest);
    *merged.lse.row<Acc>(at) = lse;
    *merged.residual.row<Acc>(at) = lse == -INFINITY ? 0 : static_cast<Acc>(peak - lse + rest);
    return row;
  }

 private:
  static WARPMAX_INLINE double largest(const double (&numbers)[kParts]) {
    auto found = initial_max<double>();
    WARPMAX_UNROLL
    for (const double number : numbers) found = Math<double>::max(found, number);
    return found;
  }

  // The softmax of `scores`. Returns their log-sum-exp.
  template <class Acc>
  static WARPMAX_INLINE double share_out(const double (&scores)[kParts], Acc (&shares)[kParts]) {
    const double max = largest(scores);
    double weights[kParts];
    double total = 0;
    WARPMAX_UNROLL
    for (int n = 0; n < kParts; ++n) total += weights[n] = weight_of(scores[n], max);
    const double inverse = inverse_of_sum(total);
    WARPMAX_UNROLL
    for (int n = 0; n < kParts; ++n) shares[n] = static_cast<Acc>(weights[n] * inverse);
    return max + std::log(total);
  }
};

}  // namespace warpmax::attention
