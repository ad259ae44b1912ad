// libwarpmax through its C header, against sums written out in double.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <random>

#include "device_array.h"
#include "warpmax/warpmax.h"

namespace warpmax::testing {
namespace {

using Numbers = std::vector<double>;

// Multiples of 1/32, which every type holds exactly.
Numbers random_numbers(size_t count) {
  std::mt19937 engine(count);
  Numbers numbers(count);
  for (double& number : numbers) number = static_cast<int>(engine() % 129) / 32.0 - 2;
  return numbers;
}

DeviceBytes poisoned(size_t bytes) { return DeviceBytes(std::vector<char>(bytes + 1, -1)); }

// Causal attention with the top-left diagonal, on tokens packed as [token, head, feature].
struct Problem {
  static constexpr int kHeads = 4;
  static constexpr int kKeyHeads = 2;
  static constexpr double kScale = 0.125;

  std::vector<int32_t> query_offsets;
  std::vector<int32_t> key_offsets;
  int size;
  bool causal = true;
  Numbers q = random_numbers(query_offsets.back() * kHeads * size);
  Numbers k = random_numbers(key_offsets.back() * kKeyHeads * size + 1);
  Numbers v = random_numbers(key_offsets.back() * kKeyHeads * size + 2);

  int batch() const { return static_cast<int>(query_offsets.size()) - 1; }

  // Of q, k, v and a key bias, for one sequence whose out has q's numbers as its gradient.
  std::array<Numbers, 4> gradients(const Numbers& probs) const {
    const int queries = query_offsets[1];
    const int keys = key_offsets[1];
    std::array<Numbers, 4> sums{Numbers(q.size()), Numbers(k.size()), Numbers(v.size()),
                                Numbers(keys)};
    for (int row = 0; row < queries * kHeads; ++row) {
      const double* p = &probs[(row % kHeads * queries + row / kHeads) * keys];
      const auto at = [&](int key) { return (key * kKeyHeads + row % kHeads / 2) * size; };
      Numbers grads(keys);
      double dot = 0;
      for (int key = 0; key < keys; ++key) {
        for (int d = 0; d < size; ++d) grads[key] += q[row * size + d] * v[at(key) + d];
        dot += p[key] * grads[key];
      }
      for (int key = 0; key < keys; ++key) {
        const double grad = p[key] * (grads[key] - dot);
        sums[3][key] += grad;
        for (int d = 0; d < size; ++d) {
          sums[0][row * size + d] += kScale * grad * k[at(key) + d];
          sums[1][at(key) + d] += kScale * grad * q[row * size + d];
          sums[2][at(key) + d] += p[key] * q[row * size + d];
        }
      }
    }
    return sums;
  }

