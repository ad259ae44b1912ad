// A tile of the bias that TMA has put in shared memory.
#pragma once

#include "warpmax/attention/sm90/panels.cuh"
#include "warpmax/attention/tile/rules.cuh"
#include "warpmax/ptx/mma.cuh"

namespace warpmax::attention::sm90 {

// A lane's share of the bias of some keys, as it is stored.
template <class T, int kKeys>
struct BiasPairs {
  uint32_t pairs[kKeys / 4];
  bool finite;

  WARPMAX_DEVICE float operator[](int element) const {
    return ptx::unpack<T>(pairs[element / 2], element % 2);
  }
};

// Its panels have kPanelRows. kHasRoom is false in kernels that never stage it.
template <class T, int kPanelRows, bool kHasRoom>
struct StagedBias {
  static constexpr bool kMayExist = kHasRoom;

  const char* tile;
  int rows;  // see TensorMaps::bias_rows
  int first_row;

  template <int kKeys>
  struct Begun {
    StagedBias staged;
    BiasPairs<T, kKeys> first;

    WARPMAX_DEVICE BiasPairs<T, kKeys> run(int number) const {
      return number == 0 ? first : staged.template read_pairs<kKeys>(number);
    }
  };

  // What TileRules::apply() takes. Of a bias that is certain, the first run of kKeys is read now,
  // while the scores are awaited.
  template <Options kOptions, int kKeys>
  WARPMAX_DEVICE auto prepare() const {
    if constexpr ((kOptions & kStagedBias) != 0) {
      return Begun<kKeys>{*this, read_pairs<kKeys>(0)};
    } else {
      return *this;
    }
  }

  // False if the bias is not staged.
  template <int kKeys>
  WARPMAX_DEVICE bool read(int run, BiasRun<float, kKeys>& bias) const {
    if (rows == 0) return false;
    const BiasPairs<T, kKeys> stored = read_pairs<kKeys>(run);
    bias.finite = stored.finite;
    WARPMAX_UNROLL
    for (int e = 0; e < kKeys / 2; ++e) bias.values[e] = stored[e];
    return true;
  }

  template <int kKeys>
  WARPMAX_DEVICE BiasPairs<T, kKeys> read_pairs(int run) const {
    const int lane = fresh_lane_index();
    const int row = rows == 1 ? 0 : first_row + lane % 16;
    const int swizzled_chunk = lane / 16 ^ row % 8;
    const uint32_t address = ptx::shared_address(tile) + row * kRowBytes + swizzled_chunk * 16;

    BiasPairs<T, kKeys> bias;
    WARPMAX_UNROLL
    for (int part = 0; part < kKeys / 16; ++part) {
      const int key = run * kKeys + part * 16;
      ptx::load_matrices(
          (address ^ key % kPanelColumns * 2) + key / kPanelColumns * kPanelRows * kRowBytes,
          bias.pairs + 4 * part);
    }
    bias.finite = ptx::all_finite<T>(bias.pairs);
    return bias;
  }
};

}  // namespace warpmax::attention::sm90
