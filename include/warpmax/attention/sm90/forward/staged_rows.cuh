// Shared memory through which a warp's finished rows pass, so that it stores whole cache lines.
#pragma once

#include "warpmax/attention/sm90/panels.cuh"
#include "warpmax/attention/tile/results.cuh"
#include "warpmax/mma/shared_tile.cuh"

namespace warpmax::attention::sm90 {

template <class T>
class StagedRows {
 public:
  // As store_fragment().
  template <int kColumns, class Target>
  WARPMAX_DEVICE void store(const Fragment<float, kColumns>& values, const RowFactors<float>& final,
                            int columns, Target target) {
    const int lane = fresh_lane_index();
    const int first_column = lane % 8 * 8;
    const auto own_row = reinterpret_cast<uintptr_t>(target(lane % kWarpRows));
    T* rows[4];
    WARPMAX_UNROLL
    for (int i = 0; i < 4; ++i)
      rows[i] = reinterpret_cast<T*>(__shfl_sync(kAllLanes, own_row, lane / 8 + 4 * i));

    WARPMAX_UNROLL
    for (int column = 0; column < kColumns; column += kPanelColumns) {
      uint32_t pairs[kPanelColumns / 4] = {};
      WARPMAX_UNROLL
      for (int p = 0; p < kPanelColumns / 4; ++p) {
        const int e = column / 2 + 2 * p;
        if (e < values.kSize)
          pairs[p] = ptx::pack_scaled<T>(values[e], values[e + 1], final.factor[row_of(e)]);
      }
      tile_.write(lane, 0, pairs);
      __syncwarp();  // the panel is written
      uint4 runs[4];
      WARPMAX_UNROLL
      for (int i = 0; i < 4; ++i)
        runs[i] = reinterpret_cast<const uint4&>(tile_.at(lane / 8 + 4 * i, first_column));
      __syncwarp();  // and read
      WARPMAX_UNROLL
      for (int i = 0; i < 4; ++i) {
        ptx::store_if(rows[i] != nullptr && column + first_column < columns,
                      rows[i] + column + first_column,
                      {runs[i].x, runs[i].y, runs[i].z, runs[i].w});
      }
    }
  }

 private:
  mma::SharedTile<T, kWarpRows, kPanelColumns> tile_;
};

}  // namespace warpmax::attention::sm90
