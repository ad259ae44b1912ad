#include "arguments.h"
#include "warpmax/softmax/cuda.h"

namespace warpmax::c_api {
namespace {

class TokenCall {
 public:
  explicit TokenCall(const warpmax_token_params* given)
      : given_(read_struct(given, "params", offsetof(warpmax_token_params, loss) + sizeof(void*))) {
    constexpr int64_t kMost = int64_t{1} << 40;
    require_size(params_.size[kBatch] = given_.batch, "batch", 0, kMost);
    params_.size[kHead] = 1;
    require_size(params_.size[kQuery] = given_.tokens, "tokens", 0, kMost);
    require_size(params_.size[kKey] = given_.classes, "classes", 1, kMost);
    require(1.0 * given_.batch * given_.tokens * given_.classes <= kMost,
            "the sizes give more than ", kMost, " logits");
    params_.x_type = params_.y_type = dtype_of(given_.dtype);
    const warpmax_score_options options = read_options(given_.options, 1);
    set_options(params_, options, params_.x_type, params_.size);
    const ActiveOptions active = params_.active();
    require(!active.bias && !active.hide && !active.position_term && !params_.sink &&
                !window_of(options).bounded() && options.dropout_p == 0,
            "the token sums take no option but a scale and a softcap");
    params_.band = Band::make(given_.tokens, given_.classes, {});
    tokens_.ignore_index = given_.ignore_index;
    require_size(tokens_.first_class = given_.first_class, "first_class", 0, INT64_MAX);
    require_size(tokens_.classes = given_.total_classes, "total_classes", 0, INT64_MAX);
    if (is_empty()) return;

    require(given_.target != nullptr, "target is null");
    require(given_.max != nullptr, "max is null");
    const int working = working_bytes(params_.x_type);
    params_.x = by_class(given_.logits, "logits");
    tokens_.target = per_token(given_.target, "target", sizeof(int64_t));
    tokens_.class_weight =
        view_of({const_cast<void*>(given_.class_weight)}, "class_weight", working, {1, 1, 1});
    tokens_.max = per_token(given_.max, "max", working);
    tokens_.weight_sum = per_token(given_.weight_sum, "weight_sum", working);
    tokens_.target_score = per_token(given_.target_score, "target_score", working);
    tokens_.score_sum = per_token(given_.score_sum, "score_sum", working);
    tokens_.moment = per_token(given_.moment, "moment", working);
    tokens_.loss = per_token(given_.loss, "loss", working);
  }

  void forward(cudaStream_t stream) const {
    if (is_empty()) return;
    require(given_.weight_sum != nullptr, "weight_sum is null");
    require(given_.target_score != nullptr, "target_score is null");
    require_success(softmax::cuda_backend::token_sums(params_, tokens_, stream));
  }

  void backward(cudaStream_t stream) {
    if (is_empty()) return;
    params_.grad_x = by_class(given_.grad_logits, "grad_logits");
    require_writable(params_.grad_x, "grad_logits", {given_.batch, 1, given_.tokens});
    require_success(softmax::cuda_backend::token_sums_backward(params_, tokens_, stream));
  }

 private:
  bool is_empty() const { return given_.batch == 0 || given_.tokens == 0; }

  View by_class(const warpmax_tensor& tensor, const char* name) const {
    require(tensor.data != nullptr, name, ".data is null");
    return view_of(tensor, name, size_of(params_.x_type), {given_.batch, 1, given_.tokens});
  }

  View per_token(const void* data, const char* name, int element_bytes) const {
    return view_of({const_cast<void*>(data), given_.tokens, 0, 1}, name, element_bytes,
                   {given_.batch, 1, given_.tokens});
  }

  warpmax_token_params given_;
  softmax::Params params_;
  softmax::TokenParams tokens_;
};

}  // namespace
}  // namespace warpmax::c_api

warpmax_status warpmax_token_sums_forward(const warpmax_token_params* params, cudaStream_t stream) {
  return warpmax::c_api::guarded([&] { warpmax::c_api::TokenCall(params).forward(stream); });
}

warpmax_status warpmax_token_sums_backward(const warpmax_token_params* params,
                                           cudaStream_t stream) {
  return warpmax::c_api::guarded([&] { warpmax::c_api::TokenCall(params).backward(stream); });
}