  // `term` gives what is added to a key's score. lse is [batch, head, most_queries].
  template <class Term>
  void expect(const Numbers& out, const Numbers& lse, int most_queries, double tolerance,
              Term term) const {
    for (int b = 0; b < batch(); ++b) {
      for (int token = query_offsets[b]; token < query_offsets[b + 1]; ++token) {
        const int head = token % kHeads;
        const int query = token - query_offsets[b];
        const int row = (token * kHeads + head) * size;
        double sum = 0;
        Numbers values(size);
        for (int key = 0; key < key_offsets[b + 1] - key_offsets[b] && (!causal || key <= query);
             ++key) {
          const int at = ((key_offsets[b] + key) * kKeyHeads + head / 2) * size;
          double product = 0;
          for (int d = 0; d < size; ++d) product += q[row + d] * k[at + d];
          const double weight = std::exp(product * kScale + term(key));
          sum += weight;
          for (int d = 0; d < size; ++d) values[d] += weight * v[at + d];
        }
        for (int d = 0; d < size; ++d) {
          ASSERT_NEAR(out[row + d], values[d] / sum, tolerance)
              << "token " << token << ", feature " << d;
        }
        ASSERT_NEAR(lse[(b * kHeads + head) * most_queries + query], std::log(sum), 1e-4);
      }
    }
  }
};

class OnGpu : public ::testing::Test {
  void SetUp() override {
    int devices = 0;
    if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) GTEST_SKIP() << "needs a GPU";
  }
};

// By kernel and head size.
class CAttention : public OnGpu,
                   public ::testing::WithParamInterface<std::tuple<const char*, int>> {
 protected:
  CAttention() { setenv("WARPMAX_ATTENTION_KERNEL", std::get<0>(GetParam()), 1); }
  ~CAttention() override { unsetenv("WARPMAX_ATTENTION_KERNEL"); }

  static int size() { return std::get<1>(GetParam()); }

  static void check_run_mha(const Problem& problem, bool ragged, int queries, int keys) {
    const DeviceBytes q = upload<__half>(problem.q);
    const DeviceBytes k = upload<__half>(problem.k);
    const DeviceBytes v = upload<__half>(problem.v);
    const DeviceBytes out = upload<__half>(Numbers(problem.q.size(), NAN));
    const DeviceBytes lse =
        upload<float>(Numbers(problem.batch() * Problem::kHeads * queries, NAN));
    const DeviceBytes query_offsets(problem.query_offsets);
    const DeviceBytes key_offsets(problem.key_offsets);
    const auto offsets = [&](const DeviceBytes& bytes) {
      return ragged ? reinterpret_cast<int32_t*>(bytes.data()) : nullptr;
    };
    const int d = problem.size;
    const int row = Problem::kHeads * d;
    const int key_row = Problem::kKeyHeads * d;
    const int batch = ragged ? 0 : queries * row;
    const int key_batch = ragged ? 0 : keys * key_row;
    run_mha(q.data(), k.data(), v.data(), out.data(), lse.data(), offsets(query_offsets),
            offsets(key_offsets), batch, key_batch, key_batch, batch, row, key_row, key_row, row, d,
            d, d, d, problem.batch(), Problem::kHeads, Problem::kKeyHeads, d, d, Problem::kScale,
            queries, keys, queries, keys, problem.causal);
    ASSERT_STREQ(warpmax_last_error(), "");
    problem.expect(out.read<__half>(), lse.read<float>(), queries, 2e-3, [](int) { return 0; });
  }

  // One sequence with a key mask, a key bias, probs and a workspace.
  template <class T>
  static void check_options(warpmax_dtype dtype, int queries, int keys, double tolerance,
                            bool with_backward) {
    const Problem problem{{0, queries}, {0, keys}, size(), false};
    const Numbers bias = random_numbers(keys);
    std::vector<uint8_t> hide(keys);
    for (int key = 0; key < keys; ++key) hide[key] = key % 5 == 1 || key / 256 == 1;
    const DeviceBytes q = upload<T>(problem.q);
    const DeviceBytes k = upload<T>(problem.k);
    const DeviceBytes v = upload<T>(problem.v);
    const DeviceBytes device_bias = upload<T>(bias);
    const DeviceBytes device_hide(hide);
    const DeviceBytes out = upload<T>(Numbers(problem.q.size(), NAN));
    const DeviceBytes lse = upload<Accumulator<T>>(Numbers(Problem::kHeads * queries, NAN));
    const DeviceBytes probs = upload<T>(Numbers(Problem::kHeads * queries * keys, NAN));

    const warpmax_score_options options{.struct_size = sizeof(options),
                                        .scale = Problem::kScale,
                                        .bias = {device_bias.data()},
                                        .hide = {device_hide.data()}};
    const int64_t d = size();
    warpmax_attention_params params{.struct_size = sizeof(params),
                                    .dtype = dtype,
                                    .batch = 1,
                                    .heads = Problem::kHeads,
                                    .key_heads = Problem::kKeyHeads,
                                    .queries = queries,
                                    .keys = keys,
                                    .head_size = d,
                                    .value_size = d,
                                    .options = &options,
                                    .q = {q.data(), 0, d, Problem::kHeads * d},
                                    .k = {k.data(), 0, d, Problem::kKeyHeads * d},
                                    .v = {v.data(), 0, d, Problem::kKeyHeads * d},
                                    .out = {out.data(), 0, d, Problem::kHeads * d},
                                    .lse = {lse.data(), 0, queries, 1},
                                    .probs = {probs.data(), 0, queries * keys, keys}};
    ASSERT_EQ(warpmax_attention_forward_workspace(&params, &params.workspace_bytes), WARPMAX_OK);
    const DeviceBytes workspace = poisoned(params.workspace_bytes);
    for (char* memory : {workspace.data(), static_cast<char*>(nullptr)}) {
      params.workspace = memory;
      ASSERT_EQ(warpmax_attention_forward(&params, nullptr), WARPMAX_OK) << warpmax_last_error();
      problem.expect(out.read<T>(), lse.read<Accumulator<T>>(), queries, tolerance,
                     [&](int key) { return hide[key] != 0 ? -INFINITY : bias[key]; });
    }
    double total = 0;
    for (const double probability : probs.read<T>()) total += probability;
    EXPECT_NEAR(total / (Problem::kHeads * queries), 1, tolerance);
    if (!with_backward) return;
    for (const bool deterministic : {false, true}) {
      params.deterministic = deterministic;
      check_backward<T>(params, problem, probs.read<T>(), tolerance);
    }
  }

  // The gradient of out is q's numbers.
  template <class T>
  static void check_backward(warpmax_attention_params params, const Problem& problem,
                             const Numbers& probs, double tolerance) {
    const DeviceBytes grad_q = upload<T>(Numbers(problem.q.size(), NAN));
    const DeviceBytes grad_k = upload<T>(Numbers(params.keys * params.k.row_stride, NAN));
    const DeviceBytes grad_v = upload<T>(Numbers(params.keys * params.v.row_stride, NAN));
    const DeviceBytes grad_bias = upload<Accumulator<T>>(Numbers(params.keys));
    const auto like = [](warpmax_tensor tensor, const DeviceBytes& bytes) {
      tensor.data = bytes.data();
      return tensor;
    };
    params.grad_out = params.q;
    params.grad_q = like(params.q, grad_q);
    params.grad_k = like(params.k, grad_k);
    params.grad_v = like(params.v, grad_v);
    params.grad_bias = {grad_bias.data()};
    ASSERT_EQ(warpmax_attention_backward_workspace(&params, &params.workspace_bytes), WARPMAX_OK);
    const DeviceBytes workspace = poisoned(params.workspace_bytes);
    params.workspace = workspace.data();
    ASSERT_EQ(warpmax_attention_backward(&params, nullptr), WARPMAX_OK) << warpmax_last_error();

    const auto want = problem.gradients(probs);
    const Numbers got[] = {grad_q.read<T>(), grad_k.read<T>(), grad_v.read<T>(),
                           grad_bias.read<Accumulator<T>>()};
    for (size_t which = 0; which < want.size(); ++which) {
      double error = 0;
      double norm = 0;
      for (size_t at = 0; at < got[which].size(); ++at) {
        error += std::pow(got[which][at] - want[which][at], 2);
        norm += std::pow(want[which][at], 2);
      }
      EXPECT_LE(std::sqrt(error / norm), tolerance) << "gradient " << which;
    }
  }
};

TEST_P(CAttention, RunMhaDense) {
  check_run_mha({{0, 150, 300}, {0, 270, 540}, size()}, false, 150, 270);
  check_run_mha({{0, 3}, {0, 131}, size(), false}, false, 3, 131);
}

TEST_P(CAttention, RunMhaRagged) {
  check_run_mha({{0, 200, 200, 201, 270}, {0, 130, 140, 150, 299}, size()}, true, 200, 149);
}

TEST_P(CAttention, MaskBiasAndSplitKeys) {
  check_options<__nv_bfloat16>(WARPMAX_BFLOAT16, 140, 528, 2e-2, false);
  check_options<__half>(WARPMAX_FLOAT16, 2, 3001, 2e-3, false);
}

TEST_P(CAttention, Backward) {
  check_options<__nv_bfloat16>(WARPMAX_BFLOAT16, 140, 528, 2e-2, true);
  check_options<__half>(WARPMAX_FLOAT16, 70, 301, 2e-3, true);
  check_options<float>(WARPMAX_FLOAT32, 70, 75, 1e-5, true);
  check_options<double>(WARPMAX_FLOAT64, 3, 75, 1e-12, true);
}

INSTANTIATE_TEST_SUITE_P(Kernels, CAttention,
                         ::testing::Combine(::testing::Values("default", "sm80"),
                                            ::testing::Values(40, 80, 96, 128, 256, 512)));

using CSoftmax = OnGpu;

TEST_F(CSoftmax, ForwardAndBackwardWithAndWithoutStats) {
  constexpr int kRows = 5;
  constexpr int kKeys = 77;
  const Numbers x = random_numbers(kRows * kKeys);
  const Numbers grad = random_numbers(kRows * kKeys + 1);
  const DeviceBytes device_x = upload<float>(x);
  const DeviceBytes device_grad = upload<float>(grad);
  const DeviceBytes y = upload<float>(Numbers(x.size(), NAN));
  const DeviceBytes grad_x = upload<float>(Numbers(x.size(), NAN));
  const DeviceBytes stats = poisoned(kRows * 2 * sizeof(float));
  const DeviceBytes sink = upload<float>({0.0});

  for (const bool has_sink : {false, true}) {
    const warpmax_score_options options{.struct_size = sizeof(options),
                                        .scale = 0.5,
                                        .causal = 1,
                                        .sink = has_sink ? sink.data() : nullptr};
    const warpmax_softmax_params params{.struct_size = sizeof(params),
                                        .dtype = WARPMAX_FLOAT32,
                                        .batch = 1,
                                        .heads = 1,
                                        .queries = kRows,
                                        .keys = kKeys,
                                        .options = &options,
                                        .x = {device_x.data(), 0, 0, kKeys},
                                        .y = {y.data(), 0, 0, kKeys},
                                        .stats = has_sink ? stats.data() : nullptr,
                                        .grad_y = {device_grad.data(), 0, 0, kKeys},
                                        .grad_x = {grad_x.data(), 0, 0, kKeys}};
    ASSERT_EQ(warpmax_softmax_forward(&params, nullptr), WARPMAX_OK) << warpmax_last_error();
    ASSERT_EQ(warpmax_softmax_backward(&params, nullptr), WARPMAX_OK) << warpmax_last_error();
    const Numbers got_y = y.read<float>();
    const Numbers got_grad = grad_x.read<float>();
    for (int row = 0; row < kRows; ++row) {
      const auto weight = [&](int key) {
        return key <= row + kKeys - kRows ? std::exp(0.5 * x[row * kKeys + key]) : 0;
      };
      double sum = has_sink ? 1 : 0;
      double dot = 0;
      for (int key = 0; key < kKeys; ++key) {
        sum += weight(key);
        dot += weight(key) * grad[row * kKeys + key];
      }
      for (int key = 0; key < kKeys; ++key) {
        const int at = row * kKeys + key;
        ASSERT_NEAR(got_y[at], weight(key) / sum, 1e-7);
        ASSERT_NEAR(got_grad[at], 0.5 * weight(key) / sum * (grad[at] - dot / sum), 1e-7);
      }
    }
  }
}

}  // namespace
}  // namespace warpmax::testing
