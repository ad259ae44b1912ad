// Checks on the ops' tensors. They use symbolic sizes, so that tracing raises what running would.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace warpmax::ops {

using at::Tensor;

inline bool known_equal(const c10::SymInt& a, const c10::SymInt& b) {
  return TORCH_GUARD_OR_FALSE(a.sym_eq(b));
}

inline bool known_at_least(const c10::SymInt& a, const c10::SymInt& b) {
  return TORCH_GUARD_OR_FALSE(a.sym_ge(b));
}

// Of the four types that the kernels take.
bool is_floating(at::ScalarType type);

bool broadcasts(c10::SymIntArrayRef shape, c10::SymIntArrayRef scores);

std::string name_of(at::ScalarType type);

void check_device(const Tensor& tensor, const char* name, at::Device device);

void check_floating(const Tensor& tensor, const char* name);

// Same shape, device and, if given, dtype.
void check_like(const Tensor& tensor, const char* name, const Tensor& model, const char* model_name,
                std::optional<at::ScalarType> dtype);

void check_broadcasts(c10::SymIntArrayRef shape, const char* name, c10::SymIntArrayRef scores);

// Unless two elements may share an address.
bool is_writable(const Tensor& tensor);
void check_writable(const Tensor& tensor, const char* name);

// Raises if the storage was freed or shrunk, as FSDP does between uses of a parameter.
void check_has_memory(const Tensor& tensor, const char* name);

}  // namespace warpmax::ops
