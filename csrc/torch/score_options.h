// The score options as the ops receive them. score_options.cpp declares each one, and all that is
// here follows from those declarations.
#pragma once

#include <c10/util/FunctionRef.h>

#include "values.h"
#include "warpmax/score/band.h"
#include "warpmax/score/options.h"

namespace warpmax::ops {

// What the checks need to know of the scores, which attention never holds.
struct ScoresLike {
  c10::SymIntArrayRef shape;
  at::ScalarType type;
  at::Device device;

  static ScoresLike of(const Tensor& x) { return {x.sym_sizes(), x.scalar_type(), x.device()}; }
};

// For schemas: the options of the first release, which lie among an op's own arguments, and those
// that came later, which follow them.
std::string first_options_schema();
std::string later_options_schema();

// Raises unless the options among `arguments` suit the scores.
void check_options(const Values& arguments, const ScoresLike& scores);

// What softmax's backward pass can do with an option when it has only y.
enum class FromY : uint8_t {
  kTakesIt,
  kIgnoresIt,  // y says all that it did
  kFails,      // the backward pass needs x and row statistics
};

bool has_option_that(const Values& arguments, FromY kind);

// The options among `arguments`: all, or those of one kind.
Values options_of(const Values& arguments, std::optional<FromY> kind = std::nullopt);

// Sets the numbers, and calls bind(view, tensor, lacking) for each tensor. It lacks that many of
// the scores' last dimensions. One of a few numbers is converted in `arguments` to the working
// type.
void set_options(ScoreParams& params, Values& arguments, at::ScalarType type,
                 c10::function_ref<void(View&, const Tensor&, int)> bind);

// The gradient of an option of one number per head, from its terms. Their heads are that many
// dimensions from the end, or they have one head.
Tensor sum_per_head(const Tensor& terms, int64_t place);

// These are each op's own to apply.
Window window_of(const Values& arguments);
double dropout_p_of(const Values& arguments);
const uint64_t* seed_of(const Values& arguments);  // null without dropout

}  // namespace warpmax::ops
