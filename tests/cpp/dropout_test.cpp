// Philox and the dropout rule.
#include "warpmax/softmax/plan/dropout.h"

#include <gtest/gtest.h>

#include <array>

namespace warpmax {
namespace {

using Words = std::array<uint32_t, 4>;

// The known answers that Random123, the authors' library, publishes for Philox4x32-7.
TEST(Philox, MatchesPublishedVectors) {
  EXPECT_EQ(std::to_array(philox({{0, 0, 0, 0}}, 0, 0).word),
            (Words{0x5f6fb709, 0x0d893f64, 0x4f121f81, 0x4f730a48}));
  EXPECT_EQ(std::to_array(philox({{~0U, ~0U, ~0U, ~0U}}, ~0U, ~0U).word),
            (Words{0x5207ddc2, 0x45165e59, 0x4d8ee751, 0x8c52f662}));
  EXPECT_EQ(
      std::to_array(
          philox({{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}}, 0xa4093822, 0x299f31d0).word),
      (Words{0x4dfccaba, 0x190a87f0, 0xc47362ba, 0xb6b5242a}));
}

constexpr uint64_t kSeed = 0x123456789ABCDEF;

template <int N>
bool keeps(uint64_t position, const Dropout& dropout) {
  return Draws<N>(kSeed, position - position % N).keeps(position % N, dropout);
}

TEST(Dropout, DoesNotDependOnHowPositionsAreGrouped) {
  const Dropout dropout = Dropout::make(&kSeed, 0.5);
  for (uint64_t position = (1ULL << 35) - 200; position < (1ULL << 35) + 200; ++position) {
    EXPECT_EQ(keeps<1>(position, dropout), keeps<8>(position, dropout));
    EXPECT_EQ(keeps<2>(position, dropout), keeps<8>(position, dropout));
    EXPECT_EQ(keeps<4>(position, dropout), keeps<8>(position, dropout));
  }
}

TEST(Dropout, UsesTheUpperBitsOfThePosition) {
  const Dropout dropout = Dropout::make(&kSeed, 0.5);
  int agreements = 0;
  for (uint64_t position = 0; position < 1000; ++position) {
    agreements += keeps<8>(position, dropout) == keeps<8>(position + (1ULL << 35), dropout);
  }
  EXPECT_NEAR(agreements, 500, 80);
}

TEST(Dropout, ScalesByTheRateItUses) {
  for (const double probability : {0.001, 0.1, 0.5, 0.999}) {
    const Dropout dropout = Dropout::make(&kSeed, probability);
    const double rate = (dropout.limit + 1.0) / 0x1p32;
    EXPECT_NEAR(rate, probability, 0x1p-17);
    EXPECT_DOUBLE_EQ(dropout.keep_scale.as<double>(), 1 / (1 - rate));
  }
}

TEST(Dropout, HandlesBothExtremes) {
  EXPECT_EQ(Dropout::make(&kSeed, 1e-9).seed, nullptr);
  const Dropout all = Dropout::make(&kSeed, 1.0);
  EXPECT_EQ(all.limit, UINT32_MAX);
  EXPECT_EQ(all.keep_scale.as<float>(), 0.0F);
}

}  // namespace
}  // namespace warpmax
