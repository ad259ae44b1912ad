// Every compiled softmax kernel, without PyTorch, against plain loops in double. The cases come
// from the plan's own tables, so this is also the program to run under compute-sanitizer.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>
#include <set>
#include <tuple>

#include "device_array.h"
#include "warpmax/softmax/cuda.h"
#include "warpmax/softmax/plan/kernel_args.h"

namespace warpmax::softmax {
namespace {

using testing::DeviceBytes;
using testing::require;
using testing::upload;
using Numbers = std::vector<double>;

constexpr int64_t kHeads = 2;
constexpr int64_t kQueries = 3;
constexpr int64_t kRows = kHeads * kQueries;
constexpr uint64_t kSeed = 99;

template <class T>
constexpr DType kTypeOf = std::is_same_v<T, __half>          ? DType::kFloat16
                          : std::is_same_v<T, __nv_bfloat16> ? DType::kBFloat16
                          : std::is_same_v<T, float>         ? DType::kFloat32
                                                             : DType::kFloat64;

template <class T>
constexpr double kTolerance = std::is_same_v<T, __half>          ? 0x1p-10
                              : std::is_same_v<T, __nv_bfloat16> ? 0x1p-7
                              : std::is_same_v<T, float>         ? 2e-5
                                                                 : 1e-12;

// A forward and a backward call, with options that lead to a chosen variant.
struct Case {
  Variant variant;
  int64_t keys;
  bool from_x;  // with dropout and a sink
  cuda_backend::Limits limits = {};
  int64_t left_bound = keys - 2;

  bool general() const { return variant == Variant::kGeneral; }
  bool hides() const { return has(variant, Variant::kHide); }
  bool biased() const { return has(variant, Variant::kBias); }
  double scale() const { return general() ? -0.75 : 0.75; }
  bool logarithm() const { return variant == kLogVariant; }
  double softcap() const { return has(variant, Variant::kTransform) && from_x ? 4 : 0; }
  double slope() const { return has(variant, Variant::kPositionTerm) ? 0x1p-17 : 0; }
  double sink() const { return from_x ? 0.5 : -INFINITY; }
  Dropout dropout(const uint64_t* seed) const { return Dropout::make(seed, from_x ? 0.25 : 0); }
  Band band() const {
    return Band::make(kQueries, keys, logarithm() ? Window{} : Window{left_bound, 0});
  }
};

// `hide` and the bias are shared by the heads. All values are exact in every type.
struct Inputs {
  Numbers x, grad, bias;
  std::vector<uint8_t> hide;

