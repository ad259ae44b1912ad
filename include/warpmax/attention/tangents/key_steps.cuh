// A block's way through the key tiles of its queries. It loads one while it works on another.
#pragma once

#include "warpmax/attention/schedule/key_tiles.cuh"
#include "warpmax/attention/tangents/tiles.cuh"

namespace warpmax::attention::tangents {

template <class Traits, class Rows>
struct QueryBlock {
  static constexpr int kThreads = Traits::kRows / kWarpRows * kLanes;

  Rows rows;
  Keys<Traits> keys[2];
  Work work;  // kept here, because the main loops have no registers to spare
};

template <class Traits, class Products, class Block>
class KeySteps {
 public:
  WARPMAX_DEVICE KeySteps(const TangentArgs& args, Block& block, const Work& found)
      : args_(args), block_(block), tiles_(args, found) {
    if (threadIdx.x == 0) block.work = found;
    ptx::sync_threads();  // it is written
    load_next();
    if (!has_next_) return;
    block.rows.template load<Block::kThreads>(
        args, found.token({found.batch, found.head, found.first_query}),
        found.queries.length - found.first_query);
  }

  // The last step's products must have ended.
  WARPMAX_DEVICE bool advance(KeyTile& tile) {
    if (!has_next_) return false;
    tile = next_;
    slot_ ^= 1;
    ptx::await_copies();
    Products::publish();
    ptx::sync_threads();  // this step's keys are here, and the last step's have been read
    return true;
  }

  WARPMAX_DEVICE const Keys<Traits>& keys() const { return block_.keys[slot_]; }

  // Once in each step.
  WARPMAX_DEVICE void load_next() {
    has_next_ = tiles_.next(args_, block_.work, next_);
    if (has_next_)
      block_.keys[slot_ ^ 1].template load<Block::kThreads>(args_, block_.work, next_.key);
  }

 private:
  const TangentArgs& args_;
  Block& block_;
  KeyTiles<Traits::kKeys, Traits::kGeneral> tiles_;
  KeyTile next_;
  bool has_next_;
  int slot_ = 1;
};

}  // namespace warpmax::attention::tangents
