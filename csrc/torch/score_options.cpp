#include "score_options.h"

#include <ATen/OpMathType.h>

#include <cfloat>
#include <cmath>

#include "back_end.h"
#include "checks.h"

namespace warpmax::ops {
namespace {

using c10::IValue;

double largest_number(const ScoresLike& scores) {
  return scores.type == at::kDouble ? DBL_MAX : FLT_MAX;
}

const char* precision_of(const ScoresLike& scores) {
  return scores.type == at::kDouble ? "float64" : "float32";
}

void check_finite(const IValue& value, const char* name, const ScoresLike& scores) {
  TORCH_CHECK_VALUE(std::abs(value.toDouble()) <= largest_number(scores), name, " got ",
                    value.toDouble(), "; it takes a number that is finite in ",
                    precision_of(scores));
}

void check_positive(const IValue& value, const char* name, const ScoresLike& scores) {
  const double number = value.toDouble();
  TORCH_CHECK_VALUE(number >= 1 / largest_number(scores) && number <= largest_number(scores), name,
                    " got ", number, "; it takes None or a positive number that is finite in ",
                    precision_of(scores));
}

void check_probability(const IValue& value, const char* name, const ScoresLike& /*scores*/) {
  TORCH_CHECK_VALUE(value.toDouble() >= 0 && value.toDouble() <= 1, name, " got ", value.toDouble(),
                    "; it takes a probability from 0 to 1");
}

void check_window_bound(const IValue& value, const char* /*name*/, const ScoresLike& /*scores*/) {
  TORCH_CHECK_VALUE(TORCH_GUARD_OR_TRUE(value.toSymInt().sym_ge(0)), "window got the bound ",
                    value.toSymInt(), "; each bound is None or at least 0");
}

void check_hide(const IValue& value, const char* /*name*/, const ScoresLike& scores) {
  const Tensor& hide = value.toTensor();
  const at::ScalarType type = hide.scalar_type();
  TORCH_CHECK_TYPE(!at::isFloatingType(type), "hide got ", name_of(type),
                   "; it takes torch.bool or torch.uint8. Pass an additive mask as bias=");
  TORCH_CHECK_TYPE(type == at::kBool || type == at::kByte, "hide got ", name_of(type),
                   "; it takes torch.bool or torch.uint8, with True = hidden. A tokenizer's "
                   "attention_mask means the opposite, 1 = keep: pass attention_mask == 0");
  check_device(hide, "hide", scores.device);
  check_broadcasts(hide.sym_sizes(), "hide", scores.shape);
}

void check_bias(const IValue& value, const char* /*name*/, const ScoresLike& scores) {
  const Tensor& bias = value.toTensor();
  const at::ScalarType type = bias.scalar_type();
  TORCH_CHECK_TYPE(type == scores.type || type == at::kFloat, "bias got ", name_of(type),
                   "; it takes the scores' ", name_of(scores.type), " or torch.float32",
                   type == at::kBool ? ". Pass a mask as hide=" : "");
  check_device(bias, "bias", scores.device);
  check_broadcasts(bias.sym_sizes(), "bias", scores.shape);
}

// A dimension counted from the end; a missing one counts as 1.
c10::SymInt size_from_end(const ScoresLike& scores, size_t place) {
  return scores.shape.size() >= place ? scores.shape.end()[-static_cast<int64_t>(place)]
                                      : c10::SymInt(1);
}

template <bool kPerBatchToo>
void check_per_head(const IValue& value, const char* name, const ScoresLike& scores) {
  const Tensor& tensor = value.toTensor();
  check_floating(tensor, name);
  check_device(tensor, name, scores.device);
  const c10::SymInt heads = size_from_end(scores, 3);
  const c10::SymInt batch = size_from_end(scores, 4);
  const bool fits =
      (tensor.dim() == 1 ||
       (kPerBatchToo && tensor.dim() == 2 &&
        (known_equal(tensor.sym_size(0), batch) || known_equal(tensor.sym_size(0), 1)))) &&
      known_equal(tensor.sym_size(-1), heads);
  TORCH_CHECK_VALUE(fits, name, " got shape ", tensor.sym_sizes(), "; for scores of shape ",
                    scores.shape, " it takes [H] = [", heads, "]",
                    kPerBatchToo ? c10::str(" or [B, H] = [", batch, ", ", heads, "]") : "");
}

struct Option {
  const char* type;  // in the schema
  Name name;
  FromY from_y;
  void (*check)(const IValue&, const char* name, const ScoresLike&) = nullptr;
  // Where the kernels find a tensor, and how many of the scores' last dimensions it lacks.
  View ScoreParams::*view = nullptr;
  int lacking = 0;
  // How they get anything else.
  void (*set)(ScoreParams&, const IValue&) = nullptr;

