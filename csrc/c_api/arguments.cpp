#include "arguments.h"

#include <cfloat>
#include <cmath>
#include <cstdio>

namespace warpmax::c_api {
namespace {

thread_local char last_error[512];

}  // namespace

void set_last_error(const char* message) {
  std::snprintf(last_error, sizeof(last_error), "%s", message);
}

void require_success(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the caller's next launch would report it again
  throw std::runtime_error(cudaGetErrorString(status));
}

DType dtype_of(int32_t dtype) {
  require(dtype >= WARPMAX_FLOAT16 && dtype <= WARPMAX_FLOAT64, "dtype got ", dtype,
          "; it takes a warpmax_dtype");
  constexpr DType kTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
  return kTypes[dtype - WARPMAX_FLOAT16];
}

void require_size(int64_t size, const char* name, int64_t least, int64_t most) {
  require(size >= least && size <= most, name, " got ", size, "; it takes ", least, " to ", most);
}

View view_of(const warpmax_tensor& tensor, const char* name, int element_bytes,
             std::initializer_list<int64_t> batch_heads_rows) {
  View view;
  if (tensor.data == nullptr) return view;
  view.data = static_cast<char*>(tensor.data);
  require(reinterpret_cast<uintptr_t>(tensor.data) % element_bytes == 0, name,
          " is not aligned to its elements of ", element_bytes, " bytes");
  constexpr int64_t kMaxStride = (int64_t{1} << 35) - 1;  // TMA's limit, with room to spare
  const int64_t strides[] = {tensor.batch_stride, tensor.head_stride, tensor.row_stride};
  int axis = kBatch;
  for (const int64_t size : batch_heads_rows) {
    const int64_t stride = size > 1 ? strides[axis] : 0;
    require(stride >= 0 && stride <= kMaxStride, name, " got the stride ", stride,
            "; it takes 0 to ", kMaxStride);
    view.strides.along[axis++] = stride * element_bytes;
  }
  view.strides.along[kKey] = element_bytes;
  return view;
}

void require_writable(const View& view, const char* name,
                      std::initializer_list<int64_t> batch_heads_rows) {
  int axis = kBatch;
  for (const int64_t size : batch_heads_rows) {
    require(!view || size <= 1 || view.strides.along[axis] != 0, name,
            " got a stride of 0; a result cannot be broadcast");
    ++axis;
  }
}

warpmax_score_options read_options(const warpmax_score_options* given, double default_scale) {
  if (given == nullptr) return {.scale = default_scale};
  return read_struct(given, "options",
                     offsetof(warpmax_score_options, dropout_seed) + sizeof(void*));
}

void set_options(ScoreParams& params, const warpmax_score_options& options, DType type,
                 const int64_t (&size)[kAxes]) {
  const double largest = type == DType::kFloat64 ? DBL_MAX : FLT_MAX;
  require(std::abs(options.scale) <= largest, "scale got ", options.scale,
          "; it takes a number that is finite in the working precision");
  require(options.softcap == 0 || (options.softcap >= 1 / largest && options.softcap <= largest),
          "softcap got ", options.softcap, "; it takes 0 or a finite positive number");
  require(options.dropout_p >= 0 && options.dropout_p <= 1, "dropout_p got ", options.dropout_p,
          "; it takes a probability from 0 to 1");
  require(options.dropout_p == 0 || options.dropout_seed != nullptr,
          "dropout_seed is null; dropout takes a seed in device memory");

  params.scale = Real(options.scale);
  if (options.softcap != 0) params.set_softcap(options.softcap);
  params.bias_type = options.bias_is_float32 != 0 ? DType::kFloat32 : type;
  const auto rows = {size[kBatch], size[kHead], size[kQuery]};
  params.bias = view_of(options.bias, "bias", size_of(params.bias_type), rows);
  params.hide = view_of(options.hide, "hide", 1, rows);
  params.alibi_slopes = view_of(options.alibi_slopes, "alibi_slopes", working_bytes(type),
                                {size[kBatch], size[kHead]});
  params.sink = view_of({const_cast<void*>(options.sink), 0, 1, 0}, "sink", working_bytes(type),
                        {1, size[kHead]});
}

Window window_of(const warpmax_score_options& options) {
  const auto bound_of = [&](int64_t bound, const char* name) {
    if (options.has_window == 0 || bound == -1) return kUnbounded;
    require(bound >= 0, name, " got ", bound, "; it takes at least 0, or -1 for no bound");
    return bound;
  };
  const int64_t right = bound_of(options.window_right, "window_right");
  return {bound_of(options.window_left, "window_left"), options.causal != 0 ? 0 : right,
          options.align_top_left != 0};
}

}  // namespace warpmax::c_api

const char* warpmax_last_error() { return warpmax::c_api::last_error; }
