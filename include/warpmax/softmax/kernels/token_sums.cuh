// The kernels of the losses: the sums of TokenParams, and from their gradients that of the logits.
#pragma once

#include "warpmax/softmax/plan/token_plan.h"
#include "warpmax/softmax/rows/fragment.cuh"
#include "warpmax/softmax/rows/scores.cuh"
#include "warpmax/softmax/rows/token_sums.cuh"

namespace warpmax::softmax {

template <class X, Pass kPassOf, Shape kShape = token_shape(kPassOf, sizeof(X))>
struct TokenTraits
    : KernelTraits<X, X, kPassOf, kTokenVariant, 0, kShape.vectors, true, kShape.registers> {
  using Group = std::conditional_t<kPassOf == Pass::kTokenSums,
                                   BlockGroup<TokenSums<Accumulator<X>>>, LooseGroup>;
  static constexpr bool kAnyScale = true;
  // A slice of logits has a contiguous gradient, whose rows may be aligned otherwise.
  static constexpr bool kMayShiftInputs = kPassOf == Pass::kTokenSumsBackward;
};

WARPMAX_DEVICE RowIndex<int64_t> widened(RowIndex<uint32_t> row) {
  return {row.batch, row.head, row.query};
}

// 0 outside the row.
template <class Acc, class Span>
WARPMAX_DEVICE void read_class_weights(const TokenParams& tokens, const Span& span,
                                       Acc (&weights)[Span::kKeys]) {
  if (!tokens.class_weight) {
    for_each_key(weights, [&](int k) { weights[k] = Span::kWhole ? span.shows() : span.shows(k); });
    return;
  }
  const Source<Access::kShifted> source{tokens.class_weight.data};
  Chunk<Acc, Span> chunk;
  chunk.load(source, span);
  chunk.unpack(source, span, weights);
}

// With u = score − sums.max: weight_sum += exp(u), moment += exp(u)·u, score_sum += class_weight·u.
template <class Tile, class Acc>
WARPMAX_DEVICE void add_tile(Tile& tile, const TokenParams& tokens, TokenSums<Acc, double>& sums) {
  if (tokens.moment) {
    Acc weight_sum = 0, moment = 0;
    tile.for_each([&](auto& scores, auto) {
      for_each_key(scores.value, [&](int k) {
        const Acc weight = weight_of(scores.value[k], sums.max);
        weight_sum += weight;
        if (weight != 0) moment = fma(weight, scores.value[k] - sums.max, moment);  // as weighted()
      });
    });
    sums.weight_sum += weight_sum;
    sums.moment += moment;
  } else {
    sums.weight_sum += sum_of_weights(tile, sums.max);
  }
  if (!tokens.score_sum) return;

  Acc score_sum = 0, class_weight_sum = 0;
  tile.for_each([&](auto& scores, auto span) {
    if (!span.shows()) return;
    if (!tokens.class_weight) {
      for_each_key(scores.value, [&](int k) { score_sum += scores.value[k] - sums.max; });
      class_weight_sum += span.kKeys;
      return;
    }
    Acc weights[span.kKeys];
    read_class_weights(tokens, span, weights);
    for_each_key(weights, [&](int k) {
      score_sum = fma(weights[k], scores.value[k] - sums.max, score_sum);
      class_weight_sum += weights[k];
    });
  });
  sums.score_sum += score_sum;
  sums.class_weight_sum += class_weight_sum;
}

template <class Acc>
WARPMAX_DEVICE void write_token_sums(const TokenParams& tokens, RowIndex<int64_t> index,
                                     TokenSums<Acc> sums, Acc target_score) {
  const bool counts = !tokens.ignores(index);
  if (tokens.is_stray(index)) sums.weight_sum = NAN;
  const auto write = [&](const View& view, Acc value) {
    if (view) *view.row<Acc>(index) = counts ? value : 0;
  };
  write(tokens.max, sums.max);
  write(tokens.weight_sum, sums.weight_sum);
  write(tokens.target_score, target_score);
  write(tokens.score_sum, sums.score_sum);
  write(tokens.moment, sums.moment);
  write(tokens.loss, cross_entropy_of(sums.max, sums.weight_sum, target_score));
  write(tokens.counted, 1);
}

template <class Traits>
__global__ __maxnreg__(Traits::kRegisters) void token_sums_kernel(
    const __grid_constant__ TokenArgs args) {
  using Acc = typename Traits::Acc;
  using OneKey = Span<1, false, int64_t>;
  static_assert(Share<Traits>::EdgeSpan::kKeys == 1, "a span is inside the row or outside it");
  typename Traits::Group group(args.rows.row_lanes);
  const Row<Traits> row(args.rows, args.rows.order.row(group.slot()));
  const bool counts = !row.idle() && !args.tokens.ignores(widened(row.index));
  const int64_t target_key =
      counts && group.rank() == 0 ? args.tokens.target_key(widened(row.index), row.keys) : -1;
  OnePart<Traits, Scores, OneKey> target(row, row.template span_at<OneKey>(target_key));

  // The sums follow the maximum only when it has risen by 1. Each move then shrinks the rounding
  // errors of those before it, so a rising row is as exact as any.
  Acc max = initial_max<Acc>();
  TokenSums<Acc, double> own;
  if (counts) {
    stream_once<Scores>(row, group, [&](auto& tile) {
      if (row.params.has_plain_scores()) {
        tile.for_each([&](auto& scores, auto span) { scores.compute_plain(row, span); });
      } else {
        tile.for_each([&](auto& scores, auto span) { scores.compute(row, span); });
      }
      max = largest_score(tile, max);
      if (max - own.max > 1) own = own.relative_to(max);
      add_tile(tile, args.tokens, own);
    });
  }
  const auto sums = group.total(lane_sum<group.kLanes>(own.template relative_to<Acc>(max)));
  if (group.rank() != 0 || row.idle()) return;
  target.part.compute(row, target.span);
  write_token_sums(args.tokens, widened(row.index), sums,
                   target_key >= 0 ? target.part.value[0] : 0);
}

// A token's maximum and the gradients of its sums. With u = score − max, and each sum's name for
// its gradient, a score's gradient is exp(u)·(weight_sum + moment·(1 + u)) +
// score_sum·class_weight, and the target's has target_score added.
template <class Acc>
class TokenGradient {
 public:
  WARPMAX_DEVICE TokenGradient(const TokenParams& tokens, RowIndex<int64_t> index, int64_t keys)
      : tokens_(tokens), target_(tokens.target_key(index, keys)) {
    const auto read = [&](const View& view) { return view ? *view.row<Acc>(index) : 0; };
    max_ = read(tokens.max);
    by_weight_ = read(tokens.weight_sum);
    by_target_ = read(tokens.target_score);
    by_score_ = read(tokens.score_sum);
    by_moment_ = read(tokens.moment);
  }