  explicit Inputs(int64_t keys) {
    std::minstd_rand random(keys);
    const auto draw = [&](int64_t count) {
      Numbers numbers(count);
      for (double& number : numbers) number = static_cast<double>(random() % 128) / 32 - 2;
      return numbers;
    };
    x = draw(kRows * keys);
    grad = draw(kRows * keys);
    bias = draw(kQueries * keys);
    for (const double number : draw(kQueries * keys)) hide.push_back(number > 1 ? 0x80 : 0);
  }
};

struct Results {
  Numbers y, grad_x, grad_bias, grad_sink;
};

// Without dropout the backward pass starts from `saved_y`, as the kernels' does.
Results expected(const Case& test, const Inputs& in, const Numbers& saved_y) {
  const int64_t keys = test.keys;
  const Dropout dropout = test.dropout(&kSeed);
  Results out{Numbers(kRows * keys), Numbers(kRows * keys), Numbers(kQueries * keys), {}};
  for (int64_t row = 0; row < kRows; ++row) {
    const int64_t query = row % kQueries;
    const auto visible = test.band().visible(query, keys);
    Numbers p(keys), chain(keys, test.scale()), grad(keys);
    double sum = std::exp(test.sink());
    for (int64_t key = visible.begin; key < visible.end; ++key) {
      if (test.hides() && in.hide[query * keys + key] != 0) continue;
      double score = in.x[row * keys + key] * test.scale();
      if (test.softcap() != 0) {
        chain[key] /= std::pow(std::cosh(score / test.softcap()), 2);
        score = test.softcap() * std::tanh(score / test.softcap());
      }
      if (test.biased()) score += in.bias[query * keys + key];
      score -= test.slope() * static_cast<double>(std::abs(query + keys - kQueries - key));
      sum += p[key] = std::exp(score);
    }
    if (test.logarithm()) {
      const double total = std::reduce(&in.grad[row * keys], &in.grad[row * keys] + keys);
      for (int64_t key = 0, at = row * keys; key < keys; ++key, ++at) {
        out.y[at] = std::log(p[key] / sum);
        out.grad_x[at] = chain[key] * (in.grad[at] - std::exp(saved_y[at]) * total);
      }
      continue;
    }
    double dot = 0;
    for (int64_t key = 0, at = row * keys; key < keys; ++key, ++at) {
      const bool kept = !test.from_x || Draws<1>(kSeed, at).keeps(0, dropout);
      const double factor = kept ? dropout.keep_scale.as<double>() : 0;
      if (p[key] != 0) p[key] /= sum;
      out.y[at] = p[key] * factor;
      if (!test.from_x) p[key] = saved_y[at];
      grad[key] = in.grad[at] * factor;
      dot += p[key] * grad[key];
    }
    for (int64_t key = 0; key < keys; ++key) {
      out.grad_x[row * keys + key] = chain[key] * p[key] * (grad[key] - dot);
      out.grad_bias[query * keys + key] += p[key] * (grad[key] - dot);
    }
    if (test.from_x) out.grad_sink.push_back(-std::exp(test.sink()) / sum * dot);
  }
  return out;
}

using KernelName = std::tuple<Pass, Variant, int, int, bool>;

KernelName name_of(Pass pass, Variant variant, Shape shape) {
  return {pass, variant, shape.lanes, shape.vectors, shape.streams};
}

View view(const DeviceBytes& bytes, int64_t element_size, int64_t keys, bool shared = false) {
  const int64_t row = keys * element_size;
  return {bytes.data(), {{0, shared ? 0 : kQueries * row, row, element_size}}};
}

template <class X, class Y>
Results run(const Case& test, const Inputs& in, std::set<KernelName>& reached) {
  using Acc = Accumulator<X>;
  const int64_t keys = test.keys;
  const size_t skew = test.general() ? 1 : 0;
  const Numbers poison(kRows * keys, NAN);
  const auto x = upload<X>(in.x, skew), bias = upload<X>(in.bias, skew), grad_x = upload<X>(poison);
  const auto y = upload<Y>(poison), grad = upload<Y>(in.grad, skew);
  const auto slope = upload<Acc>({test.slope()}), sink = upload<Acc>({test.sink()});
  const auto stats = upload<Acc>(Numbers(2 * kRows, NAN)),
             row_dot = upload<Acc>(Numbers(kRows, NAN));
  const auto grad_sink = upload<Acc>(Numbers(kRows, NAN));
  const auto grad_bias = upload<Acc>(Numbers(kQueries * keys));
  const DeviceBytes hide(in.hide, skew), seed(std::vector{kSeed});

  Params params;
  std::ranges::copy(std::array{int64_t{1}, kHeads, kQueries, keys}, params.size);
  params.x_type = params.bias_type = kTypeOf<X>;
  params.y_type = kTypeOf<Y>;
  params.x = view(x, sizeof(X), keys);
  params.y = view(y, sizeof(Y), keys);
  params.scale = Real(test.scale());
  if (test.softcap() != 0) params.set_softcap(test.softcap());
  if (test.biased()) params.bias = view(bias, sizeof(X), keys, true);
  if (test.slope() != 0) params.alibi_slopes.data = slope.data();
  if (test.hides()) params.hide = view(hide, 1, keys, true);
  params.logarithm = test.logarithm();
  params.band = test.band();
  params.dropout = test.dropout(reinterpret_cast<const uint64_t*>(seed.data()));
  params.position_strides = {{0, kQueries * keys, keys, 1}};
  if (test.from_x) {
    params.sink.data = sink.data();
    params.stats = view(stats, 2 * sizeof(Acc), 1);
  }

  const auto note_kernel = [&](Pass pass) {
    const Plan plan = make_plan(pass, choose_variant(make_kernel_args(params, pass), pass),
                                params.y_type, keys, test.limits.cluster_blocks);
    reached.insert(name_of(pass, plan.variant, plan.shape));
  };
  note_kernel(Pass::kForward);
  require(cuda_backend::forward(params, nullptr, test.limits));

  (test.from_x ? params.y : params.x) = {};
  if (!test.from_x) params.bias = params.hide = params.alibi_slopes = {};
  params.grad_y = view(grad, sizeof(Y), keys);
  params.grad_x = view(grad_x, sizeof(X), keys);
  params.row_dot = view(row_dot, sizeof(Acc), 1);
  if (test.from_x) params.grad_sink = view(grad_sink, sizeof(Acc), 1);
  note_kernel(test.from_x ? Pass::kBackwardFromX : Pass::kBackwardFromY);
  require(cuda_backend::backward(params, nullptr, test.limits));
  if (!test.logarithm()) {
    params.grad_x = {};
    const BiasGradParams sums{view(grad_bias, sizeof(Acc), keys, true)};
    require(cuda_backend::backward(params, sums, nullptr, test.limits));
  }

  return {y.template read<Y>(), grad_x.template read<X>(), grad_bias.template read<Acc>(),
          test.from_x ? grad_sink.template read<Acc>() : Numbers()};
}

// Passes if each error is within `relative` of its value plus `absolute`.
::testing::AssertionResult close(const Numbers& got, const Numbers& want, double relative,
                                 double absolute) {
  for (size_t at = 0; at < want.size(); ++at) {
    if (std::abs(got[at] - want[at]) <= relative * std::abs(want[at]) + absolute) continue;
    return ::testing::AssertionFailure() << got[at] << " is not " << want[at] << " at " << at;
  }
  return ::testing::AssertionSuccess();
}

template <class Types>
class SoftmaxKernels : public ::testing::Test {
 protected:
  using X = typename Types::first_type;
  using Y = typename Types::second_type;
  static constexpr int kWidth = vector_width(sizeof(Y));

