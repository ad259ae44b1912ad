// Hopper's loads of keys and values that may lie in pages. A slot that no query of the item sees
// may hold NaN, or lie in no page. It is loaded from outside the cache, for which TMA gives zeros.
#pragma once

#include "warpmax/attention/schedule/chunks.h"
#include "warpmax/attention/sm90/forward/key_loads.cuh"

namespace warpmax::attention::sm90 {

// Some of a tile's keys: a run of 16, or a single one. Each lane looks up its own.
struct PagedBox {
  static constexpr int32_t kNowhere = -1;     // its page, if it has no readable key
  static constexpr int32_t kCut = INT32_MIN;  // its slot, if a page or the readable keys end in it

  int32_t page = kNowhere;
  int32_t slot = 0;  // in the page

  static WARPMAX_DEVICE PagedBox of(const Cache& cache, const Work& work, int key, int keys) {
    const KeyRange<int> readable{work.visible(work.first_query).begin, work.keys.length};
    if (larger(key, readable.begin) >= smaller(key + keys, readable.end)) return {};
    uint32_t entry = work.keys.start + key;
    const auto slot = static_cast<int32_t>(cache.page_size.take_digit(entry));
    if (!readable.contains(key, keys) || slot + keys > cache.page_size.value()) return {0, kCut};
    return {cache.page(work.batch, entry), slot};
  }

  WARPMAX_DEVICE PagedBox of_lane(int lane) const {
    return {__shfl_sync(kAllLanes, page, lane), __shfl_sync(kAllLanes, slot, lane)};
  }
};

template <class Traits>
class KeyLoads<Chunked<Traits>> {
  using Shared = Pipeline<Chunked<Traits>>;
  static constexpr int kRuns = Traits::kKeys / kPageMultiple;
  static_assert(Shared::kHeadPanels == Shared::kValuePanels);

 public:
  // The table is read while the stage is awaited.
  WARPMAX_DEVICE void look_up(const ChunkedArgs& args, const Work& work, int key) {
    if (!args.cache) return;
    const int run = fresh_lane_index() % kRuns;
    run_ = PagedBox::of(args.cache, work, key + run * kPageMultiple, kPageMultiple);
  }

  WARPMAX_DEVICE void load_keys(const ChunkedArgs& args, const CacheMaps& maps, const Work& work,
                                int key, ptx::SharedBarrier& loaded, char* target) const {
    Load{args, work, loaded, target}.tile(key, run_, maps.k, maps.key_parts);
  }

  WARPMAX_DEVICE void load_values(const ChunkedArgs& args, const CacheMaps& maps,
                                  ptx::SharedBarrier& loaded, char* target) const {
    Load{args, *pending_work_, loaded, target}.tile(pending_key_, pending_run_, maps.v,
                                                    maps.value_parts);
  }

  WARPMAX_DEVICE void finish_step(const ChunkedArgs&, const Work& work, int key) {
    pending_work_ = &work;
    pending_key_ = key;
    pending_run_ = run_;
  }

 private:
  struct Load {
    const ChunkedArgs& args;
    const Work& work;
    ptx::SharedBarrier& loaded;
    char* target;

    // In as few boxes as the pages allow.
    WARPMAX_DEVICE void tile(int key, PagedBox own_run, const CUtensorMap& whole,
                             const CacheMaps::Parts& parts) const {
      const int head = uniform(work.key_head);
      if (!args.cache) {
        if (!ptx::elected()) return;
        return load_panels<Shared::kHeadPanels, Traits::kKeys>(
            args, loaded, target, whole, TokenAddress::of(args, work.batch, head, work.keys, key));
      }
      const PagedBox first = own_run.of_lane(0);
      const int own_slot = first.slot + fresh_lane_index() % kRuns * kPageMultiple;
      if (__all_sync(kAllLanes, own_run.page == first.page && own_run.slot == own_slot)) {
        if (ptx::elected()) box(whole, head, first, 0);
      } else if (__all_sync(kAllLanes, own_run.slot != PagedBox::kCut)) {
        all_runs(parts.run, head, own_run);
      } else {
        cut_runs(parts, head, key, own_run);
      }
    }

    // Every step of a cache of small pages comes here, so few branches lie between the loads.
    WARPMAX_DEVICE void all_runs(const CUtensorMap& map, int head, PagedBox own_run) const {
      constexpr int kAtOnce = 4;  // that registers hold
      WARPMAX_NO_UNROLL
      for (int first = 0; first < kRuns; first += kAtOnce) {
        PagedBox runs[kAtOnce];
        WARPMAX_UNROLL
        for (int n = 0; n < kAtOnce; ++n) runs[n] = own_run.of_lane(first + n);
        if (!ptx::elected()) continue;
        WARPMAX_UNROLL
        for (int n = 0; n < kAtOnce; ++n) box(map, head, runs[n], (first + n) * kPageMultiple);
      }
    }

    // A run that is cut is loaded key by key.
    WARPMAX_DEVICE void cut_runs(const CacheMaps::Parts& parts, int head, int key,
                                 PagedBox own_run) const {
      WARPMAX_NO_UNROLL
      for (int first = 0; first < Traits::kKeys; first += kPageMultiple) {
        const PagedBox run = own_run.of_lane(first / kPageMultiple);
        if (run.slot != PagedBox::kCut) {
          if (ptx::elected()) box(parts.run, head, run, first);
          continue;
        }
        const int own_key = key + first + fresh_lane_index() % kPageMultiple;
        const PagedBox own = PagedBox::of(args.cache, work, own_key, 1);
#pragma unroll 4
        for (int row = 0; row < kPageMultiple; ++row) {
          const PagedBox found = own.of_lane(row);
          if (ptx::elected()) box(parts.row, head, found, first + row);
        }
      }
    }

    // One lane calls this. The swizzle goes by the address, so a box may start at any row.
    WARPMAX_DEVICE void box(const CUtensorMap& map, int head, PagedBox at, int row) const {
      WARPMAX_UNROLL
      for (int panel = 0; panel < Shared::kHeadPanels; ++panel) {
        loaded.load_tile(target + (panel * Traits::kKeys + row) * kRowBytes, map,
                         {panel * kPanelColumns, head, at.slot, at.page, 0});
      }
    }
  };

  PagedBox run_;
  const Work* pending_work_ = nullptr;  // in shared memory, where it outlasts its item
  int pending_key_ = 0;
  PagedBox pending_run_;
};

}  // namespace warpmax::attention::sm90
