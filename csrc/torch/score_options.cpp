#include "score_options.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <string>

namespace warpmax::ops {
namespace {

bool is_floating(at::ScalarType type) {
  return type == at::kHalf || type == at::kBFloat16 || type == at::kFloat || type == at::kDouble;
}

bool equal(const c10::SymInt& a, const c10::SymInt& b) { return TORCH_GUARD_OR_FALSE(a.sym_eq(b)); }

bool broadcasts(c10::SymIntArrayRef shape, c10::SymIntArrayRef scores) {
  if (shape.size() > scores.size()) return false;
  const size_t skipped = scores.size() - shape.size();
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (!equal(shape[dim], 1) && !equal(shape[dim], scores[skipped + dim])) return false;
  }
  return true;
}

// A dimension counted from the end; a missing one counts as 1.
c10::SymInt size_from_end(const ScoresLike& scores, size_t place) {
  return scores.shape.size() >= place ? scores.shape.end()[-static_cast<int64_t>(place)]
                                      : c10::SymInt(1);
}

void check_hide(const Tensor& hide, const ScoresLike& scores) {
  const at::ScalarType type = hide.scalar_type();
  TORCH_CHECK_TYPE(!at::isFloatingType(type), "hide got ", name_of(type),
                   "; it takes torch.bool or torch.uint8. Pass an additive mask as bias=");
  TORCH_CHECK_TYPE(type == at::kBool || type == at::kByte, "hide got ", name_of(type),
                   "; it takes torch.bool or torch.uint8, with True = hidden. A tokenizer's "
                   "attention_mask means the opposite, 1 = keep: pass attention_mask == 0");
  check_device(hide, "hide", scores.device);
  check_broadcasts(hide.sym_sizes(), "hide", scores.shape);
}

void check_bias(const Tensor& bias, const ScoresLike& scores) {
  const at::ScalarType type = bias.scalar_type();
  TORCH_CHECK_TYPE(type == scores.type || type == at::kFloat, "bias got ", name_of(type),
                   "; it takes the scores' ", name_of(scores.type), " or torch.float32",
                   type == at::kBool ? ". Pass a mask as hide=" : "");
  check_device(bias, "bias", scores.device);
  check_broadcasts(bias.sym_sizes(), "bias", scores.shape);
}

void check_per_head(const Tensor& tensor, const char* name, const ScoresLike& scores,
                    bool per_batch_too) {
  check_floating(tensor, name);
  check_device(tensor, name, scores.device);
  const c10::SymInt heads = size_from_end(scores, 3);
  const c10::SymInt batch = size_from_end(scores, 4);
  const bool fits =
      (tensor.dim() == 1 || (per_batch_too && tensor.dim() == 2 &&
                             (equal(tensor.sym_size(0), batch) || equal(tensor.sym_size(0), 1)))) &&
      equal(tensor.sym_size(-1), heads);
  TORCH_CHECK_VALUE(fits, name, " got shape ", tensor.sym_sizes(), "; for scores of shape ",
                    scores.shape, " it takes [H] = [", heads, "]",
                    per_batch_too ? c10::str(" or [B, H] = [", batch, ", ", heads, "]") : "");
}

}  // namespace

