// Brings a call's tensors into a layout that the kernels take, with as few copies as that allows.
#pragma once

#include <ATen/ops/empty_like.h>

#include "softmax/rows.h"

namespace warpmax::ops {

// The result, from allocate_scores(), decides. If its keys are not adjacent they are the columns of
// staged_plan.h, which only a GPU has kernels for. Any other call then fills a stand-in.
class KernelLayout {
 public:
  // `is_bare`: the call has no tensor for each row, such as statistics. The result may be
  // undefined.
  KernelLayout(const Tensor& result, const Values& options, bool is_bare)
      : result_(result), target_(result) {
    if (!result.defined() || has_adjacent_keys(result)) return;
    has_operands_ = options.has("hide") || options.has("bias");
    // With more dimensions, an operand's may not merge, and each launch would have gaps.
    as_columns_ = result.is_cuda() && is_bare && (!has_operands_ || result.dim() <= kAxes) &&
                  !window_of(options).bounded() && !options.has("alibi_slopes");
    target_ =
        as_columns_ ? merged(result) : allocate(result, result.sym_sizes(), result.scalar_type());
  }

  const Tensor& target() const { return target_; }

  // If it must be copied and `may_share`, the target holds the copy.
  Tensor input(const Tensor& tensor, bool may_share) const {
    if (!as_columns_) return with_adjacent_keys(tensor, may_share ? target_ : Tensor());
    if (is_laid_out_like_result(tensor)) return merged(tensor);
    const bool shares = may_share && tensor.dtype() == result_.dtype();
    return merged((shares ? result_ : at::empty_like(result_, tensor.options())).copy_(tensor));
  }

  void finish() const {
    if (!as_columns_ && !target_.is_same(result_)) result_.copy_(target_);
  }

 private:
  bool is_laid_out_like_result(const Tensor& tensor) const {
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      if (tensor.size(dim) != 1 && tensor.stride(dim) != result_.stride(dim)) return false;
    }
    return true;
  }

  // As [planes, columns, keys], unless an operand broadcasts against the dimensions as they are.
  Tensor merged(const Tensor& tensor) const {
    if (has_operands_) return tensor;
    const int64_t keys = result_.size(-1), columns = result_.stride(-1);
    return tensor.as_strided({tensor.numel() / (keys * columns), columns, keys},
                             {keys * columns, 1, columns});
  }

  Tensor result_;
  Tensor target_;
  bool has_operands_ = false;
  bool as_columns_ = false;
};

}  // namespace warpmax::ops
