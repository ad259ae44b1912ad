// The bits that attention keeps for a fragment's scores: the band's and dropout's.
#include <gtest/gtest.h>

#include <set>

#include "warpmax/attention/plan/params.h"

namespace warpmax::attention {
namespace {

template <int kColumns>
void expect_band_bits(int lane, KeyRange<int> upper, KeyRange<int> lower) {
  FragmentBits<kColumns> bits{};
  bits.set_outside(lane, upper, lower);
  std::set<int> elements;
  for (int n = 0; n < kColumns / 2; ++n) {
    const int e = bits.nth_element(n);
    const int column = lane_column(lane) + column_of(e);
    ASSERT_EQ(bits[e], !(row_of(e) == 0 ? upper : lower).contains(column));
    ASSERT_LT(e, kColumns / 2);
    elements.insert(e);
  }
  ASSERT_EQ(elements.size(), kColumns / 2);
}

TEST(AttentionFragment, BandBitsMatchTheColumns) {
  for (int lane = 0; lane < 4; ++lane) {
    for (int begin = -11; begin < 140; ++begin) {
      for (int end = begin; end < 140; end += 5) {
        expect_band_bits<32>(lane, {begin, end}, {-kMaxLength, end + 8});
        expect_band_bits<64>(lane, {begin, kMaxLength}, {begin + 8, end});
        expect_band_bits<128>(lane, {begin, end}, {begin + 8, end + 8});
      }
    }
  }
}

TEST(AttentionDropout, DoesNotDependOnUnrolling) {
  const uint64_t seed = 42;
  int blocks = 0;
  for (const double rate : {0.5, 0.1, 0.01, 0.001}) {
    const Dropout dropout = Dropout::make(&seed, rate);
    EXPECT_EQ(dropout.blocks, ++blocks);
    for (uint32_t key = 0; key < 64 * 1024; key += 64) {
      uint32_t looped[1];
      uint32_t unrolled[1];
      dropout.draw(seed, 32, key, 5, looped);
      dropout.draw<2>(seed, 32, key, 5, unrolled);
      ASSERT_EQ(looped[0], unrolled[0]);
    }
  }
}

TEST(AttentionDropout, DoesNotDependOnTheTileShape) {
  const uint64_t seed = 42;
  const Dropout dropout = Dropout::make(&seed, 0.1);
  uint32_t wide[2];
  uint32_t narrow[1];
  dropout.draw(dropout.stream(1, 2), 32, 128, 5, wide);
  dropout.draw(dropout.stream(1, 2), 32, 192, 5, narrow);
  EXPECT_EQ(wide[1], narrow[0]);
  EXPECT_NE(wide[0], narrow[0]);
}

TEST(AttentionDropout, UsesFewDigitsAndKeepsItsRate) {
  const uint64_t seed = 42;
  EXPECT_EQ(Dropout::make(&seed, 0.1).blocks, 2);
  for (int step = 1; step < 1000; ++step) {
    const Dropout dropout = Dropout::make(&seed, step / 1000.0);
    EXPECT_NEAR(1 - 1 / dropout.keep_scale.as<double>(), step / 1000.0, 0.02 * step / 1000.0);
  }
}

}  // namespace
}  // namespace warpmax::attention
