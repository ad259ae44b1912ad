// Philox4x32-7 (Salmon, Moraes, Dror and Shaw, "Parallel Random Numbers: As Easy as 1, 2, 3").
// Seven rounds are the fewest that pass BigCrush; ten would make dropout bound by arithmetic.
// ATen's and cuRAND's versions are stateful, and neither is both constexpr and torch-free.
#pragma once

#include <cstdint>

#include "warpmax/core/integers.h"

namespace warpmax {

struct PhiloxBlock {
  uint32_t word[4];
};

WARPMAX_INLINE constexpr PhiloxBlock philox(PhiloxBlock counter, uint32_t key0, uint32_t key1) {
  WARPMAX_UNROLL
  for (int round = 0; round < 7; ++round) {
    constexpr uint32_t kFirst = 0xD2511F53;
    constexpr uint32_t kSecond = 0xCD9E8D57;
    const uint32_t* word = counter.word;
    counter = {{high_product(kSecond, word[2]) ^ word[1] ^ key0, kSecond * word[2],
                high_product(kFirst, word[0]) ^ word[3] ^ key1, kFirst * word[0]}};
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  return counter;
}

}  // namespace warpmax
