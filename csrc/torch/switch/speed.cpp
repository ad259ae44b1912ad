// The calls that the benchmarks show to be at least as fast on our kernels.
#include "back_end.h"
#include "checks.h"
#include "switch/calls.h"
#ifdef WARPMAX_WITH_CUDA
#include "warpmax/attention/cuda.h"
#endif

namespace warpmax::ops {
namespace {

// Attention.
constexpr int64_t kFewestTokens = 192;  // shorter sequences leave most of a tile empty
constexpr int64_t kSmallestHead = 40;   // narrower ones are padded to 64
constexpr int64_t kTileTokens = 128;    // about what one block takes at a time
constexpr int64_t kFewestTilesPerBlock = 2;
constexpr int64_t kFewestProducts = int64_t{1} << 32;  // with fewer, the host's time decides
// Softmax.
constexpr int64_t kShortestRow = 64;
constexpr int64_t kLongestRow = 131072;
constexpr int64_t kFewestRows = 2048;
constexpr int64_t kFewestScores = 1 << 24;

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

bool suits_a_tile(const SdpaCall& call) {
  const c10::SymInt size = call.query.sym_size(3);
  // The backward pass rounds a size above 128 up to 256.
  const bool fills_a_head = known_at_least(128, size) || known_equal(size, 256);
  return known_at_least(size, kSmallestHead) && fills_a_head && known_equal(size % 8, 0) &&
         known_equal(size, call.value.sym_size(3)) &&
         known_at_least(call.query.sym_size(2), kFewestTokens) &&
         known_at_least(call.key.sym_size(2), kFewestTokens);
}

bool fills_the_gpu(const Tensor& tokens, int multiprocessors) {
  return known_at_least(tokens.sym_size(0) * tokens.sym_size(1) * tokens.sym_size(2),
                        kTileTokens * kFewestTilesPerBlock * multiprocessors);
}

}  // namespace

Verdict by_speed(const SdpaCall& call) {
  if (!call.query.is_cuda()) return Verdict::kDevice;
  if (call.query.element_size() != 2) return Verdict::kType;
  if (!suits_a_tile(call)) return Verdict::kShape;
  const int multiprocessors = hopper_multiprocessors(call.query.device());
  if (multiprocessors == 0) return Verdict::kDevice;
  // The forward pass shares out the queries, and the backward pass the keys. Whether one will
  // follow is not asked, as a checkpointed layer must take the same route in both of its runs.
  const bool fills = fills_the_gpu(call.query, multiprocessors) &&
                     fills_the_gpu(call.key, multiprocessors) &&
                     known_at_least(call.query.sym_numel() * call.key.sym_size(2), kFewestProducts);
  return fills ? Verdict::kTaken : Verdict::kTooFewTiles;
}

Verdict by_speed(const SoftmaxAlong& call) {
  const Tensor& x = call.x;
  if (!x.is_cuda() || call.logarithm) return Verdict::kDevice;
  if (call.result_type != x.scalar_type() || call.result_type == at::kDouble) return Verdict::kType;
  if (x.numel() < kFewestScores) return Verdict::kTooFewTiles;
  if (x.size(-1) < kShortestRow || x.size(-1) > kLongestRow || !x.is_contiguous())
    return Verdict::kShape;
  if (x.numel() / x.size(-1) < kFewestRows) return Verdict::kTooFewTiles;
  return hopper_multiprocessors(x.device()) == 0 ? Verdict::kDevice : Verdict::kTaken;
}

// A GPU has no kernels of ours for it, as it has none for log_softmax.
Verdict by_speed(const CrossEntropyCall& /*call*/) { return Verdict::kDevice; }

}  // namespace warpmax::ops
