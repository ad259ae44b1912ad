// The current GPU as the plans see it, with the environment's settings.
#include <charconv>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

#include "attention/launchers.h"
#include "warpmax/attention/cuda.h"

namespace warpmax::attention::cuda_backend {
namespace {

std::string_view setting(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

int free_multiprocessors(int all) {
  const std::string_view text = setting("WARPMAX_FREE_MULTIPROCESSORS");
  if (text.empty()) return 0;
  int count = -1;
  const char* end = std::from_chars(text.begin(), text.end(), count).ptr;
  if (end == text.end() && count >= 0 && count < all) return count;
  throw std::invalid_argument("WARPMAX_FREE_MULTIPROCESSORS got \"" + std::string(text) +
                              "\"; it takes a number from 0 to " + std::to_string(all - 1));
}

}  // namespace

cudaError_t current_device(Device& device) {
  int index = 0;
  int major = 0;
  int multiprocessors = 0;
  WARPMAX_TRY(cudaGetDevice(&index));
  WARPMAX_TRY(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index));
  WARPMAX_TRY(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index));
  const bool forced = setting("WARPMAX_ATTENTION_KERNEL") == "sm80";
  device.half_kernel = kHasSm90 && major == 9 && !forced ? Kernel::kSm90 : Kernel::kSm80;
  device.multiprocessors = multiprocessors - free_multiprocessors(multiprocessors);
  device.leaves_some_free = device.multiprocessors < multiprocessors;
  return cudaSuccess;
}

}  // namespace warpmax::attention::cuda_backend
