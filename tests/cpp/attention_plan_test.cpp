// Attention's plans, tile order and indexing, which need no GPU.
#include <gtest/gtest.h>

#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "warpmax/attention/schedule/key_work.h"
#include "warpmax/attention/schedule/unused_rows.h"

namespace warpmax::attention {
namespace {

constexpr Device kHopper{Kernel::kSm90, 132};

Params dense(int64_t batch, int64_t heads, int64_t key_heads, int64_t queries, int64_t keys) {
  Params params;
  params.size[kBatch] = batch;
  params.size[kHead] = heads;
  params.size[kQuery] = queries;
  params.size[kKey] = keys;
  params.key_heads = key_heads;
  params.head_size = params.value_size = 128;
  params.type = DType::kBFloat16;
  return params;
}

// The bound of docs/api.md.
TEST(AttentionBackwardPlan, WorkspaceIsBoundedByTheTokens) {
  const auto expect_bounded = [](const Params& params, int64_t tokens) {
    for (const Kernel kernel : {Kernel::kSm90, Kernel::kSm80}) {
      const BackwardPlan plan = make_backward_plan(params, {}, {kernel, 132});
      const int64_t per_head = tokens * (4 * 128 + 29) + 56 * params.size[kBatch];
      EXPECT_LE(plan.workspace_bytes() - plan.partial_dkv, params.size[kHead] * per_head + 1024);
      EXPECT_LE(plan.partial_dkv, 132 << 20);
    }
  };
  expect_bounded(dense(8300, 16, 16, 1, 1), 8300);
  expect_bounded(dense(8300, 16, 16, 1, 100), 8300);
  expect_bounded(dense(2, 16, 4, 4096, 100), 8192);
  expect_bounded(dense(1, 64, 1, 9000, 9000), 9000);
  const int32_t offset = 0;
  for (const auto& [sequences, tokens] : {std::pair{50'000, 200'000}, {4001, 3000}}) {
    Params params = dense(sequences, 16, 16, 3000, 3000);
    params.packed_queries = params.packed_keys = {{&offset}, {}, tokens};
    expect_bounded(params, tokens);
  }
}

// How often each row's key tiles are visited, by batch, head and query.
std::map<std::tuple<int, int, int>, std::vector<int>> visits(const Params& params) {
  const Plan plan = make_plan(params, kHopper);
  std::vector<char> workspace(plan.workspace.bytes());
  const KernelArgs args = make_kernel_args(params, plan, workspace.data());
  std::map<std::tuple<int, int, int>, std::vector<int>> counts;
  for (uint32_t item = 0; item < args.order.items(); ++item) {
    Work work{};
    if (!find_split_work(args, item, work)) continue;
    const KeyRange<int> tiles = work.key_tiles;
    for (int number = 0; number < plan.tile.rows; ++number) {
      const auto [row, exists] = work.row(args, number);
      if (!exists) continue;
      EXPECT_EQ(row.head / (params.size[kHead] / params.key_heads), work.key_head);
      std::vector<int>& count = counts[{row.batch, row.head, row.query}];
      count.resize(ceil_div(work.keys.length, plan.tile.keys));
      for (int tile = tiles.begin; tile < tiles.end; ++tile) ++count.at(tile);
    }
  }
  return counts;
}

void expect_each_visible_score_once(const Params& params) {
  const auto counts = visits(params);
  const int tile_keys = make_plan(params, kHopper).tile.keys;
  size_t rows = 0;
  for (int batch = 0; batch < params.size[kBatch]; ++batch) {
    rows += params.queries_of(batch).length * params.size[kHead];
  }
  ASSERT_EQ(counts.size(), rows);
  for (const auto& [row, count] : counts) {
    const auto [batch, head, query] = row;
    const int keys = params.keys_of(batch).length;
    const KeyRange<int> visible =
        Band::make(params.queries_of(batch).length, keys, params.window).visible(query, keys);
    for (int key = visible.begin; key < visible.end; key += 7) ASSERT_EQ(count[key / tile_keys], 1);
  }
}

TEST(AttentionWork, CoversDenseCalls) {
  for (Params params :
       {dense(3, 5, 5, 700, 300), dense(2, 14, 2, 5, 9000), dense(7, 4, 2, 300, 70000),
        dense(1, 2, 1, 200, 9100), dense(5, 3, 3, 20, 31)}) {
    for (const Window window :
         {Window{.right = 0}, Window{100, 30, true}, Window{500}, Window{2047, 0}}) {
      params.window = window;
      expect_each_visible_score_once(params);
    }
  }
}

TEST(AttentionWork, CoversRaggedCalls) {
  const int32_t offsets[] = {3, 3, 131, 132, 132, 900, 1024, 1025};
  Params params = dense(7, 4, 2, 768, 768);
  params.packed_queries = params.packed_keys = {{offsets}, {}, 1030};
  expect_each_visible_score_once(params);
  for (int token = 0; token < 1030; ++token) {
    EXPECT_EQ(RaggedSide::queries(params).uses(token), token >= 3 && token < 1025);
  }
}

TEST(AttentionWork, SplitsFollowEachSequencesOwnKeys) {
  const int32_t key_offsets[] = {0, 512, 512, 131'584, 131'585, 132'097};
  for (const int32_t queries : {1, 150}) {
    const int32_t offsets[] = {0, 1, 2, 2 + queries, 3 + queries, 3 + queries};
    Params params = dense(5, 32, 8, queries, 131'072);
    params.packed_queries = {{offsets}, {}, offsets[5]};
    params.packed_keys = {{key_offsets}, {}, key_offsets[5]};
    const Plan plan = make_plan(params, kHopper);
    EXPECT_EQ(plan.numbering, Numbering::kByKeyChunk);
    EXPECT_LE(plan.order.splits, 132'097 / plan.chunk_keys + 5);
    EXPECT_LE(plan.chunk_keys, 131'072 / 4);
    expect_each_visible_score_once(params);
  }
}

TEST(AttentionWork, CorruptOffsetsGiveSequencesInsideTheTensor) {
  const int64_t offsets[] = {-9, 500, 20, INT64_MAX, INT64_MIN, 90};
  const Packing packing{{offsets, true}, {offsets, true}, 100};
  for (int batch = 0; batch < 5; ++batch) {
    const Sequence sequence = packing.sequence(batch, 1000);
    EXPECT_GE(sequence.start, 0);
    EXPECT_GE(sequence.length, 0);
    EXPECT_LE(sequence.start + sequence.length, 100);
  }
}

TEST(AttentionBackwardWork, GivesEachVisibleScoreToOneKeyTileInRisingOrder) {
  const int32_t offsets[] = {3, 3, 131, 132, 132, 600, 724, 725};
  Params ragged = dense(7, 4, 2, 468, 468);
  ragged.packed_queries = ragged.packed_keys = {{offsets}, {}, 730};
  for (Params params : {dense(2, 4, 2, 700, 300), dense(1, 2, 1, 70, 900), ragged}) {
    for (const Window window : {Window{.right = 0}, Window{100, 30, true}, Window{}}) {
      params.window = window;
      const BackwardPlan plan = make_backward_plan(params, {}, kHopper);
      std::vector<char> workspace(plan.workspace_bytes());
      const BackwardArgs args = make_backward_args(params, {}, plan, workspace.data());
      std::map<std::tuple<int, int, int>, int> next_key;  // by sequence, key head and split
      for (uint32_t number = 0; number < args.key_order.items(); ++number) {
        KeyWork item{};
        if (!find_key_work(args, number, item)) continue;
        int& key = next_key[{item.work.batch, item.work.key_head, larger(item.work.split, 0)}];
        ASSERT_LT(item.work.split, item.splits);
        ASSERT_EQ(item.key, key);
        key += plan.tile.keys;
        for (int query = 0; query < item.work.queries.length; ++query) {
          if (!item.work.visible(query).overlaps(item.key, plan.tile.keys)) continue;
          if (item.work.visible(query).begin == item.work.visible(query).end) continue;
          ASSERT_TRUE(item.query_tiles.contains(query / plan.tile.rows));
        }
      }
      for (int batch = 0; batch < params.size[kBatch]; ++batch) {
        EXPECT_GE((next_key[{batch, 0, 0}]), params.keys_of(batch).length);
      }
    }
  }
}

// Or a tile would be rounded before its last addition.
void expect_query_tiles_to_know_their_additions(const Params& params) {
  const BackwardPlan plan = make_tiled_backward_plan(params, {}, kHopper);
  std::vector<char> workspace(plan.workspace_bytes());
  const BackwardArgs args = make_backward_args(params, {}, plan, workspace.data());
  std::map<std::tuple<int, int, int>, int> additions;  // by sequence, key head and query tile
  for (uint32_t number = 0; number < args.key_order.items(); ++number) {
    KeyWork item{};
    if (!find_key_work(args, number, item) || item.work.split > 0) continue;
    for (int tile = item.query_tiles.begin; tile < item.query_tiles.end; ++tile)
      ++additions[{item.work.batch, item.work.key_head, tile}];
  }
  for (uint32_t number = 0; number < args.order.items(); ++number) {
    Work work{};
    if (!find_work(args, number, work)) continue;
    ASSERT_EQ((additions[{work.batch, work.key_head, work.tile}]),
              work.key_tiles.end - work.key_tiles.begin);
  }
}

TEST(AttentionBackwardWork, QueryTilesKnowHowManyKeyTilesAddToThem) {
  const int32_t offsets[] = {3, 3, 131, 132, 132, 600, 724, 725};
  const int32_t key_offsets[] = {0, 70, 70, 330, 331, 400, 700, 730};
  std::vector<Params> calls{dense(7, 2, 1, 468, 468)};
  calls[0].packed_queries = {{offsets}, {}, 730};
  calls[0].packed_keys = {{key_offsets}, {}, 730};
  const int lengths[] = {1, 63, 64, 65, 128, 129, 200, 385};
  for (const int queries : lengths) {
    for (const int keys : lengths) calls.push_back(dense(1, 2, 1, queries, keys));
  }
  const int64_t bounds[] = {0, 1, 63, 64, 127, 128, 150, Window{}.left};
  for (Params params : calls) {
    for (const int64_t left : bounds) {
      for (const int64_t right : bounds) {
        for (const bool top_left : {false, true}) {
          params.window = {left, right, top_left};
          ASSERT_NO_FATAL_FAILURE(expect_query_tiles_to_know_their_additions(params));
        }
      }
    }
  }
}

TEST(AttentionTileOrder, EndsWithTheShortestTilesOfAWholeSection) {
  const TileOrder order({.batches = 2, .heads = 5, .tiles = 4, .section_planes = 3});
  EXPECT_EQ(order[0].tile, 3);
  EXPECT_EQ(order[3].tile, 0);  // the one odd plane
  for (uint32_t item = 37; item < 40; ++item) EXPECT_EQ(order[item].tile, 0);
}

TEST(AttentionPlan, AMaskAloneTakesThePlainKernelOnlyWhereThatReadsIt) {
  char hidden = 0;
  Params params = dense(2, 4, 4, 512, 512);
  params.hide.data = &hidden;
  for (const int size : {64, 128, 192, 256}) {
    params.head_size = params.value_size = size;
    EXPECT_EQ(make_plan(params, kHopper).variant,
              size <= 128 ? Variant::kPlain : Variant::kGeneral);
    EXPECT_EQ(make_plan(params, {Kernel::kSm80, 108}).variant, Variant::kGeneral);
    EXPECT_EQ(make_backward_plan(params, {}, kHopper).variant, Variant::kGeneral);
  }
}

TEST(AttentionPlan, DecodingPacksHeadsAndFillsTheGpu) {
  const Plan plan = make_plan(dense(1, 32, 8, 1, 32768), kHopper);
  EXPECT_EQ(plan.packed_heads, 4);
  EXPECT_GE(plan.blocks, 120);
  EXPECT_EQ(make_plan(dense(1, 32, 8, 1, 32768), kHopper, false).workspace.bytes(), 0);
}

TEST(AttentionPlan, LongCallsNeedNoWorkspaceButACounter) {
  Params params = dense(1, 16, 4, 160000, 160000);
  EXPECT_EQ(make_plan(params, kHopper).workspace.bytes(), 256);
  params.window.right = 0;
  EXPECT_EQ(make_plan(params, kHopper).workspace.bytes(), 256);
}

TEST(AttentionPlan, LongCallsPackHeadsUnlessThatAddsTilesOrSlowsABias) {
  EXPECT_EQ(make_plan(dense(1, 21, 3, 4096, 4096), kHopper).packed_heads, 1);
  Params params = dense(1, 16, 4, 4096, 4096);
  EXPECT_EQ(make_plan(params, kHopper).packed_heads, 4);
  char bias = 0;
  params.bias.data = &bias;
  EXPECT_EQ(make_plan(params, kHopper).packed_heads, 1);
}

TEST(AttentionPlan, SumsAreRoundedEarlyOnlyWhereAWarpIsFreeAndTheirTermsCanBeCounted) {
  const auto converts_dq_early = [](const Params& params, const Gradients& grad = {}) {
    return make_backward_plan(params, grad, kHopper).converts_dq_early;
  };
  char data = 0;
  Params params = dense(2, 4, 4, 512, 512);
  EXPECT_TRUE(converts_dq_early(params));
  EXPECT_FALSE(converts_dq_early(params, {.bias = {&data}}));
  EXPECT_FALSE(make_backward_plan(params, {}, {Kernel::kSm80, 108}).converts_dq_early);
  params.hide.data = &data;
  EXPECT_FALSE(converts_dq_early(params));
}

TEST(AttentionPlan, GroupedHeadsMixFewerPlanesOfALongCausalBackwardPass) {
  const auto planes = [](int64_t key_heads) {
    Params params = dense(4, 32, key_heads, 20000, 20000);
    params.window.right = 0;
    return make_backward_plan(params, {}, kHopper).key_order.section_planes;
  };
  EXPECT_LT(planes(8), planes(32));
  EXPECT_GT(planes(8), 1);
}

TEST(AttentionPlan, PartnerBlocksComeInPairs) {
  Params params = dense(1, 3, 3, 100, 100);
  params.head_size = 256;
  EXPECT_EQ(make_backward_plan(params, {}, kHopper).blocks, 6);
  EXPECT_EQ(make_backward_plan(params, {}, {Kernel::kSm90, 5}).blocks, 4);
  EXPECT_EQ(make_backward_plan(params, {}, {Kernel::kSm90, 1}).blocks, 2);
}

TEST(AttentionPlan, FewKeyTilesAreSplitUntilTheyFillTheGpu) {
  for (const Device device : {kHopper, Device{Kernel::kSm80, 108}}) {
    for (Params params : {dense(1, 32, 1, 4096, 4096), dense(1, 12, 12, 32760, 512)}) {
      for (const Window window : {Window{}, Window{.right = 0, .top_left = true}}) {
        params.window = window;
        EXPECT_GE(make_backward_plan(params, {}, device).key_order.items(),
                  0.9 * device.multiprocessors);
      }
    }
    EXPECT_EQ(make_backward_plan(dense(8, 16, 16, 2048, 2048), {}, device).step_splits, 1);
  }
}

TEST(AttentionPlan, OnlyLongKeysPayForJoiningTheRowsOfAFullGpu) {
  for (const int heads : {9, 10, 12})
    EXPECT_EQ(make_plan(dense(1, heads, heads, 2048, 2048), kHopper).order.splits, 1);
  EXPECT_GT(make_plan(dense(1, 9, 9, 2048, 32768), kHopper).order.splits, 1);
  EXPECT_GT(make_plan(dense(1, 1, 1, 4096, 4096), kHopper).order.splits, 1);
}

TEST(AttentionPlan, FewKeysDoNotPayForTheSumsOfTheirSplits) {
  Params params = dense(1, 16, 16, 498, 512);
  params.head_size = params.value_size = 192;
  EXPECT_EQ(make_plan(params, kHopper).order.splits, 1);
}

TEST(AttentionPlan, TheLongestItemsOfOneCausalWaveAreSplit) {
  Params params = dense(1, 1, 1, 16384, 16384);
  EXPECT_EQ(make_plan(params, kHopper).order.splits, 1);
  params.window.right = 0;
  EXPECT_GT(make_plan(params, kHopper).order.splits, 1);
}

TEST(AttentionPlan, SmallHeadsTakeTheTileThatEndsFirst) {
  const auto tile = [](Params params, const Device& device = kHopper) {
    params.head_size = params.value_size = 64;
    const TileShape taken = make_plan(params, device).tile;
    return std::pair(taken.rows, taken.keys);
  };
  EXPECT_EQ(tile(dense(8, 32, 32, 8192, 8192)), std::pair(192, 128));
  EXPECT_EQ(tile(dense(4, 48, 48, 128, 8192)), std::pair(128, 128));
  EXPECT_EQ(tile(dense(4, 48, 16, 128, 8192)), std::pair(192, 128));   // three heads fill two tiles
  EXPECT_EQ(tile(dense(1, 16, 16, 1024, 2048)), std::pair(128, 128));  // one wave either way
  EXPECT_EQ(tile(dense(32, 20, 20, 162, 512)), std::pair(192, 128));
  EXPECT_EQ(tile(dense(132, 4, 4, 120, 1270)), std::pair(128, 64));
  EXPECT_EQ(tile(dense(132, 4, 4, 120, 1270), {Kernel::kSm90, 124, true}), std::pair(128, 128));
}

TEST(AttentionPlan, ShortSequencesShareBlocksAndNeedNoAccumulator) {
  const Params params = dense(1000, 8, 8, 16, 9);
  EXPECT_EQ(make_plan(params, kHopper).blocks, 2000);
  const BackwardPlan plan = make_backward_plan(params, {}, kHopper);
  EXPECT_EQ(plan.blocks, 2000);
  EXPECT_EQ(plan.workspace_bytes(), plan.row_terms);
  EXPECT_EQ(make_plan(dense(1000, 8, 8, 16, 65), kHopper).kernel, Kernel::kDecode);
  EXPECT_EQ(make_plan(dense(1000, 8, 8, 17, 65), kHopper).kernel, Kernel::kSm90);
}

TEST(AttentionPlan, KernelsStartEarlyOnlyAsHoppersCode) {
  for (const Params& params : {dense(2, 8, 8, 1, 9000), dense(2, 8, 8, 500, 500)}) {
    for (const Device device : {kHopper, Device{Kernel::kSm80, 148}}) {
      const bool hopper = device.half_kernel == Kernel::kSm90;
      EXPECT_EQ(make_plan(params, device).starts_early, hopper);
      EXPECT_EQ(make_backward_plan(params, {}, device).starts_early, hopper);
    }
  }
}

TEST(AttentionPlan, LengthsThatOnlyTheDeviceKnowsAreSplit) {
  const int32_t numbers = 0;
  Params cache = dense(16, 32, 8, 1, 131'072);
  cache.packed_queries = {{&numbers}, {}, 16};
  cache.packed_keys = {{&numbers}, {&numbers}, int64_t{16} * 131'072};
  EXPECT_LE(make_plan(cache, kHopper).chunk_keys, 8192);

  Params mostly_padding = dense(1, 5, 5, 32, 8192);
  mostly_padding.packed_queries = {{&numbers}, {}, 880'000'000};
  mostly_padding.packed_keys = {{&numbers}, {}, 8192};
  EXPECT_EQ(make_plan(mostly_padding, kHopper).chunk_keys, kOneChunk);

  Params text = dense(64, 8, 8, 65'536, 77);
  text.packed_queries = {{&numbers}, {}, 70'000};
  text.packed_keys = {{&numbers}, {}, int64_t{64} * 77};
  EXPECT_GT(make_backward_plan(text, {}, kHopper).step_splits, 1);
  EXPECT_GT(make_backward_plan(dense(2, 64, 1, 64, 64), {}, kHopper).blocks, 16);
}

TEST(AttentionPlan, OnlyALargeCallLooksForTilesThatItsBiasHides) {
  const auto looks = [](int64_t batch, const View& hide = {}) {
    char data = 0;
    Params params = dense(batch, 16, 16, 1024, 1024);
    params.bias = {&data, {{2 << 20, 0, 2048, 2}}};
    params.hide = hide;
    return make_plan(params, kHopper).summary.has_bias;
  };
  char data = 0;
  EXPECT_TRUE(looks(4));
  EXPECT_FALSE(looks(1));
  EXPECT_FALSE(looks(4, {&data, {{1024, 0, 0, 1}}}));
}

// The bound of docs/masks.md.
TEST(AttentionPlan, TheSummaryOfRangesGrowsWithTheTokensAlone) {
  char data = 0;
  for (const int64_t tokens : {1 << 12, 1 << 17, 1 << 20, 1 << 24}) {
    Params params = dense(1, 16, 16, tokens, tokens);
    params.ranges = {{&data, {{0, 0, 8, 8}}}, 1};
    params.hide = {&data, {{0, 0, 0, 1}}};
    EXPECT_LE(make_plan(params, kHopper).workspace.mask_summary, 9 * tokens);
    const BackwardPlan plan = make_backward_plan(params, {.deterministic = true}, kHopper);
    EXPECT_GT(plan.query_bounds, 0);
    EXPECT_LE(plan.workspace.mask_summary + plan.query_bounds, 17 * tokens);
    EXPECT_EQ(plan.shown_before, 4 * plan.workspace.mask_summary);
  }
}

TEST(AttentionPlan, Fp32TakesTheTunedKernelsIfItsRowsAreVectors) {
  alignas(16) char data[32] = {};
  Params params = dense(2, 8, 8, 1, 9000);
  params.type = DType::kFloat32;
  params.k = {data, {{0, 0, 512, 4}}};
  EXPECT_EQ(make_plan(params, kHopper).kernel, Kernel::kFp32);
  EXPECT_GT(make_plan(params, kHopper).order.splits, 1);
  EXPECT_EQ(make_backward_plan(params, {}, kHopper).kernel, Kernel::kFp32);
  EXPECT_EQ(make_backward_plan(params, {.v = {data + 4, params.k.strides}}, kHopper).kernel,
            Kernel::kGeneric);
  for (const int size : {12, 264}) {
    params.value_size = size;
    EXPECT_EQ(make_plan(params, kHopper).kernel, Kernel::kGeneric);
  }
}

TEST(AttentionPlan, Fp32TakesTheLargerTileForLongSequencesOnHopper) {
  Params params = dense(2, 8, 8, 2048, 2048);
  params.type = DType::kFloat32;
  EXPECT_EQ(make_backward_plan(params, {}, kHopper).tile.keys, 64);
  EXPECT_EQ(make_backward_plan(params, {}, Device{}).tile.keys, 32);
  params.size[kQuery] = 100;
  EXPECT_EQ(make_backward_plan(params, {}, kHopper).tile.keys, 32);
}

TEST(AttentionPlan, Fp32TakesTheShortBackwardKernelForSmallHeadsAndGroups) {
  Params params = dense(4096, 8, 8, 49, 49);
  params.type = DType::kFloat32;
  EXPECT_EQ(make_backward_plan(params, {}, kHopper).kernel, Kernel::kFp32);
  params.head_size = params.value_size = 64;
  EXPECT_EQ(make_backward_plan(params, {}, kHopper).kernel, Kernel::kShort);
  params.key_heads = 1;
  EXPECT_EQ(make_backward_plan(params, {}, kHopper).kernel, Kernel::kFp32);
}

TEST(AttentionPlan, Fp32AddsToAWidelySharedBiasGradientOnlyInFp64) {
  char data[8] = {};
  Params params = dense(200, 8, 8, 100, 100);
  params.type = DType::kFloat32;
  Gradients grad{.bias = {data, {{0, 80000, 800, 8}}}};
  EXPECT_GT(make_backward_plan(params, grad, kHopper).dbias_splits, 0);
  grad.bias_is_fp64 = true;
  EXPECT_EQ(make_backward_plan(params, grad, kHopper).dbias_splits, 0);
}

TEST(AttentionPlan, Fp32SumsDqInFp64OnlyOverManyKeys) {
  Params params = dense(1, 8, 8, 100, 4096);
  params.type = DType::kFloat32;
  EXPECT_FALSE(make_backward_plan(params, {}, kHopper).has_fp64_dq);
  params.size[kKey] = 1 << 20;
  EXPECT_EQ(make_backward_plan(params, {}, kHopper).dq_accumulator, 8 * 100 * 128 * sizeof(double));
  params.window = {.left = 4096, .right = 0};
  EXPECT_FALSE(make_backward_plan(params, {}, kHopper).has_fp64_dq);
}

TEST(AttentionPlan, BlocksOfShortItemsShareAMultiprocessor) {
  Params params = dense(512, 12, 12, 128, 128);
  params.head_size = params.value_size = 32;
  EXPECT_EQ(make_plan(params, kHopper).blocks, 2 * 132);
  EXPECT_EQ(make_plan(params, {Kernel::kSm90, 124, true}).blocks, 124);
  Params few_items = params;
  few_items.size[kBatch] = 30;
  EXPECT_EQ(make_plan(few_items, kHopper).blocks, 2 * 132);
  few_items.size[kBatch] = 11;  // an item for each multiprocessor
  EXPECT_EQ(make_plan(few_items, kHopper).blocks, 132);
  EXPECT_EQ(make_plan(few_items, kHopper).tile.keys, 128);
  params.size[kQuery] = params.size[kKey] = 4096;
  EXPECT_EQ(make_plan(params, kHopper).blocks, 132);
  params.window = {.left = 64, .right = 64};
  EXPECT_EQ(make_plan(params, kHopper).blocks, 2 * 132);
  params.head_size = params.value_size = 128;
  EXPECT_EQ(make_plan(params, kHopper).blocks, 132);
}

TEST(AttentionPlan, LargeValuesTakeAPassForEachRun) {
  Params params = dense(1, 8, 2, 1, 9000);
  params.head_size = 512;
  params.value_size = 320;
  EXPECT_EQ(value_pass(params, 0).value_size, 256);
  EXPECT_EQ(value_pass(params, 256).value_size, 64);
  EXPECT_EQ(make_plan(params, kHopper).kernel, Kernel::kSm90);
  EXPECT_EQ(make_backward_plan(params, {}, kHopper).kernel, Kernel::kSm80);
  EXPECT_EQ(make_backward_plan(params, {}, kHopper).tile.keys, 64);
  const BackwardPlan partners = make_backward_plan(params, {}, kHopper);
  EXPECT_EQ(partners.blocks, 2 * partners.key_order.items());
  EXPECT_EQ(make_backward_plan(params, {}, Device{}).tile.keys, 16);
}

TEST(AttentionPlan, SomeHeadSizesDoNotPayForThePowerOfTwo) {
  for (const auto& [head, value] : {std::pair{16, 16}, {32, 32}, {80, 80}, {96, 96}, {192, 128}}) {
    EXPECT_EQ(kHeadShapes[shape_for(kHeadShapes, head, value)].head_size, head);
    EXPECT_EQ(kHeadShapes[shape_for(kHeadShapes, head, value)].value_size, value);
  }
  EXPECT_EQ(kBackwardShapes[shape_for(kBackwardShapes, 192, 128)].value_size, 128);
  EXPECT_EQ(kBackwardShapes[shape_for(kBackwardShapes, 160, 160)].head_size, 192);
}

}  // namespace
}  // namespace warpmax::attention
