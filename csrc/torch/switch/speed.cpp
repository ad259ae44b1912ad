// The calls that the benchmarks show to be at least as fast on our kernels.
#include "back_end.h"
#include "checks.h"
#include "switch/calls.h"
#include "warpmax/attention/plan/params.h"
#include "warpmax/attention/plan/tile_shapes.h"
#ifdef WARPMAX_WITH_CUDA
#include "warpmax/attention/cuda.h"
#endif

namespace warpmax::ops {
namespace {

// Attention.
constexpr int64_t kLargestFp32Size = 128;
constexpr int64_t kLargestShortRowBytes = 256;
constexpr int64_t kFewestTokens = 128;  // unless a sequence is short; fewer leave a tile half empty
// With less of both kinds of work, the host's time decides.
constexpr int64_t kFewestProducts = int64_t{1} << 32;
constexpr int64_t kFewestQueryNumbers = 1 << 24;
// Softmax.
constexpr int64_t kShortestRow = 64;
constexpr int64_t kLongestRow = 131072;
constexpr int64_t kFewestRows = 2048;
constexpr int64_t kFewestScores = 1 << 24;
constexpr int64_t kFewestLogarithms = 1 << 26;  // PyTorch is quicker at those than at softmax
constexpr int64_t kShortestFp32Logarithms = 32768;
// The loss, which is called through Python.
constexpr int64_t kFewestClasses = 1000;
constexpr int64_t kFewestLogits = 1 << 28;

// Of a GPU that runs Hopper's kernels. Any other device has 0.
int hopper_multiprocessors([[maybe_unused]] at::Device device) {
#ifdef WARPMAX_WITH_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    attention::Device gpu;
    check_launch(attention::cuda_backend::current_device(gpu));
    if (gpu.half_kernel == attention::Kernel::kSm90) return gpu.multiprocessors;
  }
#endif
  return 0;
}

bool suits_a_kernel(const SdpaCall& call) {
  const c10::SymInt size = call.query.sym_size(3);
  const c10::SymInt queries = call.query.sym_size(2);
  const c10::SymInt keys = call.key.sym_size(2);
  const int64_t largest =
      call.query.scalar_type() == at::kFloat ? kLargestFp32Size : attention::kMaxHeadSize;
  if (!known_at_least(largest, size) || !known_equal(size % 8, 0) ||
      !known_equal(size, call.value.sym_size(3)))
    return false;
  const bool is_short = known_at_least(attention::kShortTokens, queries) &&
                        known_at_least(attention::kShortTokens, keys) &&
                        known_at_least(kLargestShortRowBytes / call.query.element_size(), size);
  return is_short ||
         (known_at_least(queries, kFewestTokens) && known_at_least(keys, kFewestTokens));
}

}  // namespace

Verdict by_speed(const SdpaCall& call) {
  if (!call.query.is_cuda()) return Verdict::kDevice;
  if (call.query.scalar_type() == at::kDouble) return Verdict::kType;
  if (!suits_a_kernel(call)) return Verdict::kShape;
  // In fp32, PyTorch finds a bias's repeatable gradient sooner.
  if (call.mask.defined() && call.mask.scalar_type() == at::kFloat &&
      at::globalContext().deterministicAlgorithms())
    return Verdict::kOptions;
  if (hopper_multiprocessors(call.query.device()) == 0) return Verdict::kDevice;
  // Whether a backward pass will follow is not asked, as a checkpointed layer must take the same
  // route in both of its runs.
  const c10::SymInt numbers = call.query.sym_numel();
  const int64_t fewest_products = call.is_causal ? 2 * kFewestProducts : kFewestProducts;
  const bool is_large = known_at_least(numbers, kFewestQueryNumbers) ||
                        known_at_least(numbers * call.key.sym_size(2), fewest_products);
  return is_large ? Verdict::kTaken : Verdict::kTooFewTiles;
}

Verdict by_speed(const SoftmaxAlong& call) {
  const Tensor& x = call.x;
  if (!x.is_cuda()) return Verdict::kDevice;
  if (call.result_type != x.scalar_type() || call.result_type == at::kDouble) return Verdict::kType;
  if (x.numel() < (call.logarithm ? kFewestLogarithms : kFewestScores))
    return Verdict::kTooFewTiles;
  const bool is_fp32_logarithm = call.logarithm && call.result_type == at::kFloat;
  if (x.size(-1) < (is_fp32_logarithm ? kShortestFp32Logarithms : kShortestRow) ||
      x.size(-1) > kLongestRow || !x.is_contiguous())
    return Verdict::kShape;
  if (x.numel() / x.size(-1) < kFewestRows) return Verdict::kTooFewTiles;
  return hopper_multiprocessors(x.device()) == 0 ? Verdict::kDevice : Verdict::kTaken;
}

Verdict by_speed(const CrossEntropyCall& call) {
  const Tensor& logits = call.logits;
  if (!logits.is_cuda()) return Verdict::kDevice;
  if (logits.scalar_type() == at::kDouble) return Verdict::kType;
  if (call.weight.defined() || call.label_smoothing != 0) return Verdict::kOptions;
  if (logits.numel() < kFewestLogits) return Verdict::kTooFewTiles;
  if (logits.size(-1) < kFewestClasses || !logits.is_contiguous()) return Verdict::kShape;
  return hopper_multiprocessors(logits.device()) == 0 ? Verdict::kDevice : Verdict::kTaken;
}

}  // namespace warpmax::ops
