// The C API's logarithms, columns and token sums, against sums written out in double.
#include <gtest/gtest.h>

#include <cmath>
#include <string>

#include "device_array.h"
#include "warpmax/warpmax.h"

namespace warpmax::testing {
namespace {

using Numbers = std::vector<double>;

// Multiples of 1/8, which every type holds exactly.
Numbers wave(size_t count) {
  Numbers numbers(count);
  for (size_t at = 0; at < count; ++at) numbers[at] = static_cast<double>(at * at % 37) / 8 - 2;
  return numbers;
}

class CVocabulary : public ::testing::TestWithParam<int64_t> {
  void SetUp() override {
    int devices = 0;
    if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) GTEST_SKIP() << "needs a GPU";
  }
};

INSTANTIATE_TEST_SUITE_P(Keys, CVocabulary, ::testing::Values(5, 77, 9001));

TEST_P(CVocabulary, TakesLogarithmsAlongAnyDimension) {
  constexpr int64_t kPlanes = 2;
  const int64_t keys = GetParam();
  for (const int64_t columns : {1, 3, 131}) {
    const Numbers numbers = wave(kPlanes * keys * columns);
    const auto x = upload<float>(numbers, 1);
    const auto y = upload<float>(Numbers(numbers.size(), NAN));
    const auto grad_x = upload<float>(Numbers(numbers.size(), NAN));
    const auto tensor = [&](const DeviceBytes& bytes) {
      return warpmax_tensor{bytes.data(), keys * columns, 0, 1};
    };
    warpmax_softmax_params params{sizeof(params), WARPMAX_FLOAT32, 0, kPlanes, 1, columns, keys};
    params.x = params.grad_y = tensor(x);
    params.y = tensor(y);
    params.grad_x = tensor(grad_x);
    params.logarithm = 1;
    params.key_stride = columns;
    ASSERT_EQ(warpmax_softmax_forward(&params, nullptr), WARPMAX_OK) << warpmax_last_error();
    ASSERT_EQ(warpmax_softmax_backward(&params, nullptr), WARPMAX_OK) << warpmax_last_error();

    const Numbers logarithms = y.read<float>(), gradients = grad_x.read<float>();
    for (int64_t row = 0; row < kPlanes * columns; ++row) {
      const int64_t first = row / columns * keys * columns + row % columns;
      const int64_t end = first + keys * columns;
      double sum = 0, total = 0;
      for (int64_t at = first; at < end; at += columns) {
        sum += std::exp(numbers[at]);
        total += numbers[at];
      }
      for (int64_t at = first; at < end; at += columns) {
        ASSERT_NEAR(logarithms[at], numbers[at] - std::log(sum), 2e-5);
        ASSERT_NEAR(gradients[at], numbers[at] - std::exp(numbers[at]) / sum * total, 2e-5);
      }
    }
  }
}

TEST_P(CVocabulary, SumsTokensAndGivesTheirGradient) {
  const int64_t classes = GetParam();
  const std::vector<int64_t> ids{3, -1, classes};  // a class, an ignored token and a stray one
  const Numbers numbers = wave(3 * classes);
  const auto logits = upload<__half>(numbers, 1);
  const auto grad = upload<__half>(Numbers(numbers.size(), NAN));
  const DeviceBytes target(ids);
  const auto unwritten = [] { return upload<float>(Numbers(3, NAN)); };
  const auto max = unwritten(), weight_sum = unwritten(), target_score = unwritten(),
             loss = unwritten();
  warpmax_token_params params{sizeof(params), WARPMAX_FLOAT16, 1, 3, classes};
  params.logits = {logits.data(), 0, 0, classes};
  params.grad_logits = {grad.data(), 0, 0, classes};
  params.target = reinterpret_cast<const int64_t*>(target.data());
  params.ignore_index = -1;
  params.total_classes = classes;
  params.max = max.data();
  params.loss = loss.data();
  params.weight_sum = weight_sum.data();
  params.target_score = target_score.data();
  ASSERT_EQ(warpmax_token_sums_forward(&params, nullptr), WARPMAX_OK) << warpmax_last_error();

  double sum = 0;
  for (int64_t key = 0; key < classes; ++key) sum += std::exp(numbers[key]);
  const Numbers weights = weight_sum.read<float>();
  EXPECT_NEAR(max.read<float>()[0] + std::log(weights[0]), std::log(sum), 2e-5);
  EXPECT_EQ(target_score.read<float>(), (Numbers{numbers[3], 0, 0}));
  EXPECT_NEAR(loss.read<float>()[0], std::log(sum) - numbers[3], 2e-5);
  EXPECT_EQ(weights[1], 0);
  EXPECT_TRUE(std::isnan(weights[2]));

  const auto by_weight = upload<float>({1 / weights[0], 1, 0}),
             by_target = upload<float>({-1, 1, 0});
  params.weight_sum = by_weight.data();
  params.target_score = by_target.data();
  ASSERT_EQ(warpmax_token_sums_backward(&params, nullptr), WARPMAX_OK) << warpmax_last_error();
  const Numbers gradients = grad.read<__half>();
  for (int64_t at = 0; at < 3 * classes; ++at) {
    const double want = at < classes ? std::exp(numbers[at]) / sum - (at == 3 ? 1 : 0) : 0;
    ASSERT_NEAR(gradients[at], want, 0x1p-10 * std::abs(want) + 0x1p-24) << at;
  }
}

TEST(CVocabularyErrors, NameWhatIsRefused) {
  alignas(16) int64_t memory[4];
  const warpmax_tensor tensor{memory, 0, 0, 8};
  const warpmax_score_options causal{.struct_size = sizeof(causal), .scale = 1, .causal = 1};
  const auto error_of = [](auto function, auto params, auto change) {
    change(params);
    EXPECT_EQ(function(&params, nullptr), WARPMAX_BAD_ARGUMENT);
    return std::string(warpmax_last_error());
  };

  const warpmax_softmax_params rows{sizeof(rows), WARPMAX_FLOAT16, 0,     1, 1, 2, 8,
                                    nullptr,      tensor,          tensor};
  EXPECT_EQ(error_of(warpmax_softmax_forward, rows, [](auto& p) { p.key_stride = 2; }),
            "with key_stride, x must fill [n, keys, key_stride]");
  EXPECT_EQ(error_of(warpmax_softmax_forward, rows,
                     [&](auto& p) { p.logarithm = 1, p.options = &causal; }),
            "logarithm takes no causal rule, window, sink, dropout or stats");

  warpmax_token_params tokens{sizeof(tokens), WARPMAX_FLOAT16, 1, 2, 8, nullptr, tensor, memory};
  tokens.max = memory;
  const auto unchanged = [](auto&) {};
  EXPECT_EQ(error_of(warpmax_token_sums_forward, tokens, unchanged), "weight_sum is null");
  EXPECT_EQ(error_of(warpmax_token_sums_backward, tokens, unchanged), "grad_logits.data is null");
  EXPECT_EQ(error_of(warpmax_token_sums_forward, tokens, [](auto& p) { p.target = nullptr; }),
            "target is null");
  EXPECT_EQ(error_of(warpmax_token_sums_forward, tokens, [&](auto& p) { p.options = &causal; }),
            "the token sums take no option but a scale and a softcap");
}

}  // namespace
}  // namespace warpmax::testing
