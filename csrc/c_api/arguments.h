// What the C functions share: checks, conversions and the last error.
#pragma once

#include <cuda_runtime_api.h>

#include <cstring>
#include <sstream>
#include <stdexcept>

#include "warpmax/score/band.h"
#include "warpmax/score/options.h"
#include "warpmax/warpmax.h"

namespace warpmax::c_api {

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (condition) return;
  std::ostringstream text;
  (text << ... << message);
  throw std::invalid_argument(text.str());
}

void require_success(cudaError_t status);
void set_last_error(const char* message);

// Turns whatever call() throws into a status and the last error.
template <class Call>
warpmax_status guarded(const Call& call) noexcept {
  set_last_error("");
  try {
    call();
    return WARPMAX_OK;
  } catch (const std::invalid_argument& error) {
    set_last_error(error.what());
    return WARPMAX_BAD_ARGUMENT;
  } catch (const std::exception& error) {
    set_last_error(error.what());
    return WARPMAX_CUDA_ERROR;
  }
}

// A caller's struct, with zeros for the fields that its header did not have yet. `first_size` is
// where the fields of the struct's first release end.
template <class Struct>
Struct read_struct(const Struct* given, const char* name, size_t first_size) {
  require(given != nullptr, name, " is null");
  const size_t size = given->struct_size;
  require(size >= first_size && size <= sizeof(Struct), name, "->struct_size got ", size,
          "; it takes the struct's sizeof, which is ", sizeof(Struct), " in this library");
  Struct copy{};
  std::memcpy(&copy, given, size);
  return copy;
}

DType dtype_of(int32_t dtype);
inline int working_bytes(DType type) { return type == DType::kFloat64 ? 8 : 4; }

void require_size(int64_t size, const char* name, int64_t least, int64_t most);

// Axes of size 1 get a stride of 0. A present tensor must be aligned to its elements.
View view_of(const warpmax_tensor& tensor, const char* name, int element_bytes,
             std::initializer_list<int64_t> batch_heads_rows);

// Raises if two rows of a result could be the same memory because an axis is broadcast.
void require_writable(const View& view, const char* name,
                      std::initializer_list<int64_t> batch_heads_rows);

warpmax_score_options read_options(const warpmax_score_options* given, double default_scale);
void set_options(ScoreParams& params, const warpmax_score_options& options, DType type,
                 const int64_t (&size)[kAxes]);
Window window_of(const warpmax_score_options& options);

}  // namespace warpmax::c_api
