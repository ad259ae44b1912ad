// What the backward pass works on, beside the forward pass's Params, and its rule for a row.
#pragma once

#include "warpmax/attention/plan/params.h"
#include "warpmax/score/probability.h"

namespace warpmax::attention {

// Each has the axes of what it is the gradient of.
struct Gradients {
  View out;
  View lse;  // optional
  View q;
  View k;
  View v;
  View bias;  // optional, Acc, with adjacent keys; it is added to
  View sink;  // optional, Acc; one term per row, as `lse`
  bool deterministic = false;
  // Instead of Acc. Only where suits_fp32_kernels(), and not if deterministic.
  bool bias_is_fp64 = false;
};

constexpr bool has_scores(const Params& params) {
  return params.size[kBatch] > 0 && params.out_rows() > 0 && params.size[kQuery] > 0 &&
         params.key_tokens() > 0 && params.size[kKey] > 0;
}

// probability = exp(score - lse - residual), and the score's gradient is
// probability * (its own gradient - dot).
template <class Acc>
struct RowTerms {
  Acc lse = INFINITY;  // so for a row with no probabilities
  Acc residual = 0;
  Acc dot = 0;

  // No more than 0, even from a huge score that was rounded otherwise than in the forward pass.
  template <class V>
  WARPMAX_INLINE V log_probability(V score) const {
    const V exponent = score - V(lse) - V(residual);
    return Math<V>::where(is_hidden(score), score, Math<V>::where(exponent > V(0), V(0), exponent));
  }

  template <class V>
  WARPMAX_INLINE V probability(V score) const {
    return Math<V>::exp(log_probability(score));
  }
};

// What most tiles need of a row: probability = exp2(score * log2(e) + offset).
template <class Acc>
struct alignas(2 * sizeof(Acc)) ShortTerms {
  Acc offset = -INFINITY;  // so for a row with no probabilities
  Acc dot = 0;

  // The offset is rounded, which a huge one shows. Then it is +inf, and the RowTerms are needed.
  static WARPMAX_INLINE ShortTerms of(const RowTerms<Acc>& terms) {
    const bool serves = Math<Acc>::abs(terms.lse) < 700 || terms.lse == INFINITY;
    return {serves ? (terms.lse + terms.residual) * -static_cast<Acc>(M_LOG2E) : INFINITY,
            terms.dot};
  }

  WARPMAX_INLINE bool serves() const { return offset != INFINITY; }
};

// Of a row. It has room for two ShortTerms, so that each tile's start on a 16-byte boundary.
template <class Acc>
inline constexpr int kTermBytes = 2 * sizeof(ShortTerms<Acc>) + sizeof(RowTerms<Acc>);

// What the forward pass and the caller give for a row. It is read before the row's sum is awaited.
template <class Acc>
class SavedRow {
 public:
  WARPMAX_INLINE SavedRow(const Params& params, const Gradients& grad, RowIndex<int> token)
      : lse_(*params.lse.row<Acc>(token)),
        residual_(params.lse_residual ? *params.lse_residual.row<Acc>(token) : 0),
        grad_lse_(grad.lse ? *grad.lse.row<Acc>(token) : 0) {}

  // `dot` is the sum over the row of out times its gradient. Writes the sink's term.
  WARPMAX_INLINE RowTerms<Acc> terms(const Params& params, const Gradients& grad,
                                     RowIndex<int> token, Acc dot) const {
    const auto terms =
        is_hidden(lse_) ? RowTerms<Acc>{} : RowTerms<Acc>{lse_, residual_, dot - grad_lse_};
    if (grad.sink) {
      *grad.sink.row<Acc>(token) =
          score_gradient(terms.probability(params.sink_of<Acc>(token.head)), Acc(0), terms.dot);
    }
    return terms;
  }

 private:
  Acc lse_;
  Acc residual_;
  Acc grad_lse_;
};

}  // namespace warpmax::attention
