// What the producer and the consumers share: a ring of stages in shared memory.
//
// Work is one stream of steps, across all of a block's items. A step brings a key tile, with its
// bias and, at an item's first step, the queries; and it brings the values of the step before.
#pragma once

#include "warpmax/attention/schedule/key_tiles.cuh"
#include "warpmax/attention/sm90/forward/staged_rows.cuh"

namespace warpmax::attention {
struct ChunkedArgs;
}

namespace warpmax::attention::sm90 {

// The traits of a pass that reads a cache, or is batch-invariant. chunked/ has its Items, KeyLoads
// and Results.
template <class Traits>
struct Chunked : Traits {};

template <class Traits>
inline constexpr bool kIsChunked = false;
template <class Traits>
inline constexpr bool kIsChunked<Chunked<Traits>> = true;

template <class Traits>
using ArgsOf = std::conditional_t<kIsChunked<Traits>, ChunkedArgs, KernelArgs>;
template <class Traits>
using MapsOf = std::conditional_t<kIsChunked<Traits>, CacheMaps, TensorMaps>;

// Flags of a step, beside those of its KeyTile.
inline constexpr uint32_t kStartsItem = 4;
inline constexpr uint32_t kEndsStream = 8;  // it brings only values
inline constexpr uint32_t kOrdinaryFollows =
    16;                                       // the next is in the same item, and wholly visible
inline constexpr uint32_t kStartsChunk = 32;  // a later one of a batch-invariant item

// A chunked pass gives its producer two more warps, one to find items and one to load values.
template <int kStages>
struct Helpers {
  // These two alternate: each is signalled once, and then not again before the other has been.
  ptx::SharedBarrier item_wanted;
  ptx::SharedBarrier item_found;
  // A ring beside keys_loaded. The warp for values frees the keys' stage as a consumer does.
  ptx::SharedBarrier tile_known[kStages];
  bool item_exists;
};

template <class Traits>
struct Pipeline {
  static constexpr int kConsumers = Traits::kRows / ptx::kWarpgroupRows;  // warpgroups
  static constexpr int kThreads = (kConsumers + 1) * ptx::kWarpgroupThreads;
  static constexpr int kResidentBlocks = blocks_side_by_side(Traits::kHeadSize, Traits::kKeys);
  static constexpr int kResidentConsumers = kResidentBlocks * kConsumers;
  static constexpr int kProducerRegisters = kIsChunked<Traits>        ? 56
                                            : kResidentConsumers == 2 ? 40
                                                                      : 32;
  static constexpr int kConsumerRegisters = kResidentConsumers == 2   ? 252 - kProducerRegisters / 2
                                            : kResidentConsumers == 3 ? 160
                                                                      : 104;
  static_assert(kConsumers == 2 || kConsumers == 3);

  // The kernels that do not get short or masked sequences, whose uneven steps would wait for each
  // other.
  static constexpr bool kPingPongs =
      kResidentBlocks == 1 &&
      (Traits::kGeneral || kIsChunked<Traits> || Traits::kHeadSize > 64 || kConsumers > 2);

  static constexpr bool kTakesMask =
      Traits::kGeneral || plain_takes_mask(Kernel::kSm90, Traits::kValueSize);

  static constexpr int kHeadPanels = ceil_div(Traits::kHeadSize, kPanelColumns);
  static constexpr int kValuePanels = ceil_div(Traits::kValueSize, kPanelColumns);
  static constexpr int kBiasPanels = Traits::kKeys / kPanelColumns;
  static constexpr int kQueryBytes = kHeadPanels * Traits::kRows * kRowBytes;
  static constexpr int kKeyBytes = kHeadPanels * Traits::kKeys * kRowBytes;
  static constexpr int kValueBytes = kValuePanels * Traits::kKeys * kRowBytes;
  static constexpr int kBiasBytes = kBiasPanels * Traits::kRows * kRowBytes;

  static constexpr int kStages = !Traits::kGeneral && Traits::kHeadSize <= 64 ? 4 : 2;

  using Rows = StagedRows<typename Traits::T>;
  static constexpr int kConsumerWarps = Traits::kRows / kWarpRows;
  static constexpr int kRowsBytes = kConsumerWarps * sizeof(Rows);

  // A second tile of queries hides an item's first load. Some calls need an annex, which takes its
  // place where there is no room for both. The annex holds a staged bias, or the sums of a
  // batch-invariant item's earlier chunks, which go on in `rows`.
  static constexpr int kRoom = 224 * 1024 - kStages * (kKeyBytes + kValueBytes) - kQueryBytes;
  static constexpr bool kStagesBias =
      !kIsChunked<Traits> && Traits::kGeneral && kBiasPanels > 0 && kStages* kBiasBytes <= kRoom;
  static constexpr int kSumsBytes = Traits::kRows * Traits::kValueSize * sizeof(float);
  static constexpr bool kHoldsParkedSums = kIsChunked<Traits> && kSumsBytes <= kRoom;
  static constexpr int kAnnexBytes = kStagesBias        ? kStages * kBiasBytes
                                     : kHoldsParkedSums ? kSumsBytes - kRowsBytes
                                                        : 0;
  static constexpr bool kDoublesQueries = kQueryBytes <= kRoom;
  static constexpr bool kDoublesQueriesWithAnnex = kQueryBytes + kAnnexBytes <= kRoom;
  static constexpr int kSpareBytes = kDoublesQueriesWithAnnex
                                         ? kQueryBytes + kAnnexBytes
                                         : larger(kDoublesQueries ? kQueryBytes : 0, kAnnexBytes);
  static_assert(kRoom >= 0);