  template <class Span, int N>
  WARPMAX_DEVICE void of_scores(const Span& span, const Acc (&score)[N], Acc (&grad)[N]) const {
    for_each_key(grad, [&](int k) { grad[k] = weight_of(score[k], max_); });
    if (tokens_.moment) {
      for_each_key(grad, [&](int k) {
        grad[k] = grad[k] * by_weight_ + by_moment_ * weighted(grad[k], 1 + (score[k] - max_));
      });
    } else {
      for_each_key(grad, [&](int k) { grad[k] *= by_weight_; });
    }
    const int64_t place = target_ - span.key();
    const int target = place >= 0 && place < N ? static_cast<int>(place) : -1;
    if (tokens_
            .score_sum) {  // its term and the target's first, so that a lone class gets exactly 0
      Acc terms[N];
      read_class_weights(tokens_, span, terms);
      for_each_key(terms, [&](int k) { terms[k] = Math<Acc>::product(terms[k], by_score_); });
      if (target >= 0)
        for_each_key(terms, [&](int k) { terms[k] += k == target ? by_target_ : 0; });
      for_each_key(grad, [&](int k) { grad[k] += terms[k]; });
    } else if (target >= 0) {
      for_each_key(grad, [&](int k) { grad[k] += k == target ? by_target_ : 0; });
    }
  }

 private:
  const TokenParams& tokens_;
  int64_t target_;
  Acc max_, by_weight_, by_target_, by_score_, by_moment_;
};

// grad_x may be x itself: a thread writes the keys that it has read.
template <class Traits>
__global__ __maxnreg__(Traits::kRegisters) void token_sums_backward_kernel(
    const __grid_constant__ TokenArgs args) {
  using Acc = typename Traits::Acc;
  const typename Traits::Group group(args.row_warps);
  Row<Traits> row(args.rows, args.rows.order.row(group.slot()));
  if (row.idle()) return;
  const TokenGradient<Acc> gradient(args.tokens, widened(row.index), row.keys);
  if (args.tokens.ignores(widened(row.index))) row.visible = {};  // unread scores count as hidden
  const Acc scale = row.params.scale.template as<Acc>();

  const auto write = [&]<bool kPlain>(auto& tile) {
    tile.for_each([&](auto& scores, auto span) {
      kPlain ? scores.compute_plain(row, span) : scores.compute(row, span);
      Acc grad[span.kKeys];
      gradient.of_scores(span, scores.value, grad);
      if (!kPlain && row.has_transform())
        for_each_key(grad, [&](int k) { grad[k] *= scores.derivative[k]; });
      for_each_key(grad,
                   [&](int k) { grad[k] = zero_if_hidden(scores.value[k], grad[k] * scale); });
      store(row.result, span, grad);
    });
  };
  stream_once<Scores>(row, group, [&](auto& tile) {
    row.params.has_plain_scores() ? write.template operator()<true>(tile)
                                  : write.template operator()<false>(tile);
  });
}

}  // namespace warpmax::softmax