  bool is_given(const Values& arguments) const {
    // The schema cannot leave out dropout's rate, and there 0 means none.
    const bool of_dropout = name == "dropout_p" || name == "seed";
    return arguments.has(name) && (!of_dropout || dropout_p_of(arguments) != 0);
  }
};

// A new option goes last, and has a type that takes None. Causal is a right bound of 0.
constexpr size_t kFirstReleaseOptions = 11;
constexpr Option kOptions[] = {
    {"Tensor?", "hide", FromY::kIgnoresIt, check_hide, &ScoreParams::hide},
    {"Tensor?", "bias", FromY::kIgnoresIt, check_bias, &ScoreParams::bias, 0,
     [](ScoreParams& params, const IValue& bias) {
       params.bias_type = dtype_of(bias.toTensor().scalar_type());
     }},
    {"Tensor?", "alibi_slopes", FromY::kIgnoresIt, check_per_head<true>, &ScoreParams::alibi_slopes,
     2},
    {"Tensor?", "sink", FromY::kFails, check_per_head<false>, &ScoreParams::sink, 2},
    {"Tensor?", "seed", FromY::kFails},
    {"float", "scale", FromY::kTakesIt, check_finite, nullptr, 0,
     [](ScoreParams& params, const IValue& scale) { params.scale = Real(scale.toDouble()); }},
    {"float?", "softcap", FromY::kFails, check_positive, nullptr, 0,
     [](ScoreParams& params, const IValue& cap) { params.set_softcap(cap.toDouble()); }},
    {"float", "dropout_p", FromY::kFails, check_probability},
    {"SymInt?", "left", FromY::kTakesIt, check_window_bound},
    {"SymInt?", "right", FromY::kTakesIt, check_window_bound},
    {"bool", "top_left", FromY::kTakesIt},
};

}  // namespace

std::string first_options_schema() {
  std::string schema;
  for (const Option& option : c10::ArrayRef(kOptions).slice(0, kFirstReleaseOptions))
    schema += c10::str(", ", option.type, " ", option.name.c_str());
  return schema;
}

std::string later_options_schema() {
  std::string schema;
  for (const Option& option : c10::ArrayRef(kOptions).slice(kFirstReleaseOptions))
    schema += c10::str(", ", option.type, " ", option.name.c_str(), "=None");
  return schema;
}

void check_options(const Values& arguments, const ScoresLike& scores) {
  for (const Option& option : kOptions) {
    const IValue& value = arguments[option.name];
    if (option.check != nullptr && !value.isNone())
      option.check(value, option.name.c_str(), scores);
  }
  if (dropout_p_of(arguments) == 0) return;
  const Tensor seed = arguments.tensor("seed");
  TORCH_CHECK_VALUE(seed.defined() && seed.scalar_type() == at::kLong && seed.dim() == 0,
                    "dropout takes a seed: a 0-dim torch.int64 tensor");
  check_device(seed, "seed", scores.device);
}

bool has_option_that(const Values& arguments, FromY kind) {
  return std::any_of(std::begin(kOptions), std::end(kOptions), [&](const Option& option) {
    return option.from_y == kind && option.is_given(arguments);
  });
}

Values options_of(const Values& arguments, std::optional<FromY> kind) {
  Values options;
  for (const Option& option : kOptions) {
    if ((!kind || option.from_y == *kind) && option.is_given(arguments))
      options.set(option.name, arguments[option.name]);
  }
  return options;
}

void set_options(ScoreParams& params, Values& arguments, at::ScalarType type,
                 c10::function_ref<void(View&, const Tensor&, int)> bind) {
  for (const Option& option : kOptions) {
    if (!arguments.has(option.name)) continue;
    if (option.set != nullptr) option.set(params, arguments[option.name]);
    if (option.view == nullptr) continue;
    Tensor tensor = arguments.tensor(option.name);
    if (option.lacking != 0 && tensor.scalar_type() != at::toOpMathType(type))
      arguments.set(option.name, tensor = tensor.to(at::toOpMathType(type)));
    bind(params.*option.view, tensor, option.lacking);
  }
}

Tensor sum_per_head(const Tensor& terms, int64_t place) {
  if (terms.dim() < place) return terms.sum().unsqueeze(0);
  at::DimVector others;
  for (int64_t dim = 0; dim < terms.dim(); ++dim) {
    if (dim != terms.dim() - place) others.push_back(dim);
  }
  return terms.sum(others);
}

Window window_of(const Values& arguments) {
  const auto bound = [&](Name name) {
    return arguments.has(name) ? arguments[name].toSymInt().expect_int() : kUnbounded;
  };
  return {bound("left"), bound("right"), arguments.flag("top_left")};
}

double dropout_p_of(const Values& arguments) {
  return arguments.has("dropout_p") ? arguments["dropout_p"].toDouble() : 0;
}

const uint64_t* seed_of(const Values& arguments) {
  if (dropout_p_of(arguments) == 0) return nullptr;
  return static_cast<const uint64_t*>(arguments["seed"].toTensor().const_data_ptr());
}

}  // namespace warpmax::ops
