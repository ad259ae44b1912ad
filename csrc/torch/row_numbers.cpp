#include "row_numbers.h"

#include <ATen/OpMathType.h>

#include "back_end.h"
#include "checks.h"
#include "score_options.h"

namespace warpmax::ops {
namespace {

constexpr int64_t kSeedBytes = sizeof(uint64_t);

c10::SymInt count_of(c10::SymIntArrayRef shape) {
  c10::SymInt count = 1;
  for (const c10::SymInt& size : shape) count *= size;
  return count;
}

Tensor rows_behind_seed(const Tensor& result, c10::SymIntArrayRef shape) {
  return result.narrow_symint(0, kSeedBytes / result.element_size(), count_of(shape))
      .view_symint(shape);
}

}  // namespace

RowNumbers RowNumbers::allocate(const Tensor& like, c10::SymIntArrayRef shape,
                                const Values& options) {
  const at::ScalarType type = at::toOpMathType(like.scalar_type());
  if (dropout_p_of(options) == 0) {
    const Tensor rows = ops::allocate(like, shape, type);
    return {rows, rows};
  }
  // A multiple of the seed's size, so that each of the results that vmap stacks starts aligned.
  const auto in_seed = static_cast<int64_t>(kSeedBytes / c10::elementSize(type));
  const c10::SymInt count = count_of(shape);
  const Tensor result = ops::allocate(like, {count + count % in_seed + in_seed}, type);
  if (like.is_meta()) return {result};
  if (count % in_seed != 0) result[-1].zero_();
  return {result, rows_behind_seed(result, shape), reinterpret_cast<uint64_t*>(address_of(result))};
}

// Cheaper than copy_(), with the views that it would need.
void RowNumbers::copy_seed(const Values& options) const {
  if (seed == nullptr) return;
#ifdef WARPMAX_WITH_CUDA
  if (result.is_cuda()) {
    const c10::cuda::CUDAGuard guard(result.device());
    return check_launch(cudaMemcpyAsync(seed, seed_of(options), kSeedBytes,
                                        cudaMemcpyDeviceToDevice,
                                        c10::cuda::getCurrentCUDAStream()));
  }
#endif
  check_back_end(result.device());
  *seed = *seed_of(options);
}

void take_row_numbers(Values& arguments, Name name, c10::SymIntArrayRef shape) {
  if (dropout_p_of(arguments) == 0 || !arguments.has(name)) return;
  const Tensor result = arguments.tensor(name);
  if (result.dim() != 1 || (shape.size() == 1 && known_equal(result.sym_size(0), shape[0]))) return;
  const Tensor seed = result.narrow(0, 0, kSeedBytes / result.element_size()).contiguous();
  arguments.set("seed", seed.view(at::kLong).select(0, 0));
  arguments.set(name, rows_behind_seed(result, shape));
}

}  // namespace warpmax::ops
