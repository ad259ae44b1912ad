// Launch plans, row order, row splits and bias-gradient tasks.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <vector>

#include "warpmax/softmax/plan/bias_grad_params.h"
#include "warpmax/softmax/plan/staged_plan.h"
#include "warpmax/softmax/plan/token_plan.h"

namespace warpmax::softmax {
namespace {

alignas(64) char memory[64];  // only its address is used

// Contiguous bf16 scores.
Params scores(int64_t batch, int64_t heads, int64_t queries, int64_t keys) {
  Params params;
  std::ranges::copy(std::array{batch, heads, queries, keys}, params.size);
  params.x_type = params.y_type = params.bias_type = DType::kBFloat16;
  params.position_strides = {{heads * queries * keys, queries * keys, keys, 1}};
  params.x = params.y = {memory, {{2 * heads * queries * keys, 2 * queries * keys, 2 * keys, 2}}};
  params.band = Band::make(queries, keys, {.right = 0});
  return params;
}

void expect_sound(const Plan& plan, int64_t vectors, int max_cluster) {
  EXPECT_EQ(plan.block_threads % kWarpSize, 0);
  EXPECT_GT(plan.block_threads, 0);
  EXPECT_LE(plan.block_threads, kMaxBlockThreads);
  EXPECT_LE(plan.cluster_blocks, max_cluster);
  EXPECT_TRUE(plan.shape.streams || plan.capacity() >= vectors);
}

TEST(Plan, HoldsOrStreamsEveryRowWithinTheDevicesLimits) {
  for (const Pass pass : {Pass::kForward, Pass::kBackwardFromY, Pass::kBackwardFromX}) {
    for (const Variant variant :
         {Variant::kPlain, Variant::kUnaligned | Variant::kHide, Variant::kGeneral}) {
      if (pass == Pass::kBackwardFromY && variant == (Variant::kUnaligned | Variant::kHide))
        continue;
      for (const DType type : {DType::kFloat16, DType::kFloat32, DType::kFloat64}) {
        for (const int max_cluster : {1, 8, 16}) {
          for (int64_t keys = 1; keys < int64_t{1} << 33; keys += keys / 50 + 1) {
            expect_sound(make_plan(pass, variant, type, keys, max_cluster),
                         keys / vector_width(size_of(type)), max_cluster);
          }
        }
      }
    }
  }
}

TEST(Plan, GrowsFromLanesToBlocksToClustersToStreaming) {
  const auto plan = [](int64_t keys, int max_cluster = kMaxClusterBlocks) {
    return make_plan(Pass::kForward, Variant::kPlain, DType::kBFloat16, keys, max_cluster);
  };
  EXPECT_GT(plan(64).shape.lanes, 0);
  EXPECT_LT(plan(64).shape.lanes, kWarpSize);
  EXPECT_EQ(plan(512).row_lanes, 16);
  EXPECT_EQ(plan(1024).row_lanes, kWarpSize);
  EXPECT_EQ(plan(4096).row_lanes, 0);
  EXPECT_EQ(plan(4096).cluster_blocks, 1);
  EXPECT_GT(plan(131072).cluster_blocks, 1);
  EXPECT_FALSE(plan(131072).shape.streams);
  EXPECT_TRUE(plan(131072, 1).shape.streams);
  EXPECT_TRUE(plan(1 << 24).shape.streams);
}

Variant variant_of(const Params& params) {
  const Variant variant = choose_variant(make_kernel_args(params, Pass::kForward), Pass::kForward);
  EXPECT_TRUE(is_compiled(Pass::kForward, variant, params.x_type == params.y_type));
  return variant;
}

TEST(Variant, IsTheSimplestThatServes) {
  EXPECT_EQ(variant_of(scores(2, 3, 4, 64)), Variant::kPlain);
  EXPECT_EQ(variant_of(scores(2, 3, 4, 65)), Variant::kUnaligned);

  Params params = scores(2, 3, 4, 64);
  params.hide = {memory, {{0, 0, 64, 1}}};
  EXPECT_EQ(variant_of(params), Variant::kHide);
  params.bias = {memory + 2, {{0, 0, 0, 2}}};
  EXPECT_EQ(variant_of(params), Variant::kHide | Variant::kBias | Variant::kUnaligned);
  params.hide.strides.along[kKey] = 0;
  EXPECT_EQ(variant_of(params), Variant::kGeneral);
}

TEST(Variant, IsTunedForEachRarerOptionAlone) {
  Params params = scores(2, 3, 4, 64);
  params.logarithm = true;
  EXPECT_EQ(variant_of(params), kLogVariant);
  params.set_softcap(5);
  EXPECT_EQ(variant_of(params), Variant::kGeneral);
  params.logarithm = false;
  EXPECT_EQ(variant_of(params), kRulesVariant);
}

// Softmax along the middle of contiguous [planes, keys, columns].
Params columns(int64_t planes, int64_t keys, int64_t count, DType x_type, DType y_type,
               int offset) {
  Params params = scores(1, planes, count, keys);
  params.band = Band::make(count, keys, {});
  const auto view = [&](DType type, int skipped) {
    const int64_t size = size_of(type);
    return View{memory + skipped * size, {{0, keys * count * size, size, count * size}}};
  };
  params.x = view(params.x_type = x_type, offset);
  params.y = params.grad_y = view(params.y_type = y_type, offset);
  params.grad_x = view(x_type, 0);
  return params;
}

TEST(StagedPlan, TakesShortRowsAndColumnsWithoutGaps) {
  const auto found = [](const Params& params) { return staged_columns(params, Pass::kForward); };
  Params params = columns(5, 7, 3, DType::kFloat16, DType::kFloat16, 0);
  EXPECT_EQ(found(params), 3);
  params.x.strides.along[kHead] += 2;
  EXPECT_EQ(found(params), 0);
  EXPECT_EQ(found(columns(5, 7, 1, DType::kFloat16, DType::kFloat16, 0)), 1);
  EXPECT_EQ(found(columns(5, 700, 1, DType::kFloat16, DType::kFloat16, 0)), 0);
  EXPECT_EQ(found(scores(2, 3, 4, 7)), 0) << "it has no band";
}

void expect_sound(const StagedPlan& plan, int64_t keys, int max_cluster) {
  const int64_t rows = int64_t{plan.tile_planes} * plan.tile_columns.value();
  EXPECT_LE(plan.shared_bytes, (48 << 10) - 16);  // the mailbox comes on top
  EXPECT_LE(plan.cluster_blocks, max_cluster);
  EXPECT_TRUE(plan.tile_planes == 1 || (plan.tile_keys == keys && plan.pitch == plan.columns));
  EXPECT_TRUE(plan.tiles_per_plane.value() == 1 || plan.tile_columns.value() % 8 == 0);
  if (plan.held_keys != 0) {
    EXPECT_TRUE(plan.tile_keys == keys && keys <= plan.held_keys);
  } else {
    EXPECT_TRUE(rows <= plan.row_threads && plan.row_threads <= plan.block_threads);
  }
}

TEST(StagedPlan, FitsEveryLayoutWithinTheDevicesLimits) {
  using enum DType;
  for (const auto& [x_type, y_type] : {std::pair{kFloat16, kFloat16},
                                       {kFloat16, kFloat32},
                                       {kFloat32, kFloat32},
                                       {kFloat64, kFloat64}}) {
    for (int64_t keys = 1; keys < 1 << 20; keys += keys / 32 + 1) {
      for (int64_t count = 1; count < 1 << 14; count += count / 4 + 1) {
        for (int choices = 0; choices < 8; ++choices) {
          const Params params = columns(1 << 12, keys, count, x_type, y_type, choices & 1);
          const Pass pass = (choices & 2) != 0 ? Pass::kForward : Pass::kBackwardFromY;
          const int max_cluster = (choices & 4) != 0 ? kMaxClusterBlocks : 1;
          expect_sound(StagedPlanner(params, pass, count).plan(max_cluster), keys, max_cluster);
          ASSERT_FALSE(HasFailure()) << keys << " keys, " << count << " columns, " << choices;
        }
      }
    }
  }
}

TEST(TokenPlan, GivesFewRowsMoreThreadsEach) {
  const auto plan = [](int64_t rows, int64_t keys) {
    const Plan found = token_sums_plan(scores(1, 1, rows, keys), kMaxClusterBlocks);
    expect_sound(found, keys / 8, kPortableClusterBlocks);
    return found;
  };
  EXPECT_EQ(plan(16384, 10).row_lanes, kWarpSize);
  EXPECT_EQ(plan(16384, 50257).cluster_blocks, 1);
  EXPECT_GT(plan(4, 50257).cluster_blocks, 1);
  EXPECT_EQ(plan(1, int64_t{1} << 33).cluster_blocks, kPortableClusterBlocks);
}

TEST(TokenCall, IsCutWithItsTokens) {
  TokenCall whole{scores(3, 5, 23, 7), {}};
  whole.tokens.target = whole.tokens.moment = whole.x;
  for_each_launch(whole, 10, [](const TokenCall& part) {
    EXPECT_EQ(part.tokens.target.data, part.x.data);
    EXPECT_EQ(part.tokens.moment.data, part.x.data);
    EXPECT_FALSE(part.tokens.score_sum);
  });
}

TEST(Variant, IsGeneralForScalesThatAreNotPositiveInFp32) {
  Params params = scores(1, 1, 1, 64);
  for (const double scale : {0.0, -1.0, 1e-60}) {
    params.scale = Real(scale);
    EXPECT_EQ(variant_of(params), Variant::kGeneral);
  }
}

bool each_once(const std::vector<int>& visits) {
  return std::ranges::all_of(visits, [](int count) { return count == 1; });
}

TEST(RowSplit, CoversEachKeyOnceWithAlignedVectors) {
  for (uint32_t phase = 0; phase < 8; ++phase) {
    for (int keys = 1; keys < 40; ++keys) {
      const RowSplit<8, int> split(phase, keys);
      std::vector<int> visits(keys);
      for (int key = split.begin(); key < split.end(); ++key) ++visits.at(key);
      for (int slot = 0; slot < 64; ++slot) {
        const int key = split.edge_key(slot);
        if (key < 0 || key >= keys) continue;
        ++visits[key];
        EXPECT_LT(slot, split.kEdgeSlots);
      }
      EXPECT_TRUE(each_once(visits));
      EXPECT_EQ((phase + split.begin()) % 8, 0);
    }
  }
}

TEST(RowOrder, VisitsEachRowOnce) {
  const Params params = scores(3, 5, 23, 1);
  for (const int64_t run : {1, 4, 12, 23}) {
    const RowOrder order(params, run);
    std::vector<int> visits(params.rows());
    for (uint32_t slot = 0; slot < order.slots(); ++slot) {
      if (order.row(slot).query < 23) ++visits.at(params.position(order.row(slot)));
    }
    EXPECT_TRUE(each_once(visits));
    EXPECT_GE(order.row(order.slots()).query, 23);
  }
}

TEST(RowOrder, IsReorderedOnlyForLargeSharedPlanes) {
  Params params = scores(4, 16, 4096, 4096);
  EXPECT_EQ(run_length(params), 4096);
  params.hide = {memory, {{4096, 0, 0, 1}}};
  EXPECT_EQ(run_length(params), 4096);
  params.hide = {memory, {{int64_t{4096} * 4096, 0, 4096, 1}}};
  EXPECT_EQ(run_length(params), kReuseDistance / 8192);
}

TEST(Launches, SplitWithoutMovingAnyRow) {
  const Params whole = scores(3, 5, 23, 7);
  std::vector<int> visits(whole.rows());
  for_each_launch(whole, 10, [&](const Params& part) {
    EXPECT_LE(part.rows(), 10);
    for (int64_t row = 0; row < part.rows(); ++row) {
      const auto index = part.row_index(row);
      const int64_t number = part.position(index) / 7;
      ++visits.at(number);
      EXPECT_EQ(part.x.row(index), whole.x.row(whole.row_index(number)));
      EXPECT_EQ(part.band.visible<int64_t>(index.query, 7).end,
                whole.band.visible<int64_t>(number % 23, 7).end);
    }
  });
  EXPECT_TRUE(each_once(visits));
}

TEST(BiasGradTask, AddsEachRowOnceIntoItsOwnBiasRow) {
  const Params params = scores(3, 5, 7, 1);
  for (int kept = 0; kept < 8; ++kept) {
    for (const int64_t splits : {1, 2, 4}) {
      const Strides strides{{kept & 1 ? 35 : 0, kept & 2 ? 7 : 0, kept & 4 ? 1 : 0, 1}};
      std::vector<char> sums(splits * params.rows());
      const BiasGradParams grad{{sums.data(), strides}, splits, params.rows()};
      std::vector<int> visits(params.rows());
      for (int64_t number = 0; number < BiasGradTask::count(params, grad); ++number) {
        BiasGradTask task(params, grad, number);
        EXPECT_EQ(++*task.sums(), 1) << "two tasks own one sum";
        for (; !task.done(); task.advance()) {
          ++visits.at(params.position(task.row()));
          EXPECT_EQ((task.sums() - sums.data()) % params.rows(), strides.offset(task.row()));
        }
      }
      EXPECT_TRUE(each_once(visits));
    }
  }
}

TEST(BiasGradTask, PartialSumsStayBounded) {
  EXPECT_EQ(bias_grad_splits(1 << 24, int64_t{1} << 34), 1);
  EXPECT_EQ(bias_grad_splits(512, int64_t{1} << 34) * 512, kMaxPartialSums);
}

}  // namespace
}  // namespace warpmax::softmax
