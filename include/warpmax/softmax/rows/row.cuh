// One row, as its threads see it: where its tensors lie, how it is cut, and which keys show.
#pragma once

#include "warpmax/softmax/plan/kernel_args.h"
#include "warpmax/softmax/rows/chunk.cuh"
#include "warpmax/softmax/rows/traits.cuh"

namespace warpmax::softmax {

template <class Traits, class RowNumber = uint32_t>
struct Row {
  using Acc = typename Traits::Acc;
  using Index = typename Traits::Index;
  using Result =
      std::conditional_t<Traits::kPass == Pass::kForward, typename Traits::Y, typename Traits::X>;
  using Input =
      Source<Access::kAligned, Traits::kMayShiftInputs ? Access::kShifted : Access::kAligned>;
  using Option =
      std::conditional_t<Traits::kGeneral, Source<Access::kAligned, Access::kStrided>,
                         Source<Traits::kUnaligned ? Access::kShifted : Access::kAligned>>;

  const Params& params;
  RowIndex<RowNumber> index;
  Index keys;  // 0 in an idle slot, whose threads still take part in reductions
  KeyRange<Index> visible;
  Result* result;
  RowSplit<Traits::kWidth, Index> split;
  Input x, y, grad_y;
  Option hide = {}, bias = {};
  PositionTerm<Acc> position_term;
  RowStats<Acc> stats = {};  // when going backward from x

  WARPMAX_DEVICE Row(const KernelArgs& args, RowIndex<RowNumber> index)
      : params(args.params),
        index(index),
        keys(index.query < static_cast<RowNumber>(params.size[kQuery])
                 ? static_cast<Index>(params.size[kKey])
                 : 0),
        visible(params.band.template visible<Index>(index.query, keys)),
        result(ptx::opaque(result_view().template row<Result>(index))),
        split(Traits::kUnaligned ? phase() : 0, keys),
        x(source<Input>(params.x, args.access.x)),
        y(source<Input>(params.y, args.access.y)),
        grad_y(source<Input>(params.grad_y, args.access.grad_y)) {
    if (has_hide()) hide = source<Option>(params.hide, args.access.hide);
    if (has_bias()) bias = source<Option>(params.bias, args.access.bias);
    if (idle()) return;
    if (has_position_term()) position_term = {params, index};
    if (Traits::kPass == Pass::kBackwardFromX) {
      stats = *params.stats.template row<RowStats<Acc>>(index);
    }
  }

  WARPMAX_DEVICE bool idle() const { return keys == 0; }
  WARPMAX_DEVICE bool has_result() const {
    return Traits::kPass == Pass::kForward || Traits::kPass == Pass::kTokenSums || params.grad_x;
  }
  WARPMAX_DEVICE bool takes_logarithm() const {
    return Traits::kLogarithm && (!Traits::kGeneral || params.logarithm);
  }
  WARPMAX_DEVICE bool has_transform() const {
    return Traits::kTransform && params.active().transform;
  }
  WARPMAX_DEVICE bool has_bias() const {
    return Traits::kGeneral ? params.active().bias : Traits::kBias;
  }
  WARPMAX_DEVICE bool has_fp32_bias() const {
    return Traits::kGeneral && !std::is_same_v<typename Traits::X, float> &&
           params.bias_type == DType::kFloat32;
  }
  WARPMAX_DEVICE bool has_position_term() const {
    return Traits::kPositionTerm && params.active().position_term;
  }
  WARPMAX_DEVICE bool has_hide() const {
    return Traits::kHide && (!Traits::kMayLackHide || params.active().hide);
  }
  WARPMAX_DEVICE bool has_sink() const { return !!params.sink; }
  WARPMAX_DEVICE bool has_dropout() const { return params.dropout.seed != nullptr; }

  WARPMAX_DEVICE Acc sink() const { return params.sink_of<Acc>(index.head); }

  // Returns a function from a span to its draws.
  WARPMAX_DEVICE auto dropout_draws() const {
    return [seed = __ldg(params.dropout.seed), first = params.position(index)](auto span) {
      return Draws<span.kKeys>(seed, first + span.base + span.offset);
    };
  }

  // A span from key `base`. Vectors end where the last edge begins.
  template <class Span>
  WARPMAX_DEVICE Span span_at(Index base) const {
    const Index end = Span::kWhole ? split.end() : keys;
    ptx::opaque(base);
    Span span{
        base, 0, {-base, end - base}, {visible.begin - base, smaller(visible.end, end) - base}};
    ptx::opaque(span.inside.end);
    ptx::opaque(span.visible.begin);
    ptx::opaque(span.visible.end);
    return span;
  }

 private:
  WARPMAX_DEVICE const View& result_view() const {
    if (Traits::kPass == Pass::kTokenSums) return params.x;  // only for where to cut the row
    return Traits::kPass == Pass::kForward ? params.y : params.grad_x;
  }

  // The device's side of result_phases().
  WARPMAX_DEVICE uint32_t phase() const {
    return has_result() ? reinterpret_cast<uintptr_t>(result) / sizeof(Result)
                        : params.position(index);
  }

  template <class RowSource>
  WARPMAX_DEVICE RowSource source(const View& view, Access access) const {
    return {ptx::opaque(view.row(index)), view.strides.along[kKey], access};
  }
};

}  // namespace warpmax::softmax
