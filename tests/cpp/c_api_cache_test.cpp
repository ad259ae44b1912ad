// The C API's paged cache and batch invariance.
#include <gtest/gtest.h>

#include <cmath>
#include <string>

#include "device_array.h"
#include "warpmax/warpmax.h"

namespace warpmax::testing {
namespace {

using Numbers = std::vector<double>;

constexpr int64_t kSize = 8;
constexpr int64_t kPageSize = 16;

warpmax_attention_params one_head(int64_t queries, int64_t keys) {
  return {sizeof(warpmax_attention_params), WARPMAX_FLOAT16, 1, 1, 1, queries, keys, kSize, kSize};
}

warpmax_tensor tokens(const DeviceBytes& bytes, int64_t first = 0) {
  return {bytes.data() + first * kSize * sizeof(__half), kPageSize * kSize, 0, kSize};
}

void run(warpmax_attention_params params) {
  ASSERT_EQ(warpmax_attention_forward_workspace(&params, &params.workspace_bytes), WARPMAX_OK)
      << warpmax_last_error();
  const DeviceBytes workspace(std::vector<char>(params.workspace_bytes, -1));
  params.workspace = workspace.data();
  ASSERT_EQ(warpmax_attention_forward(&params, nullptr), WARPMAX_OK) << warpmax_last_error();
  require(cudaDeviceSynchronize());
}

TEST(CAttentionCache, DecodesToTheBitsOfAWholePass) {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) GTEST_SKIP() << "needs a GPU";
  constexpr int32_t kPages = 80;
  constexpr int64_t kLast = kPages * kPageSize - 3;  // the new token
  Numbers numbers((kLast + 1) * kSize);
  for (size_t at = 0; at < numbers.size(); ++at) numbers[at] = std::sin(0.37 * at * at);
  const auto x = upload<__half>(numbers);
  const auto whole_out = upload<__half>(Numbers(numbers.size(), NAN));
  const warpmax_score_options options{.struct_size = sizeof(options), .scale = 1, .causal = 1};
  warpmax_attention_params whole = one_head(kLast + 1, kLast + 1);
  whole.options = &options;
  whole.q = whole.k = whole.v = tokens(x);
  whole.out = tokens(whole_out);
  whole.batch_invariant = 1;
  run(whole);

  // The pages lie in reverse.
  std::vector<int32_t> pages(kPages);
  for (int32_t entry = 0; entry < kPages; ++entry) pages[entry] = kPages - 1 - entry;
  const auto place = [&](int64_t at) {
    return pages[at / (kPageSize * kSize)] * kPageSize * kSize + at % (kPageSize * kSize);
  };
  Numbers slots(kPages * kPageSize * kSize, NAN);
  for (int64_t at = 0; at < kLast * kSize; ++at) slots[place(at)] = numbers[at];
  const auto k_cache = upload<__half>(slots), v_cache = upload<__half>(slots);
  const auto out = upload<__half>(Numbers(kSize, NAN));
  const DeviceBytes table(pages), lengths(std::vector<int32_t>{kLast});
  warpmax_attention_params step = one_head(1, kPages * kPageSize);
  step.options = &options;
  step.q = step.new_k = step.new_v = tokens(x, kLast);
  step.k = tokens(k_cache);
  step.v = tokens(v_cache);
  step.out = tokens(out);
  step.batch_invariant = 1;
  step.cache_lengths = lengths.data();
  step.page_table = reinterpret_cast<const int32_t*>(table.data());
  step.pages = kPages;
  step.page_size = kPageSize;
  run(step);

  const Numbers want = whole_out.read<__half>();
  EXPECT_EQ(out.read<__half>(), Numbers(want.end() - kSize, want.end()));
  EXPECT_EQ(v_cache.read<__half>()[place(kLast * kSize)], x.read<__half>()[kLast * kSize]);
}

TEST(CErrors, NameWhatACacheLacks) {
  alignas(16) int32_t memory[8];
  const auto error_after = [&](auto change, auto call) {
    warpmax_attention_params params = one_head(1, 64);
    params.q = params.k = params.v = params.out = {memory, 128, 0, 8};
    params.cache_lengths = params.page_table = memory;
    params.pages = 4;
    params.page_size = kPageSize;
    change(params);
    EXPECT_EQ(call(&params, nullptr), WARPMAX_BAD_ARGUMENT);
    const std::string message = warpmax_last_error();
    return message.substr(0, message.find(';'));
  };
  const auto forward = [&](auto change) { return error_after(change, warpmax_attention_forward); };
  EXPECT_EQ(forward([](auto& p) { p.page_size = 8; }), "page_size got 8");
  EXPECT_EQ(forward([](auto& p) { p.page_size = 48; }), "page_size got 48");
  EXPECT_EQ(forward([](auto& p) { p.pages = -1; }), "pages got -1");
  EXPECT_EQ(forward([](auto& p) { p.new_k = p.q; }), "one of new_k.data and new_v.data is null");
  EXPECT_EQ(forward([](auto& p) { p.probs = p.q; }), "a cache takes no bias, hide or probs");
  EXPECT_EQ(forward([](auto& p) { p.hide_blocks = p.q; }),
            "a cache takes no ranges or hide_blocks");
  EXPECT_EQ(forward([](auto& p) { p.cache_lengths = nullptr; }),
            "page_table, new_k and new_v need cache_lengths");
  EXPECT_EQ(forward([](auto& p) {
              p.new_k = p.new_v = p.q;
              p.k.batch_stride = 0;
            }),
            "k got a stride of 0");
  EXPECT_EQ(error_after([](auto&) {}, warpmax_attention_backward), "cache_lengths is set");
}

}  // namespace
}  // namespace warpmax::testing
