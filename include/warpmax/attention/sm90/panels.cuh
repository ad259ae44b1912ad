// Tiles in shared memory are panels of 64 columns, each one TMA box. Loading them, and
// multiplying them.
#pragma once

#include "warpmax/attention/sm90/tensor_maps.h"
#include "warpmax/ptx/tma.cuh"
#include "warpmax/ptx/wgmma.cuh"
#include "warpmax/testing/loops.cuh"

namespace warpmax::attention::sm90 {

inline constexpr int kPanelColumns = ptx::SharedMatrix::kPanelColumns;
inline constexpr int kRowBytes = ptx::SharedMatrix::kRowBytes;

// One lane calls these two.
template <int kPanels, int kPanelRows>
WARPMAX_DEVICE void load_panels(const Params& params, ptx::SharedBarrier& loaded, char* target,
                                const CUtensorMap& map, TokenAddress at, int column = 0) {
  WARPMAX_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) {
    loaded.load_tile(
        target + panel * kPanelRows * kRowBytes, map,
        {column + panel * kPanelColumns, at.head, at.token, at.outer, TokenAddress::fifth(params)});
  }
}

template <int kPanels>
WARPMAX_DEVICE void prefetch_panels(const Params& params, const CUtensorMap& map, TokenAddress at) {
  WARPMAX_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) {
    ptx::prefetch_tile(
        map, {panel * kPanelColumns, at.head, at.token, at.outer, TokenAddress::fifth(params)});
  }
}

// Starts result = rows * keys, transposed, summing over kSize features, or adds that to it. Each
// run of kRun of the keys' features starts a panel.
template <class T, int kSize, int kRun = kSize, int kKeys>
WARPMAX_DEVICE void start_dot(const ptx::SharedMatrix& rows, const ptx::SharedMatrix& keys,
                              Fragment<float, kKeys>& result, bool adds = false) {
  ptx::begin_products();
  WARPMAX_UNROLL
  for (int d = 0; d < kSize; d += 16) {
    const int column = d / kRun * ceil_div(kRun, kPanelColumns) * kPanelColumns + d % kRun;
    ptx::Product<kKeys>::template from_shared<T>(result.value, rows.at(0, d), keys.at(0, column),
                                                 adds || d > 0);
  }
  ptx::commit_products();
}

// Starts result = weights * the tokens' columns from `column` on, or adds that to it.
template <class T, int kPairs, int kColumns>
WARPMAX_DEVICE void start_weighted_sum(const uint32_t (&weights)[kPairs],
                                       const ptx::SharedMatrix& tokens, int column, bool adds,
                                       Fragment<float, kColumns>& result) {
  ptx::begin_products();
  WARPMAX_UNROLL
  for (int key = 0; key < 4 * kPairs; key += 16) {
    ptx::Product<kColumns>::template from_registers<T>(result.value, weights + key / 4,
                                                       tokens.at(key, column), adds || key > 0);
  }
  ptx::commit_products();
}

template <int kStillRunning, int kColumns>
WARPMAX_DEVICE void await_product(Fragment<float, kColumns>& result) {
  ptx::await_products<kStillRunning>();
  ptx::pin(result.value);
}

}  // namespace warpmax::attention::sm90
