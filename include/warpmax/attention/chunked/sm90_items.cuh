// Finding a chunked item takes as long as several steps. So on Hopper a warp of its own does it,
// while the producer loads the end of the item before.
#pragma once

#include "warpmax/attention/schedule/chunks.h"
#include "warpmax/attention/sm90/forward/items.cuh"

namespace warpmax::attention::sm90 {

template <class Traits>
class Items<Chunked<Traits>> {
  using Shared = Pipeline<Chunked<Traits>>;
  static constexpr int kStepsAhead = 4;

 public:
  WARPMAX_DEVICE explicit Items(Shared& shared) : shared_(shared) {}

  // What that warp runs.
  WARPMAX_DEVICE void find_all(const ChunkedArgs& args) {
    ClaimedItems claimed;
    claimed.for_each(args, [&](const Work& found) {
      if (ptx::elected()) shared_.work(count_) = found;
      announce(true);
      shared_.helpers.item_wanted.wait(count_++ % 2);
      claimed.claim_next(args);
    });
    announce(false);
  }

  // The rest is the producer's.
  template <class Use>
  WARPMAX_DEVICE void for_each(const ChunkedArgs&, Use use) {
    for (;; ++count_) {
      shared_.helpers.item_found.wait(count_ % 2);
      if (!uniform<int>(shared_.helpers.item_exists)) return;
      has_asked_ = false;
      use(shared_.work(count_));
    }
  }

  WARPMAX_DEVICE void before_step(const ChunkedArgs&, const Work& work, KeyTile tile,
                                  bool is_last) {
    const bool ends_soon = tile.key < (work.key_tiles.begin + kStepsAhead) * Traits::kKeys;
    if (has_asked_ || !(is_last || ends_soon)) return;
    has_asked_ = true;
    if (ptx::elected()) shared_.helpers.item_wanted.arrive();
  }

  // It lies in its slot already.
  WARPMAX_DEVICE void keep(const Work&, Work&) const {}

 private:
  WARPMAX_DEVICE void announce(bool exists) const {
    if (!ptx::elected()) return;
    shared_.helpers.item_exists = exists;
    shared_.helpers.item_found.arrive();
  }

  Shared& shared_;
  uint32_t count_ = 0;
  bool has_asked_ = false;
};

}  // namespace warpmax::attention::sm90
