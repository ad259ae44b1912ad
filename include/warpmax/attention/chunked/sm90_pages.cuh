// A tile of a cache, in as few of TMA's boxes as its pages allow. A slot that no query of the item
// sees may hold NaN, or lie in no page. It is loaded from outside the cache, which gives zeros.
#pragma once

#include "warpmax/attention/plan/chunked_args.h"
#include "warpmax/attention/sm90/panels.cuh"
#include "warpmax/mma/warp.cuh"

namespace warpmax::attention::sm90 {

// Where a run of 16 slots lies, or a single one. Each lane looks up its own.
struct PagedBox {
  static constexpr int32_t kNowhere = -1;     // its page, if nothing in it is seen
  static constexpr int32_t kCut = INT32_MIN;  // its slot, if it must be loaded slot by slot

  int32_t page = kNowhere;
  int32_t slot = 0;  // in the page

  // An unseen key's score is replaced, whatever it is. An unseen value is multiplied by 0.
  template <bool kOfValues>
  static WARPMAX_DEVICE PagedBox of(const Cache& cache, const Work& work, int key, int keys) {
    const KeyRange<int> readable{work.visible(work.first_query).begin, work.keys.length};
    if (larger(key, readable.begin) >= smaller(key + keys, readable.end)) return {};
    uint32_t entry = work.keys.start + key;
    const auto slot = static_cast<int32_t>(cache.page_size.take_digit(entry));
    if ((kOfValues && !readable.contains(key, keys)) || slot + keys > cache.page_size.value())
      return {0, kCut};
    return {cache.page(work.batch, entry), slot};
  }

  WARPMAX_DEVICE PagedBox of_lane(int lane) const {
    return {__shfl_sync(kAllLanes, page, lane), __shfl_sync(kAllLanes, slot, lane)};
  }
};

// A whole warp loads it. Without a cache it is an ordinary tile.
template <int kPanels, int kKeys, bool kOfValues>
struct PagedTile {
  static constexpr int kRuns = kKeys / kPageMultiple;

  const ChunkedArgs& args;
  const Work& work;
  int key;
  ptx::SharedBarrier& loaded;
  char* target;

  static WARPMAX_DEVICE PagedBox look_up(const ChunkedArgs& args, const Work& work, int key) {
    if (!args.cache) return {};
    return PagedBox::of<kOfValues>(args.cache, work, key + own_run() * kPageMultiple,
                                   kPageMultiple);
  }

  WARPMAX_DEVICE void load(PagedBox run, const CacheMaps& maps) const {
    const CUtensorMap& whole = kOfValues ? maps.v : maps.k;
    const CacheMaps::Parts& parts = kOfValues ? maps.value_parts : maps.key_parts;
    const int head = uniform(work.key_head);
    if (!args.cache) {
      if (!ptx::elected()) return;
      return load_panels<kPanels, kKeys>(args, loaded, target, whole,
                                         TokenAddress::of(args, work.batch, head, work.keys, key));
    }
    const PagedBox first = run.of_lane(0);
    if (__all_sync(kAllLanes,
                   run.page == first.page && run.slot == first.slot + own_run() * kPageMultiple)) {
      if (ptx::elected()) load_box(whole, head, first, 0);
      return;
    }
    load_boxes<kRuns, kPageMultiple>(parts.run, head, run, 0);
    const uint32_t cut = __ballot_sync(kAllLanes, run.slot == PagedBox::kCut) % (1 << kRuns);
    for (uint32_t left = cut; left != 0; left &= left - 1) {
      const int row = (__ffs(left) - 1) * kPageMultiple;
      const int own_key = key + row + fresh_lane_index() % kPageMultiple;
      load_boxes<kPageMultiple, 1>(parts.row, head,
                                   PagedBox::of<kOfValues>(args.cache, work, own_key, 1), row);
    }
  }

 private:
  static WARPMAX_DEVICE int own_run() { return fresh_lane_index() % kRuns; }

  // The first kCount lanes' boxes, but for those that are cut. A branch between two loads costs
  // more than they do.
  template <int kCount, int kBoxRows>
  WARPMAX_DEVICE void load_boxes(const CUtensorMap& map, int head, PagedBox own, int row) const {
    constexpr int kAtOnce = 4;  // that registers hold
    WARPMAX_NO_UNROLL
    for (int first = 0; first < kCount; first += kAtOnce) {
      PagedBox boxes[kAtOnce];
      WARPMAX_UNROLL
      for (int n = 0; n < kAtOnce; ++n) boxes[n] = own.of_lane(first + n);
      if (!ptx::elected()) continue;
      WARPMAX_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        if (kBoxRows == 1 || boxes[n].slot != PagedBox::kCut)
          load_box(map, head, boxes[n], row + (first + n) * kBoxRows);
      }
    }
  }

  // One lane calls this. The swizzle goes by the address, so a box may start at any row.
  WARPMAX_DEVICE void load_box(const CUtensorMap& map, int head, PagedBox at, int row) const {
    WARPMAX_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      loaded.load_tile(target + (panel * kKeys + row) * kRowBytes, map,
                       {panel * kPanelColumns, head, at.slot, at.page, 0});
    }
  }
};

}  // namespace warpmax::attention::sm90
