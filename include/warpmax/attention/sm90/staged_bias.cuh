// A tile of the bias that TMA has put in shared memory.
#pragma once

#include "warpmax/attention/sm90/panels.cuh"
#include "warpmax/attention/tile_rules.cuh"
#include "warpmax/ptx/mma.cuh"

namespace warpmax::attention::sm90 {

// Its panels have kPanelRows. kMayBe is false in kernels with no room for it.
template <class T, int kPanelRows, bool kMayBe>
struct StagedBias {
  const char* tile;
  int rows;  // see TensorMaps::bias_rows
  int first_row;

  // False if the bias is not staged.
  template <int kKeys>
  WARPMAX_DEVICE bool read(int run, BiasRun<float, kKeys>& bias) const {
    if (!kMayBe || rows == 0) return false;
    const int lane = fresh_lane_index();
    const int row = rows == 1 ? 0 : first_row + lane % 16;
    const int swizzled_chunk = lane / 16 ^ row % 8;
    const uint32_t address = ptx::shared_address(tile) + row * kRowBytes + swizzled_chunk * 16;

    uint32_t pairs[kKeys / 4];
    WARPMAX_UNROLL
    for (int part = 0; part < kKeys / 16; ++part) {
      const int key = run * kKeys + part * 16;
      ptx::load_matrices(
          (address ^ key % kPanelColumns * 2) + key / kPanelColumns * kPanelRows * kRowBytes,
          pairs + 4 * part);
    }
    bias.finite = ptx::all_finite<T>(pairs);
    WARPMAX_UNROLL
    for (int e = 0; e < kKeys / 2; ++e) bias.values[e] = ptx::unpack<T>(pairs[e / 2], e % 2);
    return true;
  }
};

}  // namespace warpmax::attention::sm90