void ScoreOptions::check(const ScoresLike& scores) const {
  const bool wide = scores.type == at::kDouble;
  const double largest = wide ? DBL_MAX : FLT_MAX;
  const char* precision = wide ? "float64" : "float32";
  TORCH_CHECK_VALUE(std::abs(scale) <= largest, "scale got ", scale,
                    "; it takes a number that is finite in ", precision);
  if (softcap) {
    TORCH_CHECK_VALUE(*softcap >= 1 / largest && *softcap <= largest, "softcap got ", *softcap,
                      "; it takes None or a positive number that is finite in ", precision);
  }
  TORCH_CHECK_VALUE(dropout_p >= 0 && dropout_p <= 1, "dropout_p got ", dropout_p,
                    "; it takes a probability from 0 to 1");
  for (const WindowBound& bound : {left, right}) {
    TORCH_CHECK_VALUE(!bound || TORCH_GUARD_OR_TRUE(bound->sym_ge(0)), "window got the bound ",
                      *bound, "; each bound is None or at least 0");
  }
  if (hide.defined()) check_hide(hide, scores);
  if (bias.defined()) check_bias(bias, scores);
  if (alibi_slopes.defined()) check_per_head(alibi_slopes, "alibi_slopes", scores, true);
  if (sink.defined()) check_per_head(sink, "sink", scores, false);
  if (dropout_p != 0) {
    TORCH_CHECK_VALUE(seed.defined() && seed.scalar_type() == at::kLong && seed.dim() == 0,
                      "dropout takes a seed: a 0-dim torch.int64 tensor");
    check_device(seed, "seed", scores.device);
  }
}

std::string name_of(at::ScalarType type) {
  return "torch." + std::string(c10::getDtypeNames(type).first);
}

void check_device(const Tensor& tensor, const char* name, at::Device device) {
  TORCH_CHECK_VALUE(tensor.device() == device, name, " is on ", tensor.device(), "; it must be on ",
                    device, " with the scores");
}

void check_floating(const Tensor& tensor, const char* name) {
  TORCH_CHECK_TYPE(is_floating(tensor.scalar_type()), name, " got ", name_of(tensor.scalar_type()),
                   "; it takes torch.float16, torch.bfloat16, torch.float32 or torch.float64");
}

void check_result_type(at::ScalarType x_type, at::ScalarType y_type) {
  const bool half = x_type == at::kHalf || x_type == at::kBFloat16;
  TORCH_CHECK_TYPE(y_type == x_type || (half && y_type == at::kFloat), "scores of ",
                   name_of(x_type), " cannot have probabilities of ", name_of(y_type),
                   "; the kernels keep the type, or widen a half type to torch.float32");
}

void check_like(const Tensor& tensor, const char* name, const Tensor& model, const char* model_name,
                std::optional<at::ScalarType> dtype) {
  TORCH_CHECK_TYPE(!dtype || tensor.scalar_type() == *dtype, name, " got ",
                   name_of(tensor.scalar_type()), "; it takes ", model_name, "'s ",
                   name_of(dtype.value_or(tensor.scalar_type())));
  TORCH_CHECK_VALUE(tensor.sym_sizes() == model.sym_sizes(), name, " got shape ",
                    tensor.sym_sizes(), "; it takes ", model_name, "'s shape ", model.sym_sizes());
  check_device(tensor, name, model.device());
}

void check_broadcasts(c10::SymIntArrayRef shape, const char* name, c10::SymIntArrayRef scores) {
  if (broadcasts(shape, scores)) return;
  const bool per_key = shape.size() == 2 && scores.size() == 4 && equal(shape[0], scores[0]) &&
                       equal(shape[1], scores[3]);
  TORCH_CHECK_VALUE(false, name, " got shape ", shape, "; it must broadcast to the scores' shape ",
                    scores,
                    per_key ? c10::str(". For [B, Sk], pass ", name, "[:, None, None, :]") : "");
}

void check_writable(const Tensor& tensor, const char* name) {
  if (tensor.is_contiguous()) return;
  c10::SmallVector<std::pair<int64_t, int64_t>, 8> dims;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1) dims.emplace_back(tensor.stride(dim), tensor.size(dim));
  }
  std::sort(dims.begin(), dims.end());
  int64_t reach = 0;
  for (const auto& [stride, size] : dims) {
    TORCH_CHECK_VALUE(stride > reach, name, " overlaps itself (shape ", tensor.sizes(),
                      ", strides ", tensor.strides(),
                      "), so it cannot be written in place; pass a clone()");
    reach += stride * (size - 1);
  }
}

}  // namespace warpmax::ops
