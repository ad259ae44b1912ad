// `ranges` and `hide_blocks`, as the attention ops receive them.
#pragma once

#include "score_options.h"

namespace warpmax::ops {

inline constexpr const char* kCompactMasksSchema =
    ", Tensor? ranges=None, Tensor? hide_blocks=None, SymInt? block_rows=None, "
    "SymInt? block_keys=None";

// Raises unless those among `arguments` suit the scores. `rows` is the shape of `lse`.
void check_compact_masks(const Values& arguments, const ScoresLike& scores,
                         c10::SymIntArrayRef rows);

}  // namespace warpmax::ops
