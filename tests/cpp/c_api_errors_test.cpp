// The C API's argument checks. No kernel is launched, so these need no GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <string>

#include "warpmax/warpmax.h"

namespace warpmax::testing {
namespace {

TEST(CErrors, NameTheArgument) {
  alignas(16) char memory[32];
  const warpmax_tensor tensor{memory, 64, 8, 16};
  const warpmax_attention_params good{
      sizeof(good), WARPMAX_FLOAT16, 1, 2, 1, 4, 4, 8, 8, nullptr, tensor, tensor, tensor, tensor};
  const auto error_after = [&](auto change) {
    warpmax_attention_params params = good;
    warpmax_score_options options{.struct_size = sizeof(options), .scale = 1};
    params.options = &options;
    change(params, options);
    EXPECT_EQ(warpmax_attention_forward(&params, nullptr), WARPMAX_BAD_ARGUMENT);
    const std::string message = warpmax_last_error();
    return message.substr(0, message.find(';'));
  };
  EXPECT_EQ(error_after([](auto& p, auto&) { p.struct_size = 0; }), "params->struct_size got 0");
  EXPECT_EQ(error_after([](auto& p, auto&) { p.dtype = 0; }), "dtype got 0");
  EXPECT_EQ(error_after([](auto& p, auto&) { p.key_heads = 0; }), "key_heads got 0");
  EXPECT_EQ(error_after([](auto& p, auto&) { p.head_size = 12; }), "head_size got 12");
  EXPECT_EQ(error_after([](auto& p, auto&) { p.value_size = 520; }), "value_size got 520");
  EXPECT_EQ(error_after([](auto& p, auto&) { p.v.data = nullptr; }), "v.data is null");
  EXPECT_EQ(error_after([](auto& p, auto&) { p.k.row_stride = 12; }),
            "k has rows off a 16-byte boundary");
  EXPECT_EQ(error_after([](auto& p, auto&) { p.q.row_stride = -8; }), "q got the stride -8");
  EXPECT_EQ(error_after([](auto& p, auto&) { p.out.row_stride = 0; }), "out got a stride of 0");
  EXPECT_EQ(error_after([&](auto& p, auto&) { p.cu_seqlens_q = memory; }),
            "one of cu_seqlens_q and cu_seqlens_k is null");
  EXPECT_EQ(error_after([](auto&, auto& o) { o.scale = NAN; }), "scale got nan");
  EXPECT_EQ(error_after([](auto&, auto& o) { o.dropout_p = 0.5; }), "dropout_seed is null");
  EXPECT_EQ(error_after([](auto&, auto& o) { o.has_window = o.window_left = -2; }),
            "window_left got -2");

  EXPECT_EQ(warpmax_softmax_forward(nullptr, nullptr), WARPMAX_BAD_ARGUMENT);
  EXPECT_STREQ(warpmax_last_error(), "params is null");
}

TEST(CErrors, RunMhaPrintsAndReturns) {
  ::testing::internal::CaptureStderr();
  run_mha(nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, 0, 0, 0, 0, 0, 0, 0, 0, 0,
          0, 0, 0, 1, 1, 1, 12, 32, 1, 4, 4, 128, 128, 0);
  const std::string message = "head_size got 12; half types take a multiple of 8";
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "warpmax: run_mha failed: " + message + "\n");
  EXPECT_EQ(warpmax_last_error(), message);
}

// Sizes and strides at and past every limit. UBSan sees a check that overflows on one.
class CExtremes : public ::testing::Test {
 protected:
  static constexpr int kTrials = 20000;

  // Mostly the usual value, so that later checks are reached too.
  int64_t number(int64_t usual) {
    constexpr int64_t kExtremes[] = {INT64_MIN, -1,        0,         1,         1 << 20,
                                     1 << 29,   INT32_MAX, 1LL << 34, 1LL << 40, INT64_MAX};
    return engine_() % 4 == 0 ? kExtremes[engine_() % std::size(kExtremes)] : usual;
  }

  warpmax_tensor tensor() {
    if (engine_() % 8 != 0) return {memory_, 64, 8, 16};
    return {memory_ + engine_() % 3, number(64), number(8), number(16)};
  }

  warpmax_score_options options() {
    return {.struct_size = sizeof(warpmax_score_options),
            .scale = 1,
            .has_window = 1,
            .window_left = number(3),
            .window_right = number(-1)};
  }

  std::mt19937 engine_{0};
  alignas(16) char memory_[32] = {};
};

TEST_F(CExtremes, SoftmaxWithoutInputIsRefusedUnlessEmpty) {
  for (int trial = 0; trial < kTrials; ++trial) {
    const warpmax_score_options window = options();
    const warpmax_softmax_params params{.struct_size = sizeof(params),
                                        .dtype = WARPMAX_FLOAT32,
                                        .batch = number(0),
                                        .heads = number(2),
                                        .queries = number(3),
                                        .keys = number(trial % 2),
                                        .options = &window,
                                        .y = tensor(),
                                        .stats = memory_};
    const bool empty = std::min({params.batch, params.heads, params.queries, params.keys}) == 0;
    for (const auto call : {warpmax_softmax_forward, warpmax_softmax_backward}) {
      const warpmax_status status = call(&params, nullptr);
      ASSERT_TRUE(status == WARPMAX_BAD_ARGUMENT || (status == WARPMAX_OK && empty)) << trial;
    }
  }
}

TEST_F(CExtremes, AttentionPlansOnlyForSizesThatItCanCount) {
  int accepted = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const warpmax_score_options window = options();
    const bool ragged = trial % 2 == 0;
    warpmax_attention_params params{.struct_size = sizeof(params),
                                    .dtype = WARPMAX_BFLOAT16,
                                    .batch = number(2),
                                    .heads = number(2),
                                    .queries = number(4),
                                    .keys = number(4),
                                    .head_size = number(8),
                                    .value_size = 8,
                                    .options = &window,
                                    .cu_seqlens_q = ragged ? memory_ : nullptr,
                                    .cu_seqlens_k = ragged ? memory_ : nullptr,
                                    .total_queries = number(8),
                                    .total_keys = number(8)};
    params.key_heads = number(params.heads);
    for (warpmax_tensor* each : {&params.q, &params.k, &params.v, &params.out, &params.lse,
                                 &params.grad_out, &params.grad_q, &params.grad_k, &params.grad_v})
      *each = tensor();
    const auto rows = [&](int64_t heads, int64_t length, int64_t total) {
      return 1.0 * heads * (ragged ? 1.0 * total : 1.0 * params.batch * length);
    };
    for (const auto call :
         {warpmax_attention_forward_workspace, warpmax_attention_backward_workspace}) {
      size_t bytes = 0;
      if (call(&params, &bytes) == WARPMAX_BAD_ARGUMENT) continue;
      ++accepted;  // without a GPU, it is a CUDA error after all the checks
      ASSERT_LT(rows(params.heads, params.queries, params.total_queries), 0x1p40) << trial;
      ASSERT_LT(rows(params.key_heads, params.keys, params.total_keys), 0x1p40) << trial;
    }
  }
  EXPECT_GT(accepted, kTrials / 10);
}

}  // namespace
}  // namespace warpmax::testing
