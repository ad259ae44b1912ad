// The score options that softmax and attention hold alike. Each has its own band and dropout,
// because attention's band differs by sequence and its dropout is indexed by tile.
#pragma once

#include "warpmax/core/dtype.h"
#include "warpmax/core/view.h"

namespace warpmax {

// "Acc" is fp32, or fp64 for fp64 input.
struct ScoreParams {
  Real scale{1.0};
  Real softcap;  // 0: none
  Real inverse_softcap;
  View bias;
  View alibi_slopes;                  // Acc per row
  View hide;                          // bytes, nonzero = hidden
  View sink;                          // Acc per head
  DType bias_type = DType::kFloat32;  // the input's, or fp32

  constexpr void set_softcap(double cap) {
    softcap = Real(cap);
    inverse_softcap = Real(1 / cap);
  }

  template <class Acc, class Index>
  WARPMAX_INLINE Acc sink_of(Index head) const {
    return *sink.row<Acc>(RowIndex<Index>{0, head, 0});
  }
};

}  // namespace warpmax