  void SetUp() override {
    int devices = 0;
    if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) GTEST_SKIP() << "needs a GPU";
  }

  void check(const Case& test) {
    SCOPED_TRACE(::testing::Message() << "variant " << static_cast<int>(test.variant) << ", "
                                      << test.keys << " keys, from " << (test.from_x ? 'x' : 'y'));
    const Inputs inputs(test.keys);
    const Results got = run<X, Y>(test, inputs, reached_);
    const Results want = expected(test, inputs, got.y);
    const auto subnormal = [](auto type) {
      return std::is_same_v<decltype(type), __half> ? 0x1p-24 : 0;
    };
    const double working = kTolerance<Accumulator<X>>;
    const double cancellation =
        working * (test.logarithm() ? 1 : *std::ranges::max_element(want.y));
    EXPECT_TRUE(close(got.y, want.y, kTolerance<Y>, subnormal(Y{})));
    EXPECT_TRUE(close(got.grad_x, want.grad_x, kTolerance<X>, cancellation + subnormal(X{})));
    EXPECT_TRUE(close(got.grad_bias, want.grad_bias, working, cancellation));
    EXPECT_TRUE(close(got.grad_sink, want.grad_sink, working, cancellation));
  }

  // Runs rows that fill the shape exactly, and for blocks also a cluster of them.
  void check_shape(Pass pass, Variant variant, Shape shape) {
    const auto run_threads = [&](int64_t threads) {
      const int64_t edges = has(variant, Variant::kUnaligned) ? kWidth - 1 : 0;
      check({variant, threads * shape.vectors * kWidth + edges, pass == Pass::kBackwardFromX});
    };
    run_threads(shape.lanes != 0 ? shape.lanes : 3 * kWarpSize);
    run_threads(most_lanes(shape.lanes));
    if (shape.lanes == 0) run_threads(kBlockShapeThreads + 2 * kWarpSize);
    EXPECT_TRUE(reached_.contains(name_of(pass, variant, shape)));
  }

  std::set<KernelName> reached_;
};

using TypePairs =
    ::testing::Types<std::pair<__half, __half>, std::pair<__nv_bfloat16, __nv_bfloat16>,
                     std::pair<float, float>, std::pair<__half, float>,
                     std::pair<__nv_bfloat16, float>, std::pair<double, double>>;
TYPED_TEST_SUITE(SoftmaxKernels, TypePairs);

TYPED_TEST(SoftmaxKernels, EveryResidentKernel) {
  using X = typename TestFixture::X;
  if (std::is_same_v<X, double>) return this->check({Variant::kGeneral, 100, true});  // it has none
  for (const Pass pass : {Pass::kForward, Pass::kBackwardFromY, Pass::kBackwardFromX}) {
    for (int number = 0; number <= static_cast<int>(Variant::kGeneral); ++number) {
      const auto variant = static_cast<Variant>(number);
      if (!is_compiled(pass, variant, std::is_same_v<X, typename TestFixture::Y>)) continue;
      for (const Shape shape : tuning(pass, variant, this->kWidth)) {
        if (shape.vectors != 0) this->check_shape(pass, variant, shape);
      }
    }
  }
}

TYPED_TEST(SoftmaxKernels, StreamsWithoutClusters) {
  for (const bool from_x : {false, true}) {
    this->check({Variant::kGeneral, 20003, from_x, {.cluster_blocks = 1}});
  }
  for (const Pass pass : {Pass::kForward, Pass::kBackwardFromY, Pass::kBackwardFromX}) {
    const Shape shape = streaming_shape(pass, Variant::kGeneral);
    EXPECT_TRUE(this->reached_.contains(name_of(pass, Variant::kGeneral, shape)));
  }
}

TYPED_TEST(SoftmaxKernels, StreamsPlainRowsAndLogarithms) {
  for (const Variant variant : {Variant::kUnaligned, kLogVariant}) {
    for (const int blocks : {1, 2})
      this->check({variant, 72001, false, {.cluster_blocks = blocks}});
  }
}

TYPED_TEST(SoftmaxKernels, StreamsAcrossAClusterAndTakesVectorsInTheBiasGradient) {
  for (const bool from_x : {false, true}) {
    this->check({Variant::kGeneral, 72000, from_x, {.cluster_blocks = 2}});
  }
}

TYPED_TEST(SoftmaxKernels, LetsHiddenWarpsAndBlocksLeave) {
  for (const Variant variant : {Variant::kUnaligned, Variant::kGeneral}) {
    for (const int64_t keys : {4001, 30001}) {
      for (const bool from_x : {false, true}) this->check({variant, keys, from_x, {}, 700});
    }
  }
}

TYPED_TEST(SoftmaxKernels, SplitsRowsOverLaunches) {
  this->check({Variant::kGeneral, 197, true, {.rows_per_launch = 2}});
}

}  // namespace
}  // namespace warpmax::softmax
