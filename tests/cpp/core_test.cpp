// Score rules, bands and integer helpers.
#include <gtest/gtest.h>

#include <limits>

#include "warpmax/score/band.h"
#include "warpmax/score/probability.h"

namespace warpmax {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kLowest = std::numeric_limits<float>::lowest();

ScoreParams softcap(double cap) {
  ScoreParams params;
  params.set_softcap(cap);
  return params;
}

PositionTerm<float> alibi(float slope) {
  ScoreParams params;
  params.alibi_slopes.data = reinterpret_cast<char*>(&slope);
  return {params, RowIndex<int>{}};
}

TEST(ScoreRules, ComputeTheirFormulas) {
  EXPECT_EQ(apply_scale(3.0F, -0.5F), -1.5F);
  EXPECT_EQ(apply_bias(3.0F, 0.25F), 3.25F);
  EXPECT_EQ(alibi(0.5F).added_to(3.0F, -4.0F), 1.0F);
  const auto capped = transform_score<double>(softcap(2), 3.0);
  EXPECT_DOUBLE_EQ(capped.score, 2 * std::tanh(1.5));
  EXPECT_NEAR(capped.derivative, 1 / std::pow(std::cosh(1.5), 2), 1e-15);
}

TEST(ScoreRules, KeepHiddenPositionsHidden) {
  for (const float scale : {2.0F, 0.0F, -2.0F}) EXPECT_EQ(apply_scale(-kInf, scale), -kInf);
  EXPECT_EQ(apply_scale<true>(-kInf, 1e-30F), -kInf);
  EXPECT_EQ(transform_score<float>(softcap(5), -kInf).score, -kInf);
  for (const float other : {1.0F, kInf, kNan}) {
    EXPECT_EQ(apply_bias(-kInf, other), -kInf);
    EXPECT_EQ(apply_bias(other, -kInf), -kInf);
    EXPECT_EQ(alibi(-other).added_to(-kInf, 3.0F), -kInf);
  }
}

TEST(Probability, LowestFloatIsVisibleAndMinusInfinityIsNot) {
  EXPECT_EQ(weight_of(kLowest, initial_max<float>()), 1.0F);
  EXPECT_EQ(weight_of(-kInf, initial_max<float>()), 0.0F);
  EXPECT_EQ(inverse_of_sum(0.0F), 0.0F);
}

TEST(Probability, NanReachesOnlyVisiblePositions) {
  EXPECT_EQ(probability_of(-kInf, {kNan, kNan}), 0.0F);
  EXPECT_TRUE(std::isnan(probability_of(1.0F, {kNan, kNan})));
  EXPECT_EQ(score_gradient(0.0F, kNan, kNan), 0.0F);
  EXPECT_EQ(score_gradient(0.5F, 3.0F, 1.0F), 1.0F);
}

void expect_band_matches_definition(int64_t queries, int64_t keys, int64_t left, int64_t right,
                                    bool top_left) {
  const Band band = Band::make(queries, keys, {left, right, top_left});
  for (int64_t query = 0; query < queries; ++query) {
    const auto whole = band.visible(query, keys);
    const auto sliced = band.for_queries(query, 1, keys).visible<int64_t>(0, keys);
    for (int64_t key = 0; key < keys; ++key) {
      const int64_t offset = key - query - (top_left ? 0 : keys - queries);
      const bool shows = offset >= -left && offset <= right;
      EXPECT_EQ(whole.contains(key), shows);
      EXPECT_EQ(sliced.contains(key), shows);
    }
  }
}

TEST(Band, MatchesItsDefinition) {
  const int64_t bounds[] = {0, 1, 4, 100, kUnbounded};
  for (const auto& [queries, keys] : {std::pair{1, 9}, {9, 1}, {5, 9}, {9, 5}, {7, 7}}) {
    for (const int64_t left : bounds) {
      for (const int64_t right : bounds) {
        expect_band_matches_definition(queries, keys, left, right, false);
        expect_band_matches_definition(queries, keys, left, right, true);
      }
    }
  }
}

TEST(Divisor, AgreesWithDivision) {
  constexpr uint32_t kLargest = (1U << 31) - 1;
  for (const uint32_t divisor : {1U, 2U, 3U, 7U, 197U, 65536U, 65537U, 1U << 30, kLargest}) {
    for (const uint32_t number :
         {0U, 1U, divisor - 1, divisor, 123456789U, kLargest - 1, kLargest}) {
      uint32_t quotient = number;
      EXPECT_EQ(Divisor(divisor).take_digit(quotient), number % divisor);
      EXPECT_EQ(quotient, number / divisor);
    }
  }
}

}  // namespace
}  // namespace warpmax
