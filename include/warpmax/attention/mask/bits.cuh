// From a call's masks to a bit for each score of a fragment, set where it is hidden.
#pragma once

#include "warpmax/attention/schedule/work.h"
#include "warpmax/mma/warp.cuh"

namespace warpmax::attention {

inline constexpr uint32_t kTopBits = 0x80808080;

// The top bit of each byte that is not 0.
WARPMAX_DEVICE uint32_t nonzero_bytes(uint32_t bytes) {
  return (((bytes & ~kTopBits) + ~kTopBits) | bytes) & kTopBits;
}

// Shifts a bit for each of 16 bytes into the low end of `bits`, the first byte's lowest.
WARPMAX_DEVICE uint32_t append_bits(uint32_t bits, uint4 bytes) {
  constexpr uint32_t kGathersTopBits = 0x00204081;
  bits = __funnelshift_l(nonzero_bytes(bytes.w) * kGathersTopBits, bits, 4);
  bits = __funnelshift_l(nonzero_bytes(bytes.z) * kGathersTopBits, bits, 4);
  bits = __funnelshift_l(nonzero_bytes(bytes.y) * kGathersTopBits, bits, 4);
  return __funnelshift_l(nonzero_bytes(bytes.x) * kGathersTopBits, bits, 4);
}

// A lane reads 16 adjacent keys of both its rows, and its quad then deals out the bits.
template <int kKeys>
WARPMAX_DEVICE FragmentBits<kKeys> read_hide(const KernelArgs& args, const Work& work,
                                             int first_row, int tile_key) {
  constexpr int kWords = FragmentBits<kKeys>::kWords;
  const int lane = fresh_lane_index();
  const int key = tile_key + lane % 4 * 16;
  const char* upper = args.hide.row(work.row(args, first_row + lane_row(lane, 0)).index);
  const char* lower = args.hide.row(work.row(args, first_row + lane_row(lane, 1)).index);

  uint32_t adjacent[kWords] = {};
  if (args.hide_has_vectors && tile_key + kWords * kWordKeys <= work.keys.length) {
    WARPMAX_UNROLL
    for (int w = 0; w < kWords; ++w) {
      const auto read = [&](const char* row) {
        return __ldg(reinterpret_cast<const uint4*>(row + key + w * kWordKeys));
      };
      adjacent[w] = append_bits(append_bits(0, read(lower)), read(upper));
    }
  } else {
#pragma unroll 4
    for (int k = 0; k < 16; ++k) {
      WARPMAX_UNROLL
      for (int w = 0; w < kWords; ++w) {
        const int64_t at =
            smaller(key + w * kWordKeys + k, work.keys.length - 1) * args.hide.strides.along[kKey];
        adjacent[w] |= ((__ldg(upper + at) != 0 ? 1U : 0) | (__ldg(lower + at) != 0 ? 1U << 16 : 0))
                       << k;
      }
    }
  }

  FragmentBits<kKeys> bits{};
  WARPMAX_UNROLL
  for (int w = 0; w < kWords; ++w) {
    WARPMAX_UNROLL
    for (int reader = 0; reader < 4; ++reader) {
      const uint32_t pairs =
          __shfl_sync(kAllLanes, adjacent[w], reader, 4) >> lane_column(lane) & 0x03030303;
      bits.word[w] |= ((pairs | pairs >> 6) & 0x000F000F) << (4 * reader);
    }
  }
  return bits;
}

template <int kKeys>
WARPMAX_DEVICE void add_ranges(const KernelArgs& args, const Work& work, int first_row,
                               int tile_key, FragmentBits<kKeys>& bits) {
  WARPMAX_NO_UNROLL
  for (int r = 0; r < 2; ++r) {
    const int lane = fresh_lane_index();
    const KeyRange<int>* runs =
        args.ranges.of(work.token(work.row(args, first_row + lane_row(lane, r)).index));
    const auto in_tile = [&](const int* key) { return larger(__ldg(key), 0) - tile_key; };
    uint32_t unseen = ~0U;
    WARPMAX_NO_UNROLL
    for (int run = 0; run < args.ranges.runs; ++run)
      unseen &= bits.outside(lane, {in_tile(&runs[run].begin), in_tile(&runs[run].end)});
    bits.set_rows(r == 0 ? unseen : 0, r == 0 ? 0 : unseen);
  }
}

// A word's keys lie in one block.
template <int kKeys>
WARPMAX_DEVICE void add_hidden_blocks(const KernelArgs& args, const Work& work, int first_row,
                                      int tile_key, FragmentBits<kKeys>& bits) {
  static_assert(kBlockUnit % kWordKeys == 0);
  WARPMAX_NO_UNROLL
  for (int r = 0; r < 2; ++r) {
    const RowIndex<int> row = work.row(args, first_row + lane_row(fresh_lane_index(), r)).index;
    WARPMAX_UNROLL
    for (int w = 0; w < bits.kWords; ++w) {
      if (args.hide_blocks.hides(row, smaller(tile_key + w * kWordKeys, work.keys.length - 1)))
        bits.word[w] |= 0xFFFFU << 16 * r;
    }
  }
}

template <int kKeys>
WARPMAX_DEVICE FragmentBits<kKeys> read_mask(const KernelArgs& args, const Work& work,
                                             int first_row, int tile_key) {
  FragmentBits<kKeys> bits{};
  if (args.hide) bits = read_hide<kKeys>(args, work, first_row, tile_key);
  if (args.ranges) add_ranges(args, work, first_row, tile_key, bits);
  if (args.hide_blocks) add_hidden_blocks(args, work, first_row, tile_key, bits);
  return bits;
}

}  // namespace warpmax::attention
