// A warp that adds each step's dS to the gradient of a bias. It reads dS by whole rows: L2
// is slow to take the scattered additions that a dS warpgroup would make.
#pragma once

#include "warpmax/attention/sm90/backward/pipeline.cuh"
#include "warpmax/attention/tile/rules.cuh"
#include "warpmax/ptx/atomic.cuh"

namespace warpmax::attention::sm90::backward {

template <class Traits>
class DbiasWriter {
  using T = typename Traits::T;
  using Shared = Pipeline<Traits>;
  using Tile = typename Shared::Scores;
  static constexpr int kLaneKeys = 4;
  static constexpr int kRowLanes = Shared::kKeys / kLaneKeys;
  static constexpr int kRowsAtOnce = kLanes / kRowLanes;

 public:
  static WARPMAX_DEVICE void run(const BackwardArgs& args, Shared& shared) {
    if constexpr (Traits::kGeneral) testing::note_loop<DbiasWriter>();
    const int64_t stride = args.grad.bias.strides.along[kQuery];
    for (uint32_t step = 0; (shared.await_step(step) & kEndsStream) == 0; ++step) {
      const Work& work = shared.queries(step).work;
      const int lane = fresh_lane_index();
      const int row = lane / kRowLanes;
      const int column = lane % kRowLanes * kLaneKeys;
      const int key = shared.queries(step).tile.key + column;
      const int keys = smaller(work.keys.length - key, kLaneKeys);
      const int rows = work.last_query + 1 - work.first_query;
      char* target =
          args.grad.bias.row(RowIndex<int>{work.batch, work.head, work.first_query + row}) +
          key * sizeof(float);
      const bool has_vectors = (reinterpret_cast<uintptr_t>(target) | stride) % 16 == 0;
      shared.finished.arrive(step);

      shared.ds_written.await(step);
      Tile& tile = shared.results(step).ds;
      int done = 0;
      if (__all_sync(kAllLanes, has_vectors)) {
        WARPMAX_NO_UNROLL
        for (; keys == kLaneKeys && done + 8 <= rows; done += 8)
          add_eight_rows(tile, done, row, column, target, stride);
      }
      WARPMAX_NO_UNROLL
      for (done += row; keys > 0 && done < rows;
           done += kRowsAtOnce, target += kRowsAtOnce * stride) {
        WARPMAX_UNROLL
        for (int i = 0; i < kLaneKeys; ++i) {
          if (i < keys)
            ptx::add_to(reinterpret_cast<float*>(target) + i,
                        static_cast<float>(tile.at(done, column + i)));
        }
      }
      shared.dbias_added.arrive(step);
    }
  }

 private:
  // The tile's layout repeats every eight rows. Moves `target` on.
  static WARPMAX_DEVICE void add_eight_rows(Tile& tile, int first_row, int row, int column,
                                            char*& target, int64_t stride) {
    uint2 pairs[8 / kRowsAtOnce];
    const uint32_t first = ptx::shared_address(&tile.at(row, column)) + first_row * kRowBytes;
    WARPMAX_UNROLL
    for (int r = 0; r < 8; r += kRowsAtOnce)
      pairs[r / kRowsAtOnce] =
          *static_cast<const uint2*>(__cvta_shared_to_generic((first ^ r * 16) + r * kRowBytes));
    WARPMAX_UNROLL
    for (const uint2& four : pairs) {
      ptx::add_to(reinterpret_cast<float*>(target), ptx::unpack<T>(four.x, 0),
                  ptx::unpack<T>(four.x, 1), ptx::unpack<T>(four.y, 0), ptx::unpack<T>(four.y, 1));
      target += kRowsAtOnce * stride;
    }
  }
};

}  // namespace warpmax::attention::sm90::backward
