// Tiles in shared memory are panels of 64 columns, each one TMA box. Loading them, and waiting
// for their products.
#pragma once

#include "warpmax/attention/sm90/tensor_maps.h"
#include "warpmax/ptx/tma.cuh"
#include "warpmax/ptx/wgmma.cuh"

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

template <int kStillRunning, int kColumns>
WARPMAX_DEVICE void await_product(Fragment<float, kColumns>& result) {
  ptx::await_products<kStillRunning>();
  ptx::pin(result.value);
}

}  // namespace warpmax::attention::sm90
