// What the losses need of a token's row of logits: four sums over the vocabulary.
//
// They are taken relative to the row's largest score, which a derivative treats as a constant, as
// no loss depends on it. Being sums, those of the parts of a split vocabulary add up.
#pragma once

#include "warpmax/softmax/plan/params.h"

namespace warpmax::softmax {

// Goes with a Params, whose keys are the classes. With u = score - max, the views of one Acc per
// row hold the sums going forward, and their gradients going backward. An ignored row's are 0.
struct TokenParams {
  View target;  // int64 per row
  int64_t ignore_index = 0;
  int64_t first_class = 0;  // the class of key 0
  View class_weight;        // optional, Acc per key, adjacent

  View max;
  View weight_sum;    // of exp(u)
  View target_score;  // the target's own score, if it is among the keys
  View score_sum;     // optional, for label smoothing: of class_weight * u
  View moment;        // optional, for the entropy: of exp(u) * u

  WARPMAX_INLINE bool ignores(RowIndex<int64_t> row) const {
    return *target.row<int64_t>(row) == ignore_index;
  }

  // -1 if another part of the vocabulary has it.
  WARPMAX_INLINE int64_t target_key(RowIndex<int64_t> row, int64_t keys) const {
    const int64_t id = *target.row<int64_t>(row);
    return id >= first_class && id - first_class < keys ? id - first_class : -1;
  }
};

}  // namespace warpmax::softmax
