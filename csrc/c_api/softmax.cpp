#include <algorithm>

#include "arguments.h"
#include "warpmax/softmax/cuda.h"
#include "warpmax/softmax/plan/staged_plan.h"

namespace warpmax::c_api {
namespace {

class SoftmaxCall {
 public:
  explicit SoftmaxCall(const warpmax_softmax_params* given)
      : given_(read_struct(given, "params",
                           offsetof(warpmax_softmax_params, grad_sink) + sizeof(void*))) {
    constexpr int64_t kMost = int64_t{1} << 40;
    require_size(params_.size[kBatch] = given_.batch, "batch", 0, kMost);
    require_size(params_.size[kHead] = given_.heads, "heads", 0, kMost);
    require_size(params_.size[kQuery] = given_.queries, "queries", 0, kMost);
    require_size(params_.size[kKey] = given_.keys, "keys", 0, kMost);
    require(1.0 * given_.batch * given_.heads * given_.queries * given_.keys <= kMost,
            "the sizes give more than ", kMost, " scores");
    params_.x_type = params_.y_type = dtype_of(given_.dtype);
    if (given_.y_is_float32 != 0) {
      require(params_.x_type != DType::kFloat64, "y_is_float32 is for half types, and got float64");
      params_.y_type = DType::kFloat32;
    }
    const warpmax_score_options options = read_options(given_.options, 1);
    set_options(params_, options, params_.x_type, params_.size);
    params_.band = Band::make(given_.queries, given_.keys, window_of(options));
    params_.dropout = Dropout::make(options.dropout_seed, options.dropout_p);
    params_.logarithm = given_.logarithm != 0;
    require_size(given_.key_stride, "key_stride", 0, kMost);
    if (params_.logarithm || has_columns()) {
      require(!params_.band.bounded && !params_.sink && params_.dropout.seed == nullptr &&
                  given_.stats == nullptr,
              params_.logarithm ? "logarithm" : "key_stride",
              " takes no causal rule, window, sink, dropout or stats");
    }
    require(!has_columns() || !params_.active().position_term, "key_stride takes no ALiBi");
    if (is_empty()) return;  // and then nothing bounds the products below
    params_.position_strides = {{given_.heads * given_.queries * given_.keys,
                                 given_.queries * given_.keys, given_.keys, 1}};
    params_.stats = per_row(given_.stats, "stats", 2);
  }

  void forward(cudaStream_t stream) {
    if (is_empty()) return;
    params_.x = input(given_.x, "x", params_.x_type);
    params_.y = result(given_.y, "y", params_.y_type);
    require_success(softmax::cuda_backend::forward(params_, stream));
  }

  void backward(cudaStream_t stream) {
    if (is_empty()) return;
    params_.grad_y = input(given_.grad_y, "grad_y", params_.y_type);
    params_.grad_x = result(given_.grad_x, "grad_x", params_.x_type);
    require(given_.grad_sink == nullptr || params_.sink, "grad_sink needs a sink");
    require(!params_.active().transform || !(params_.logarithm || has_columns()),
            "with logarithm or key_stride, the backward pass takes no softcap");
    if (params_.active().transform || params_.sink || params_.dropout.seed != nullptr) {
      require(params_.stats.data != nullptr,
              "stats is null; a softcap, a sink and dropout need it");
      params_.x = input(given_.x, "x", params_.x_type);
      params_.grad_sink = per_row(given_.grad_sink, "grad_sink", 1);
    } else {
      params_.y = input(given_.y, "y", params_.y_type);
      params_.stats = {};
      static_cast<ScoreParams&>(params_) = {.scale = params_.scale};  // y says what the rest did
    }
    require_success(softmax::cuda_backend::backward(params_, stream));
  }

 private:
  bool is_empty() const { return std::ranges::min(params_.size) == 0; }
  bool has_columns() const { return given_.key_stride > 1; }

  View input(const warpmax_tensor& tensor, const char* name, DType type) const {
    require(tensor.data != nullptr, name, ".data is null");
    View view = view_of(tensor, name, size_of(type), {given_.batch, given_.heads, given_.queries});
    if (!has_columns()) return view;
    view.strides.along[kKey] = given_.key_stride * size_of(type);
    require(softmax::columns_of(params_, view, type) != 0, "with key_stride, ", name,
            " must fill [n, keys, key_stride]");
    return view;
  }

  View result(const warpmax_tensor& tensor, const char* name, DType type) const {
    const View view = input(tensor, name, type);
    require_writable(view, name, {given_.batch, given_.heads, given_.queries});
    if (params_.dropout.seed == nullptr) return view;
    bool in_order = reinterpret_cast<uintptr_t>(view.data) % 32 == 0;
    for (const Axis axis : {kBatch, kHead, kQuery}) {
      in_order &= params_.size[axis] == 1 ||
                  view.strides.along[axis] == params_.position_strides.along[axis] * size_of(type);
    }
    require(in_order, "with dropout, ", name, " must be contiguous, on a 32-byte boundary");
    return view;
  }

  View per_row(void* data, const char* name, int numbers) const {
    return view_of({data, given_.heads * given_.queries, given_.queries, 1}, name,
                   numbers * working_bytes(params_.x_type),
                   {given_.batch, given_.heads, given_.queries});
  }

  warpmax_softmax_params given_;
  softmax::Params params_;
};

}  // namespace
}  // namespace warpmax::c_api

warpmax_status warpmax_softmax_forward(const warpmax_softmax_params* params, cudaStream_t stream) {
  return warpmax::c_api::guarded([&] { warpmax::c_api::SoftmaxCall(params).forward(stream); });
}

warpmax_status warpmax_softmax_backward(const warpmax_softmax_params* params, cudaStream_t stream) {
  return warpmax::c_api::guarded([&] { warpmax::c_api::SoftmaxCall(params).backward(stream); });
}
