// With small pages, one warp could not load a step in the time that it lasts. So in a chunked pass
// the producer loads the keys, and another warp follows it with the values.
#pragma once

#include "warpmax/attention/chunked/sm90_pages.cuh"
#include "warpmax/attention/sm90/forward/key_loads.cuh"

namespace warpmax::attention::sm90 {

template <class Traits>
class KeyLoads<Chunked<Traits>> {
  using Shared = Pipeline<Chunked<Traits>>;
  using Keys = PagedTile<Shared::kHeadPanels, Traits::kKeys, false>;
  using Values = PagedTile<Shared::kValuePanels, Traits::kKeys, true>;

 public:
  WARPMAX_DEVICE void look_up(const ChunkedArgs& args, const Work& work, int key) {
    run_ = Keys::look_up(args, work, key);
  }

  WARPMAX_DEVICE void load_keys(const ChunkedArgs& args, const CacheMaps& maps, const Work& work,
                                int key, ptx::SharedBarrier& loaded, char* target) const {
    Keys{args, work, key, loaded, target}.load(run_, maps);
  }

  WARPMAX_DEVICE void load_values(const ChunkedArgs&, const CacheMaps&, Shared&, uint32_t, bool) {}
  WARPMAX_DEVICE void finish_step(const ChunkedArgs&, const Work&, int) {}

  // What that other warp runs. It is done with an item's Work before it frees the next step.
  static WARPMAX_DEVICE void load_all_values(const ChunkedArgs& args, const CacheMaps& maps,
                                             Shared& shared) {
    shared.expect_values(0, false);
    for (uint32_t step = 0, items = 0;; ++step) {
      Shared::await(shared.helpers.tile_known, step);
      const KeyTile tile = shared.tile_of(step);
      if (tile.is(kEndsStream)) return;
      Shared::release(shared.keys_free, step);
      items += tile.is(kStartsItem);
      const Work& work = shared.work(items - 1);
      const PagedBox run = Values::look_up(args, work, tile.key);
      ptx::SharedBarrier& loaded = shared.expect_values(step + 1, true);
      Values{args, work, tile.key, loaded, shared.values[Shared::stage(step + 1)]}.load(run, maps);
    }
  }

 private:
  PagedBox run_;
};

}  // namespace warpmax::attention::sm90
