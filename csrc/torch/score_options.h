// The score options as the ops receive them, and the checks on them and on the ops' tensors.
// Checks use symbolic sizes, so that tracing raises what running would.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <optional>

namespace warpmax::ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using WindowBound = std::optional<c10::SymInt>;

inline Tensor given(const OptionalTensor& tensor) { return tensor.value_or(Tensor()); }

inline Tensor allocate(const Tensor& like, c10::SymIntArrayRef shape, at::ScalarType type) {
  return at::empty_symint(shape, like.options().dtype(type));
}

// What the checks need to know of the scores, which attention never holds.
struct ScoresLike {
  c10::SymIntArrayRef shape;
  at::ScalarType type;
  at::Device device;

  static ScoresLike of(const Tensor& x) { return {x.sym_sizes(), x.scalar_type(), x.device()}; }
};

// Absent tensors are undefined. Causal is a window whose right bound is 0.
struct ScoreOptions {
  Tensor hide;
  Tensor bias;
  Tensor alibi_slopes;
  Tensor sink;
  Tensor seed;
  double scale = 1;
  std::optional<double> softcap;
  double dropout_p = 0;
  WindowBound left;
  WindowBound right;
  bool top_left = false;

  // Whether the backward pass needs x and row statistics, because y does not say enough.
  bool needs_stats() const { return softcap.has_value() || sink.defined() || dropout_p != 0; }

  // Raises unless the options suit the scores.
  void check(const ScoresLike& scores) const;
};

std::string name_of(at::ScalarType type);

void check_device(const Tensor& tensor, const char* name, at::Device device);

void check_floating(const Tensor& tensor, const char* name);

// x's own type, or fp32 for a half type.
void check_result_type(at::ScalarType x_type, at::ScalarType y_type);

// Same shape, device and, if given, dtype.
void check_like(const Tensor& tensor, const char* name, const Tensor& model, const char* model_name,
                std::optional<at::ScalarType> dtype);

void check_broadcasts(c10::SymIntArrayRef shape, const char* name, c10::SymIntArrayRef scores);

// Raises if two elements may share an address.
void check_writable(const Tensor& tensor, const char* name);

}  // namespace warpmax::ops
