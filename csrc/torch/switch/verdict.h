// What the switch decides for a call of PyTorch's: to take it, or why to leave it.
#pragma once

#include <cstdint>
#include <iterator>

namespace warpmax::ops {

enum class Verdict : uint8_t {
  kTaken,
  kTraced,
  kSubclass,
  kBackEndChosen,
  kNotServed,
  kCompiledDropout,
  // The rest are about speed.
  kTransformed,
  kDevice,
  kType,
  kShape,
  kOptions,
  kTooFewTiles,
};

// In that order, as the report gives them.
inline constexpr const char* kVerdictTexts[] = {
    "",
    "traced, exported or under a dispatch mode",
    "a tensor subclass, or a special kind of tensor",
    "sdpa_kernel has chosen the back ends",
    "arguments that warpmax does not serve",
    "dropout under torch.compile",
    "not known to be faster under torch.func",
    "not known to be faster on this device",
    "not known to be faster in this type",
    "not known to be faster at this shape",
    "not known to be faster with these options",
    "too little work to fill the GPU",
};
static_assert(std::size(kVerdictTexts) == static_cast<size_t>(Verdict::kTooFewTiles) + 1);

}  // namespace warpmax::ops
