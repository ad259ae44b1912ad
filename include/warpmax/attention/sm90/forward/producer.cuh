// The warp that finds a block's work and loads it.
#pragma once

#include "warpmax/attention/sm90/forward/items.cuh"
#include "warpmax/attention/sm90/forward/key_loads.cuh"
#include "warpmax/attention/sm90/tensor_maps.h"

namespace warpmax::attention::sm90 {

template <class Traits>
class Producer {
  using Shared = Pipeline<Traits>;
  using Args = ArgsOf<Traits>;
  using Maps = MapsOf<Traits>;

 public:
  WARPMAX_DEVICE Producer(const Args& args, const Maps& maps, Shared& shared)
      : args_(args), maps_(maps), shared_(shared), items_(shared) {}

  WARPMAX_DEVICE void run() {
    items_.for_each(args_, [&](const Work& found) { load_item(found); });
    Shared::await(shared_.keys_free, step_ - Shared::kStages);
    if (ptx::elected()) {
      shared_.set_tile(step_, {0, kEndsStream});
      shared_.keys_loaded[Shared::stage(step_)].arrive();
    }
    load_values();
  }

 private:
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
      if constexpr (kIsChunked<Traits>) {
        if (args_.starts_chunk(tile.key, next.key)) next.flags |= kStartsChunk;
      }
      if (exists && next.flags == 0) tile.flags |= kOrdinaryFollows;
      items_.before_step(args_, work, tile, !exists);
      return exists;
    };
    key_loads_.look_up(args_, found, tile.key);
    bool has_next = look_ahead(found);

    Shared::await(shared_.keys_free, step_ - Shared::kStages);
    Work& work = shared_.work(item_);
    items_.keep(found, work);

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
      Shared::await(shared_.keys_free, step_ - query_slots);
      load_queries(work);
    }
    finish_step(work, tile);
    ++item_;

    while (has_next) {
      tile = next;
      key_loads_.look_up(args_, work, tile.key);
      has_next = look_ahead(work);
      Shared::await(shared_.keys_free, step_ - Shared::kStages);
      load_keys(work, tile);
      load_values();
      finish_step(work, tile);
    }
  }

  WARPMAX_DEVICE void load_keys(const Work& work, KeyTile tile) {
    const uint32_t stage = Shared::stage(step_);
    const int query_rows =
        tile.is(kStartsItem) ? args_.tile_queries.value() * args_.packed_heads.value() : 0;
    const int bias_rows = Shared::kStagesBias ? maps_.bias_rows : 0;
    const int rows =
        Shared::kHeadPanels * (Traits::kKeys + query_rows) + Shared::kBiasPanels * bias_rows;
    if (ptx::elected()) {
      shared_.set_tile(step_, tile);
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

  WARPMAX_DEVICE void load_values() {
    key_loads_.load_values(args_, maps_, shared_, step_, item_ > 0);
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
  Items<Traits> items_;
  uint32_t step_ = 0;
  uint32_t item_ = 0;  // how many have had their first step
  KeyLoads<Traits> key_loads_;
};

}  // namespace warpmax::attention::sm90