  static constexpr bool kStagesRows = kSpareBytes + kRowsBytes <= kRoom;
  static_assert(kStagesRows || !kIsChunked<Traits>);

  // A consumer reads an item's Work until the next item's first step is over, and the producer is
  // at most kStages steps ahead of that. A helper writes it up to two steps before the producer
  // would.
  static constexpr int kItemSlots = kIsChunked<Traits> ? 4 * kStages : 2 * kStages;
  static_assert(kItemSlots >= kStages + (kIsChunked<Traits> ? 4 : 2));

  alignas(1024) char keys[kStages][kKeyBytes];
  char values[kStages][kValueBytes];
  char queries_and_annex[kQueryBytes + kSpareBytes];
  Rows rows[kStagesRows ? kConsumerWarps : 1];
  Work items[kItemSlots];
  alignas(8) KeyTile tiles[kStages];
  // Two rings. The producer and every consumer warp await every step in order, so none meets a
  // phase early. A stage is loaded again only once all consumers have freed it, and freed only once
  // it is loaded, so none misses a phase.
  ptx::SharedBarrier keys_loaded[kStages];  // also the tile, the Work, the queries and the bias
  ptx::SharedBarrier keys_free[kStages];
  ptx::SharedBarrier values_loaded[kStages];
  ptx::SharedBarrier values_free[kStages];
  Helpers<kStages> helpers;

  static WARPMAX_DEVICE uint32_t stage(uint32_t step) { return step % kStages; }
  static WARPMAX_DEVICE uint32_t parity(uint32_t step) { return step / kStages % 2; }

  static WARPMAX_DEVICE void await(ptx::SharedBarrier (&ring)[kStages], uint32_t step) {
    ring[stage(step)].wait(parity(step));
  }

  // Once the warp has read all that it needs of the step's stage.
  static WARPMAX_DEVICE void release(ptx::SharedBarrier (&ring)[kStages], uint32_t step) {
    __syncwarp();  // every lane has
    if (ptx::elected()) ring[stage(step)].arrive();
  }

  // One lane calls this.
  WARPMAX_DEVICE void set_tile(uint32_t step, KeyTile tile) {
    tiles[stage(step)] = tile;
    if constexpr (kIsChunked<Traits>) helpers.tile_known[stage(step)].arrive();
  }

  WARPMAX_DEVICE KeyTile tile_of(uint32_t step) const {
    const KeyTile tile = tiles[stage(step)];
    return {tile.key, uniform(tile.flags)};
  }

  // Returns the barrier for their loads, once their stage is free.
  WARPMAX_DEVICE ptx::SharedBarrier& expect_values(uint32_t step, bool exist) {
    await(values_free, step - kStages);
    ptx::SharedBarrier& loaded = values_loaded[stage(step)];
    if (ptx::elected()) loaded.arrive_expecting(exist ? kValueBytes : 0);
    return loaded;
  }

  static WARPMAX_DEVICE bool needs_annex(const ArgsOf<Traits>& args, int bias_rows) {
    if constexpr (kIsChunked<Traits>) return args.batch_invariant;
    return bias_rows != 0;
  }

  static WARPMAX_DEVICE int query_slots(bool has_annex) {
    return (kAnnexBytes > 0 && has_annex ? kDoublesQueriesWithAnnex : kDoublesQueries) ? 2 : 1;
  }

  WARPMAX_DEVICE char* queries(uint32_t item, bool has_annex) {
    return queries_and_annex + (item & (query_slots(has_annex) - 1)) * kQueryBytes;
  }

  WARPMAX_DEVICE char* annex() {
    return queries_and_annex + sizeof(queries_and_annex) - kAnnexBytes;
  }
  WARPMAX_DEVICE char* bias(uint32_t step) { return annex() + stage(step) * kBiasBytes; }

  WARPMAX_DEVICE Work& work(uint32_t item) { return items[item % kItemSlots]; }

  // Where warpgroups need not wait for each other, one that never has rows leaves at once.
  static WARPMAX_DEVICE int working_warps(const KernelArgs& args) {
    const bool one_serves = args.size[kQuery] * args.packed_heads.value() <= ptx::kWarpgroupRows;
    return (!kPingPongs || kIsChunked<Traits>)&&one_serves ? 4 : kConsumerWarps;
  }

  static WARPMAX_DEVICE bool ping_pongs(const KernelArgs& args) {
    return kPingPongs && working_warps(args) == kConsumerWarps;
  }

  WARPMAX_DEVICE void init_barriers(int consumer_warps) {
    for (int s = 0; s < kStages; ++s) {
      keys_loaded[s].init(1);
      values_loaded[s].init(1);
      keys_free[s].init(consumer_warps + kIsChunked<Traits>);
      values_free[s].init(consumer_warps);
      if constexpr (kIsChunked<Traits>) helpers.tile_known[s].init(1);
    }
    if constexpr (kIsChunked<Traits>) {
      helpers.item_wanted.init(1);
      helpers.item_found.init(1);
    }
    ptx::publish_shared();
  }
};

}  // namespace warpmax::attention::sm90
