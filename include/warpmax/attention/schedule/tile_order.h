// The order in which tiles of queries are worked on.
//
// A plane is one head of one sequence. Planes are taken in sections whose keys fit in L2, and a
// section's last query tiles come first: they are the longest under a causal mask, so the work that
// is left at the end comes in small pieces.
#pragma once

#include "warpmax/core/integers.h"

namespace warpmax::attention {

struct TileIndex {
  uint32_t batch;
  uint32_t head;
  uint32_t tile;
  uint32_t split;
};

class TileOrder {
 public:
  struct Sizes {
    int64_t batches = 1;
    int64_t heads = 1;
    int64_t tiles = 1;
    int64_t splits = 1;
    int64_t section_planes = 1;
    bool batch_fastest = false;  // so that a bias that batches share is read from memory once

    constexpr int64_t items() const { return batches * heads * tiles * splits; }
  };

  constexpr TileOrder() = default;

  // There must be at least 1 and at most INT32_MAX items.
  constexpr explicit TileOrder(const Sizes& sizes)
      : splits_(sizes.splits),
        section_planes_(smaller(sizes.section_planes, sizes.batches * sizes.heads)),
        section_items_(section_planes_.value() * sizes.tiles),
        // The odd planes go first, so that the last section is whole.
        first_planes_((sizes.batches * sizes.heads - 1) % section_planes_.value() + 1),
        fastest_(sizes.batch_fastest ? sizes.batches : sizes.heads),
        tiles_(sizes.tiles),
        items_(sizes.items()),
        batch_fastest_(sizes.batch_fastest) {}

  WARPMAX_INLINE constexpr uint32_t items() const { return items_; }
  WARPMAX_INLINE constexpr bool has_one_tile() const { return tiles_ == 1; }
  WARPMAX_INLINE constexpr uint32_t splits() const { return splits_.value(); }

  WARPMAX_INLINE constexpr TileIndex operator[](uint32_t item) const {
    const uint32_t split = splits_.take_digit(item);
    const uint32_t first_items = first_planes_.value() * tiles_;
    uint32_t plane = 0;
    if (item < first_items) {
      plane = first_planes_.take_digit(item);
    } else {
      uint32_t section = item - first_items;
      item = section_items_.take_digit(section);
      plane = first_planes_.value() + section * section_planes_.value() +
              section_planes_.take_digit(item);
    }
    const TileIndex index = this->plane(plane);
    return {index.batch, index.head, tiles_ - 1 - item, split};
  }

  // All that there is to an item where a plane has one.
  WARPMAX_INLINE constexpr TileIndex plane(uint32_t number) const {
    const uint32_t fast = fastest_.take_digit(number);
    return {batch_fastest_ ? fast : number, batch_fastest_ ? number : fast, 0, 0};
  }

 private:
  Divisor splits_;
  Divisor section_planes_;
  Divisor section_items_;
  Divisor first_planes_;
  Divisor fastest_;
  uint32_t tiles_ = 0;
  uint32_t items_ = 0;
  bool batch_fastest_ = false;
};

}  // namespace warpmax::attention
