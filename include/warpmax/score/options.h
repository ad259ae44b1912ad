// The score options that softmax and attention hold alike. Each has its own band and dropout,
// because attention's band differs by sequence and its dropout is indexed by tile.
#pragma once

#include <initializer_list>

#include "warpmax/core/dtype.h"
#include "warpmax/core/view.h"

namespace warpmax {

// The kinds of work that a call's options ask for. Kernels and plans go by these, so an option that
// is one more of a kind changes neither.
struct ActiveOptions {
  bool transform;  // transform_score() does something
  bool bias;
  bool position_term;  // a PositionTerm is not 0
  bool hide;
};

// "Acc" is fp32, or fp64 for fp64 input.
struct ScoreParams {
  Real scale{1.0};
  bool has_softcap = false;
  Real softcap;
  Real inverse_softcap;
  View bias;
  View alibi_slopes;                  // Acc per row
  View hide;                          // bytes, nonzero = hidden
  View sink;                          // Acc per head
  DType bias_type = DType::kFloat32;  // the input's, or fp32

  WARPMAX_INLINE constexpr ActiveOptions active() const {
    return {.transform = has_softcap,
            .bias = static_cast<bool>(bias),
            .position_term = static_cast<bool>(alibi_slopes),
            .hide = static_cast<bool>(hide)};
  }

  // Those that have to follow when a call is cut into slices.
  template <class Visit>
  constexpr void for_each_view(Visit visit) {
    for (View* view : {&bias, &alibi_slopes, &hide, &sink}) visit(*view);
  }

  constexpr void set_softcap(double cap) {
    has_softcap = true;
    softcap = Real(cap);
    inverse_softcap = Real(1 / cap);
  }

  template <class Acc, class Index>
  WARPMAX_INLINE Acc sink_of(Index head) const {
    return *sink.row<Acc>(RowIndex<Index>{0, head, 0});
  }
};

}  // namespace warpmax
