// What attention's dropout multiplies each score of a tile by, for the derivatives that are worked
// out in PyTorch's ops.
#include <ATen/Parallel.h>

#include <algorithm>

#include "back_end.h"
#include "op.h"
#include "score_options.h"
#include "warpmax/attention/plan/dropout_mask.h"
#ifdef WARPMAX_WITH_CUDA
#include "warpmax/attention/cuda.h"
#endif

namespace warpmax::ops {
namespace {

void write_mask(const attention::DropoutMask& mask, at::Device device) {
  check_back_end(device);
#ifdef WARPMAX_WITH_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    return check_launch(attention::cuda_backend::write(mask, c10::cuda::getCurrentCUDAStream()));
  }
#endif
  at::parallel_for(0, mask.words(), 1024, [&](int64_t begin, int64_t end) {
    for (int64_t word = begin; word < end; ++word) mask.write_word(word);
  });
}

Values dropout_factors_op(const Values& arguments) {
  const Tensor seed = arguments.tensor("seed");
  const std::vector<int64_t> first = arguments["first"].toIntVector();
  const std::vector<int64_t> size = arguments["size"].toIntVector();
  const at::ScalarType type = arguments["dtype"].toScalarType();
  check_options(arguments, {{}, type, seed.device()});
  TORCH_CHECK_VALUE(
      first.size() == kAxes && size.size() == kAxes &&
          std::ranges::all_of(first, [](int64_t at) { return at >= 0; }),
      "first and size take a batch, a head, a query and a key, none of them negative");

  const Tensor kept = allocate(seed, c10::fromIntArrayRefSlow(size), at::kBool);
  if (seed.is_meta() || kept.numel() == 0) return {{"factors", kept.to(type)}};
  attention::DropoutMask mask{
      .dropout = attention::Dropout::make(seed_of(arguments), dropout_p_of(arguments)),
      .kept = kept.mutable_data_ptr<bool>()};
  if (mask.dropout.seed == nullptr) return {{"factors", kept.to(type).fill_(1)}};
  std::ranges::copy(first, mask.first);
  std::ranges::copy(size, mask.size);
  write_mask(mask, seed.device());
  const double scale = arguments.has("dropout_scale") ? arguments["dropout_scale"].toDouble()
                                                      : mask.dropout.keep_scale.as<double>();
  return {{"factors", kept.to(type).mul_(scale)}};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpmax, library) {
  Op::define(library, "attention_dropout_factors",
             "Tensor seed, float dropout_p, float? dropout_scale, int[] first, int[] size, "
             "ScalarType dtype",
             {"factors"}, dropout_factors_op);
}

}  // namespace warpmax::ops
