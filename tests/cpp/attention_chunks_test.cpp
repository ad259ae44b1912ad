// How a pass over a cache splits its keys, which needs no GPU.
#include <gtest/gtest.h>

#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "warpmax/attention/schedule/chunks.h"

namespace warpmax::attention {
namespace {

// A ragged batch over a flat cache, with the schedule that the device writes for `first_chunks`.
class Call {
 public:
  Call(const std::vector<int32_t>& queries, std::vector<int32_t> lengths, bool invariant,
       int64_t left, Kernel kernel)
      : lengths_(std::move(lengths)) {
    ChunkedParams params;
    for (const int32_t count : queries) {
      offsets_.push_back(offsets_.back() + count);
      params.size[kQuery] = larger<int64_t>(params.size[kQuery], count);
    }
    params.size[kBatch] = std::ssize(queries);
    params.size[kHead] = 6;
    params.size[kKey] = 1 << 17;
    params.key_heads = 2;
    params.head_size = params.value_size = 64;
    params.type = DType::kBFloat16;
    params.window = {left, 0};
    params.packed_queries = {{offsets_.data()}, {}, offsets_.back()};
    params.cache.lengths = {lengths_.data()};
    params.batch_invariant = invariant;
    plan = make_chunked_plan(params, {kernel, 132});
    workspace_.resize(plan.workspace_bytes());
    args = make_chunked_args(params, plan, workspace_.data());
  }

  SplitTally schedule(int first_chunks) {
    SplitTally tally;
    *args.first_split_chunks = first_chunks;
    for (int batch = 0; batch < args.size[kBatch]; ++batch) {
      tally.add(SplitTally::of(args, batch, first_chunks));
      args.first_extra_item[batch + 1] = tally.extra_items;
    }
    return tally;
  }

  ChunkedPlan plan;
  ChunkedArgs args;

 private:
  std::vector<int32_t> lengths_;
  std::vector<int32_t> offsets_{0};
  std::vector<char> workspace_;
};

// Each row's items, in the order of their numbers, take its key tiles last first and once each.
// Each has a place of its own for its sums, or is the row's only one.
void expect_rows_are_covered(const Call& call) {
  const ChunkedArgs& args = call.args;
  std::map<std::tuple<int, int, int>, KeyRange<int>> left_to_do;
  std::set<int64_t> places;
  for (uint32_t item = 0; item < item_count(args); ++item) {
    Work work{};
    if (!find_split_work(args, item, work)) continue;
    const KeyRange<int> tiles = work.key_tiles;
    if (args.batch_invariant && item >= args.order.items()) {
      ASSERT_LE(tiles.end - tiles.begin, kInvariantChunkKeys / call.plan.tile.keys);
    }
    for (int number = 0; number < call.plan.tile.rows; ++number) {
      const auto [row, exists] = work.row(args, number);
      if (!exists) continue;
      if (work.split == kOnlySplit) {
        ASSERT_EQ(tiles.begin, tiles_of(args, work.seen_by_any()).begin);
      } else {
        const int64_t place = partial_row(args, work.queries, row, work.split);
        ASSERT_LT(place * args.value_size * 4, call.plan.workspace.split_values);
        ASSERT_TRUE(places.insert(place).second);
      }
      KeyRange<int>& rest =
          left_to_do
              .try_emplace({row.batch, row.head, row.query}, tiles_of(args, work.seen_by_any()))
              .first->second;
      if (tiles.begin == tiles.end) continue;
      ASSERT_EQ(tiles.end, rest.end);
      rest.end = tiles.begin;
    }
  }
  EXPECT_EQ(std::ssize(left_to_do), args.out_rows());
  for (const auto& [row, rest] : left_to_do) ASSERT_EQ(rest.begin, rest.end);
}

class AttentionChunks : public ::testing::TestWithParam<Kernel> {};
INSTANTIATE_TEST_SUITE_P(BothKernels, AttentionChunks,
                         ::testing::Values(Kernel::kSm90, Kernel::kSm80));

TEST_P(AttentionChunks, EverySplitThatFitsCoversEachRowOnce) {
  for (const bool invariant : {false, true}) {
    for (const int64_t left : {kUnbounded, int64_t{1500}}) {
      Call call({1, 90, 0, 3, 2}, {9000, 2100, 500, 1024, 0}, invariant, left, GetParam());
      for (int first_chunks = 1; first_chunks <= kAllChunks; first_chunks *= 4) {
        ASSERT_LE(call.schedule(first_chunks).extra_items, call.plan.most_extra_items);
        expect_rows_are_covered(call);
      }
    }
  }
}

TEST_P(AttentionChunks, OneLongSequenceIsSpreadOverTheGpu) {
  for (const bool invariant : {false, true}) {
    Call call({1, 1, 1}, {512, 131'072, 512}, invariant, kUnbounded, GetParam());
    SplitTally best = call.schedule(kAllChunks);
    EXPECT_EQ(best.extra_items, 0);
    for (int first_chunks = 1; first_chunks < kAllChunks; first_chunks *= 2) {
      const SplitTally tally = call.schedule(first_chunks);
      if (tally.cost(call.args) < best.cost(call.args)) best = tally;
    }
    EXPECT_GE(call.plan.order.items() + best.extra_items, 128);
  }
}

}  // namespace
}  // namespace warpmax::attention
