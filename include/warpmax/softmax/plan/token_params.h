// What the losses need of a token's row of logits: four sums over the vocabulary.
//
// They are taken relative to the row's largest score, which a derivative treats as a constant, as
// no loss depends on it. Being sums, those of the parts of a split vocabulary add up.
#pragma once

#include <cmath>

#include "warpmax/softmax/plan/params.h"

namespace warpmax::softmax {

// The maximum comes off first, or a huge one would swallow the sum.
template <class Acc>
WARPMAX_INLINE Acc cross_entropy_of(Acc max, Acc weight_sum, Acc target_score) {
  return max - target_score + std::log(weight_sum);
}

// Goes with a Params, whose keys are the classes. With u = score - max, the views of one Acc per
// row hold the sums going forward, and their gradients going backward. An ignored row's are 0.
struct TokenParams {
  View target;  // int64 per row
  int64_t ignore_index = 0;
  int64_t first_class = 0;  // the class of key 0
  int64_t classes = 0;      // of the whole vocabulary; 0: a target may be any number
  View class_weight;        // optional, Acc per key, adjacent

  View max;
  View weight_sum;    // of exp(u)
  View target_score;  // the target's own score, if it is among the keys
  View score_sum;     // optional, for label smoothing: of class_weight * u
  View moment;        // optional, for the entropy: of exp(u) * u
  View loss;          // optional, going forward: cross_entropy_of() the sums
  View counted;       // optional, going forward: 1, for a mean to divide by

  WARPMAX_INLINE bool ignores(RowIndex<int64_t> row) const {
    return *target.row<int64_t>(row) == ignore_index;
  }

  // The host raises for such a target. A GPU makes its weight_sum NaN instead.
  WARPMAX_INLINE bool is_stray(RowIndex<int64_t> row) const {
    const int64_t id = *target.row<int64_t>(row);
    return classes != 0 && id != ignore_index && (id < 0 || id >= classes);
  }

  // -1 if another part of the vocabulary has it.
  WARPMAX_INLINE int64_t target_key(RowIndex<int64_t> row, int64_t keys) const {
    const int64_t id = *target.row<int64_t>(row);
    return id >= first_class && id - first_class < keys ? id - first_class : -1;
  }
};

}  // namespace warpmax::softmax
