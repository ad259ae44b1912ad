// The C API's tangents, against central differences of its two passes in fp64.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <string>

#include "device_array.h"
#include "warpmax/warpmax.h"

namespace warpmax::testing {
namespace {

using Numbers = std::vector<double>;
using Inputs = std::array<Numbers, 3>;   // q, k and v
using Results = std::array<Numbers, 5>;  // out, lse and the gradients of q, k and v

constexpr int64_t kTokens = 150;
constexpr int64_t kSize = 40;

// Multiples of 1/32, which every type holds exactly.
Numbers random_tokens(int seed) {
  std::mt19937 engine(seed);
  Numbers numbers(kTokens * kSize);
  for (double& number : numbers) number = static_cast<int>(engine() % 129) / 32.0 - 2;
  return numbers;
}

warpmax_attention_params one_head(warpmax_dtype dtype) {
  return {sizeof(warpmax_attention_params), dtype, 1, 1, 1, kTokens, kTokens, kSize, kSize};
}

// It owns the tensors that its parameters point to.
template <class T>
struct Call {
  warpmax_attention_params params;
  std::vector<DeviceBytes> memory;

  Call(warpmax_dtype dtype, const Inputs& inputs) : params(one_head(dtype)) {
    params.q = tokens(inputs[0]);
    params.k = tokens(inputs[1]);
    params.v = tokens(inputs[2]);
    params.grad_out = tokens(random_tokens(0));
    for (warpmax_tensor* result :
         {&params.out, &params.tangent_out, &params.grad_q, &params.grad_k, &params.grad_v})
      *result = tokens(Numbers(kTokens * kSize, NAN));
    for (warpmax_tensor* result : {&params.lse, &params.tangent_lse})
      *result = {memory.emplace_back(upload<Accumulator<T>>(Numbers(kTokens, NAN))).data(), 0, 0,
                 1};
  }

  warpmax_tensor tokens(const Numbers& numbers) {
    return {memory.emplace_back(upload<T>(numbers)).data(), 0, 0, kSize};
  }

  void run(decltype(warpmax_attention_forward_workspace) measure,
           decltype(warpmax_attention_forward) pass) {
    ASSERT_EQ(measure(&params, &params.workspace_bytes), WARPMAX_OK) << warpmax_last_error();
    params.workspace =
        memory.emplace_back(std::vector<char>(params.workspace_bytes + 1, -1)).data();
    ASSERT_EQ(pass(&params, nullptr), WARPMAX_OK) << warpmax_last_error();
  }

  template <class Element = T>
  Numbers read(const warpmax_tensor& tensor) const {
    return std::ranges::find(memory, tensor.data, &DeviceBytes::data)->template read<Element>();
  }

  Results results(const warpmax_tensor& out, const warpmax_tensor& lse) const {
    return {read(out), read<Accumulator<T>>(lse), read(params.grad_q), read(params.grad_k),
            read(params.grad_v)};
  }
};

Results both_passes(Inputs inputs, const Inputs& direction, double step) {
  for (size_t which = 0; which < inputs.size(); ++which) {
    for (size_t at = 0; at < inputs[which].size(); ++at)
      inputs[which][at] += step * direction[which][at];
  }
  Call<double> call(WARPMAX_FLOAT64, inputs);
  call.run(warpmax_attention_forward_workspace, warpmax_attention_forward);
  call.run(warpmax_attention_backward_workspace, warpmax_attention_backward);
  return call.results(call.params.out, call.params.lse);
}

TEST(CAttentionTangents, AreThoseOfBothPasses) {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) GTEST_SKIP() << "needs a GPU";
  constexpr double kStep = 1e-5;
  const Inputs inputs{random_tokens(1), random_tokens(2), random_tokens(3)};
  const Inputs direction{random_tokens(4), random_tokens(5), random_tokens(6)};
  const Results after = both_passes(inputs, direction, kStep);
  const Results before = both_passes(inputs, direction, -kStep);

  Call<__half> call(WARPMAX_FLOAT16, inputs);
  call.params.tangent_q = call.tokens(direction[0]);
  call.params.tangent_k = call.tokens(direction[1]);
  call.params.tangent_v = call.tokens(direction[2]);
  call.run(warpmax_attention_tangents_workspace, warpmax_attention_tangents);
  const Results got = call.results(call.params.tangent_out, call.params.tangent_lse);
  for (size_t which = 0; which < got.size(); ++which) {
    double error = 0;
    double norm = 0;
    for (size_t at = 0; at < got[which].size(); ++at) {
      const double want = (after[which][at] - before[which][at]) / (2 * kStep);
      error += std::pow(got[which][at] - want, 2);
      norm += std::pow(want, 2);
    }
    EXPECT_LE(std::sqrt(error / norm), 2e-3) << "result " << which;
  }
}

TEST(CErrors, NameWhatTangentsDoNotTake) {
  alignas(16) char memory[16];
  const warpmax_tensor tensor{memory, 0, 0, 136};
  const auto error_after = [&](auto change) {
    warpmax_attention_params params = one_head(WARPMAX_FLOAT16);
    warpmax_score_options options{.struct_size = sizeof(options), .scale = 1};
    params.options = &options;
    params.q = params.k = params.v = params.out = params.tangent_out = params.grad_out = tensor;
    change(params, options);
    EXPECT_EQ(warpmax_attention_tangents(&params, nullptr), WARPMAX_BAD_ARGUMENT);
    const std::string message = warpmax_last_error();
    return message.substr(0, message.find(';'));
  };
  EXPECT_EQ(error_after([](auto& p, auto&) { p.dtype = WARPMAX_FLOAT32; }),
            "dtype got " + std::to_string(WARPMAX_FLOAT32));
  EXPECT_EQ(error_after([](auto& p, auto&) { p.value_size = 136; }),
            "the larger head size got 136");
  EXPECT_EQ(error_after([](auto& p, auto&) { p.keys = 0; }), "the sizes give no scores");
  EXPECT_EQ(error_after([](auto& p, auto&) { p.batch_invariant = 1; }),
            "tangents take no cache, batch_invariant, probs, row_maxima or grad_bias");
  EXPECT_EQ(error_after([](auto& p, auto&) { p.tangent_out = {}; }), "tangent_out.data is null");
  EXPECT_EQ(error_after([](auto&, auto& o) { o.softcap = 5; }), "softcap is set");
  EXPECT_EQ(error_after([](auto&, auto&) {}), "grad_q.data is null");
}

}  // namespace
}  // namespace warpmax::testing
