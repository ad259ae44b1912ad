// The warp that finds a block's work and loads it.
#pragma once

#include "warpmax/attention/sm90/forward/key_loads.cuh"
#include "warpmax/attention/sm90/tensor_maps.h"
#include "warpmax/ptx/atomic.cuh"

namespace warpmax::attention::sm90 {

template <class Traits>
class Producer {
  using Shared = Pipeline<Traits>;
  using Args = ArgsOf<Traits>;
  using Maps = MapsOf<Traits>;

 public:
  WARPMAX_DEVICE Producer(const Args& args, const Maps& maps, Shared& shared)
      : args_(args), maps_(maps), shared_(shared) {}

  WARPMAX_DEVICE void run() {
    next_item_ = blockIdx.x;
    if (args_.counter != nullptr) claim_next_item();
    for (uint32_t item; (item = uniform(next_item_)) < item_count(args_);) {
      Work work;
      find_split_work(args_, item, work) ? load_item(work) : claim_next_item();
    }
    await_free(shared_.keys_free, step_ - Shared::kStages);
    if (ptx::elected()) {
      shared_.tiles[Shared::stage(step_)] = {0, kEndsStream};
      shared_.keys_loaded[Shared::stage(step_)].arrive();
    }
    load_values();
  }

 private:
  // Without a counter the blocks take items back and forth, which evens out falling lengths.
  WARPMAX_DEVICE void claim_next_item() {
    if (args_.counter == nullptr) {
      next_item_ += 2 * (gridDim.x - next_item_ % gridDim.x) - 1;
    } else if (fresh_lane_index() == 0) {
      next_item_ = ptx::take_number(args_.counter);
    }
  }

  WARPMAX_DEVICE void load_item(const Work& found) {
    KeyTiles<Traits::kKeys, Shared::kTakesMask> tiles(args_, found);
    KeyTile tile;
    // An item with nothing visible still needs a step to write its rows: one past the last key.
    if (!tiles.next(args_, found, tile)) {
      tile = {(found.keys.length / Traits::kKeys + 1) * Traits::kKeys, KeyTile::kCutByBand};
    }
    tile.flags |= kStartsItem;
    KeyTile next{};
    const auto look_ahead = [&](const Work& work) {
      const bool exists = tiles.next(args_, work, next);
      if constexpr (Shared::kParksSums) {
        if (args_.starts_chunk(tile.key, next.key)) next.flags |= kStartsChunk;
      }
      if (exists && next.flags == 0) tile.flags |= kOrdinaryFollows;
      if (!exists) claim_next_item();  // the answer comes while the last step is loaded
      return exists;
    };
    key_loads_.look_up(args_, found, tile.key);
    bool has_next = look_ahead(found);

    await_free(shared_.keys_free, step_ - Shared::kStages);
    Work& work = shared_.work(item_);
    if (ptx::elected()) work = found;
    __syncwarp();  // the other lanes read it from there, which frees their registers

    load_keys(work, tile);
    const int query_slots = Shared::query_slots(has_annex());
    if (query_slots == Shared::kStages) {
      load_queries(work);
    } else {
      prefetch_queries(work);
    }
    load_values();
    if (query_slots < Shared::kStages) {
      // The slot's last use, or later. That step's barrier is not this step's, and its phase before
      // was awaited when that step was loaded.
      await_free(shared_.keys_free, step_ - query_slots);
      load_queries(work);
    }
    finish_step(work, tile);
    ++item_;

    while (has_next) {
      tile = next;
      key_loads_.look_up(args_, work, tile.key);
      has_next = look_ahead(work);
      await_free(shared_.keys_free, step_ - Shared::kStages);
      load_keys(work, tile);
      load_values();
      finish_step(work, tile);
    }
  }

  static WARPMAX_DEVICE void await_free(ptx::SharedBarrier (&barriers)[Shared::kStages],
                                        uint32_t step) {
    barriers[Shared::stage(step)].wait(Shared::parity(step));
  }

  WARPMAX_DEVICE void load_keys(const Work& work, KeyTile tile) {
    const uint32_t stage = Shared::stage(step_);
    const int query_rows =
        tile.is(kStartsItem) ? args_.tile_queries.value() * args_.packed_heads.value() : 0;
    const int bias_rows = Shared::kStagesBias ? maps_.bias_rows : 0;
    const int rows =
        Shared::kHeadPanels * (Traits::kKeys + query_rows) + Shared::kBiasPanels * bias_rows;
    if (ptx::elected()) {
      shared_.tiles[stage] = tile;
      shared_.keys_loaded[stage].arrive_expecting(rows * kRowBytes);
    }
    key_loads_.load_keys(args_, maps_, work, tile.key, shared_.keys_loaded[stage],
                         shared_.keys[stage]);
    if (bias_rows == 0 || !ptx::elected()) return;
    load_panels<Shared::kBiasPanels, Traits::kRows>(args_, shared_.keys_loaded[stage],
                                                    shared_.bias(step_), maps_.bias,
                                                    TokenAddress::of_bias(args_, work), tile.key);
  }

  WARPMAX_DEVICE void load_queries(const Work& work) {
    if (!ptx::elected()) return;
    load_panels<Shared::kHeadPanels, Traits::kRows>(
        args_, shared_.keys_loaded[Shared::stage(step_)], shared_.queries(item_, has_annex()),
        maps_.q, query_address(work));
  }

  WARPMAX_DEVICE void prefetch_queries(const Work& work) const {
    if (ptx::elected()) prefetch_panels<Shared::kHeadPanels>(args_, maps_.q, query_address(work));
  }

  // The very first step has no values before it.
  WARPMAX_DEVICE void load_values() {
    ptx::SharedBarrier& loaded = shared_.values_loaded[Shared::stage(step_)];
    await_free(shared_.values_free, step_ - Shared::kStages);
    if (ptx::elected()) loaded.arrive_expecting(item_ == 0 ? 0 : Shared::kValueBytes);
    if (item_ == 0) return;
    key_loads_.load_values(args_, maps_, loaded, shared_.values[Shared::stage(step_)]);
  }

  WARPMAX_DEVICE void finish_step(const Work& work, KeyTile tile) {
    key_loads_.finish_step(args_, work, tile.key);
    ++step_;
  }

  WARPMAX_DEVICE TokenAddress query_address(const Work& work) const {
    return TokenAddress::of(args_, work.batch, work.head, work.queries, work.first_query);
  }

  WARPMAX_DEVICE bool has_annex() const { return Shared::needs_annex(args_, maps_.bias_rows); }

  const Args& args_;
  const Maps& maps_;
  Shared& shared_;
  uint32_t next_item_ = 0;  // in lane 0
  uint32_t step_ = 0;
  uint32_t item_ = 0;  // how many have had their first step
  KeyLoads<Traits> key_loads_;
};

}  // namespace warpmax::attention::sm90
