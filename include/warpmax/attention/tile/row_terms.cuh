// Δ = sum(O ∘ dO) and the rest of each row's terms, for one warp's 16 rows.
#pragma once

#include "warpmax/attention/tile/gradients.cuh"
#include "warpmax/core/vector.h"

namespace warpmax::attention {

// Writes the RowTerms. A quad's first lane returns the ShortTerms of its upper row, and its second
// those of its lower. A lane has kRuns runs of features of each row on their way at once.
template <class T, int kRuns = 2, bool kHasVectors = true, class Acc = Accumulator<T>>
WARPMAX_DEVICE ShortTerms<Acc> find_row_terms(const BackwardArgs& args, const Work& work,
                                              int first_row) {
  constexpr int kAtOnce = kHasVectors ? 16 / sizeof(T) : 1;
  using Run = Vector<T, kAtOnce>;
  const int lane = lane_index();
  const auto token = [&](int r) {
    const int query = work.first_query + first_row + lane_row(lane, r);
    return work.token({work.batch, work.head, smaller(query, work.last_query)});
  };
  const SavedRow<Acc> saved(args, args.grad, token(lane % 2));

  const Run* out[2] = {args.out.row<Run>(token(0)), args.out.row<Run>(token(1))};
  const Run* grad[2] = {args.grad.out.row<Run>(token(0)), args.grad.out.row<Run>(token(1))};
  // dS subtracts this from a number that may be its equal, so in fp32 its roundings would show.
  using Sum = std::conditional_t<sizeof(T) == 2, float, double>;
  Sum dots[2] = {};
  for (int run = lane % 4; run * kAtOnce < args.value_size; run += 4 * kRuns) {
    Run runs[2 * kRuns][2];
    WARPMAX_UNROLL
    for (int i = 0; i < 2 * kRuns; ++i) {
      const int own = run + i / 2 * 4;
      runs[i][0] = ptx::load_or_zero(own * kAtOnce < args.value_size, out[i % 2] + own);
      runs[i][1] = ptx::load_or_zero(own * kAtOnce < args.value_size, grad[i % 2] + own);
    }
    WARPMAX_UNROLL
    for (int i = 0; i < 2 * kRuns; ++i) {
      WARPMAX_UNROLL
      for (int f = 0; f < kAtOnce; ++f)
        dots[i % 2] +=
            static_cast<Sum>(runs[i][0].element[f]) * static_cast<Sum>(runs[i][1].element[f]);
    }
  }
  for (Sum& dot : dots) dot = quad_sum(dot);

  const int number = first_row + lane_row(lane, lane % 2);
  if (lane % 4 >= 2 || work.first_query + number > work.last_query) return {};
  const RowTerms<Acc> terms = saved.terms(args, args.grad, token(lane % 2),
                                          static_cast<Acc>(lane % 2 == 0 ? dots[0] : dots[1]));
  args.terms_of<Acc>(args.rows_of(work))[number] = terms;
  return ShortTerms<Acc>::of(terms);
}

// From what that returns, both rows' terms in every lane.
WARPMAX_DEVICE LaneTerms<ShortTerms<float>> share_terms(ShortTerms<float> own) {
  LaneTerms<ShortTerms<float>> terms;
  WARPMAX_UNROLL
  for (int r = 0; r < 2; ++r)
    terms.row[r] = {__shfl_sync(kAllLanes, own.offset, r, 4),
                    __shfl_sync(kAllLanes, own.dot, r, 4)};
  return terms;
}

}  // namespace warpmax::attention
