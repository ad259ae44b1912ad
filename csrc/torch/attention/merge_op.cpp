// The op that joins the pieces of a split sequence.
#include "warpmax/attention/plan/merge.h"

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>

#include <algorithm>

#include "attention/results.h"
#include "attention/views.h"
#include "checks.h"
#include "op.h"
#ifdef WARPMAX_WITH_CUDA
#include "warpmax/attention/cuda.h"
#endif

namespace warpmax::ops {
namespace {

using attention::Merge;

template <class T, class Acc>
void add_share(std::vector<Acc>& sums, const Merge::Row<Acc>& row, int part) {
  const auto* out = reinterpret_cast<const T*>(row.outs[part]);
  const Acc share = row.shares[part];
  if (out == nullptr) return;
  for (size_t d = 0; d < sums.size(); ++d) sums[d] += share * static_cast<Acc>(out[d]);
}

template <class T>
void merge_on_cpu(const Merge& merge) {
  using Acc = Accumulator<T>;
  at::parallel_for(0, merge.rows(), 256, [&](int64_t begin, int64_t end) {
    std::vector<Acc> sums;
    for (int64_t number = begin; number < end; ++number) {
      const auto row = merge.weigh_row<Acc>(number);
      sums.assign(merge.size[kKey], 0);
      add_share<Acc>(sums, row, Merge::kEarlier);
      for (int piece = 0; piece < Merge::kMostPieces; ++piece) add_share<T>(sums, row, piece);
      if (merge.is_last) {
        std::ranges::copy(sums, reinterpret_cast<T*>(row.merged));
      } else {
        std::ranges::copy(sums, reinterpret_cast<Acc*>(row.merged));
      }
    }
  });
}

void run_merge(const Merge& merge, at::Device device) {
  check_back_end(device);
#ifdef WARPMAX_WITH_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    return check_launch(attention::cuda_backend::run(merge, c10::cuda::getCurrentCUDAStream()));
  }
#endif
  dispatch_type<at::Half, at::BFloat16>(merge.type, [&]<class T>() { merge_on_cpu<T>(merge); });
}

// Attention's results for the tokens from `start` on.
struct PartTensors {
  Tensor out;
  Tensor lse;
  Tensor residual;
  int64_t start = 0;

  void check_fits(const PartTensors& merged, at::ScalarType out_type) const {
    TORCH_CHECK_VALUE(out.dim() == merged.out.dim() && out.stride(-1) == 1,
                      "a part takes attention's results, with adjacent features");
    const int64_t tokens = out.size(-3);
    TORCH_CHECK_VALUE(start >= 0 && start <= merged.out.size(-3) - tokens, "a part of ", tokens,
                      " tokens from ", start, " on lies outside ", merged.out.size(-3), " tokens");
    const Tensor rows = merged.lse.narrow(-1, start, tokens);
    check_like(out, "out", merged.out.narrow(-3, start, tokens), "its tokens", out_type);
    check_like(lse, "lse", rows, "its rows", rows.scalar_type());
    check_like(residual, "residual", rows, "its rows", rows.scalar_type());
    for (const Tensor& tensor : {out, lse, residual}) check_has_memory(tensor, "a part");
  }

  Merge::Part view() const {
    return {tokens_of(out), rows_of(lse), rows_of(residual), start, out.size(-3)};
  }
};

// The lists have an entry for each piece. `earlier` is empty, or holds the results of a merge that
// was not the last, whose `out` is in the working type.
Values merge_op(const Values& arguments) {
  const std::vector<Tensor> outs = arguments["outs"].toTensorVector();
  const std::vector<Tensor> lses = arguments["lses"].toTensorVector();
  const std::vector<Tensor> residuals = arguments["residuals"].toTensorVector();
  const std::vector<int64_t> starts = arguments["starts"].toIntVector();
  const std::vector<Tensor> earlier = arguments["earlier"].toTensorVector();
  const size_t pieces = outs.size();
  TORCH_CHECK_VALUE(pieces <= Merge::kMostPieces && lses.size() == pieces &&
                        residuals.size() == pieces && starts.size() == pieces,
                    "outs, lses, residuals and starts take the same number of pieces, at most ",
                    Merge::kMostPieces);
  TORCH_CHECK_VALUE(earlier.empty() || earlier.size() == 3, "earlier takes a merge's 3 results");
  const Tensor q = arguments.tensor("q");
  check_floating(q, "q");
  TORCH_CHECK_VALUE(q.dim() == 3 || q.dim() == 4, "q takes attention's queries");

  const bool is_last = arguments.flag("is_last");
  const at::ScalarType type = q.scalar_type();
  const at::ScalarType working_type = at::toOpMathType(type);
  const PartTensors merged{
      allocate(q, out_shape(q, arguments.tensor("v")), is_last ? type : working_type),
      allocate_rows(q), allocate_rows(q)};
  if (!q.is_meta() && merged.out.numel() != 0) {
    Merge merge{.size = {q.dim() == 4 ? q.size(0) : 1, q.size(-2), q.size(-3), merged.out.size(-1)},
                .type = dtype_of(type),
                .is_last = is_last,
                .merged = merged.view()};
    const auto add = [&](size_t place, const PartTensors& part, at::ScalarType out_type) {
      part.check_fits(merged, out_type);
      merge.parts[place] = part.view();
    };
    for (size_t n = 0; n < pieces; ++n) add(n, {outs[n], lses[n], residuals[n], starts[n]}, type);
    if (!earlier.empty()) add(Merge::kEarlier, {earlier[0], earlier[1], earlier[2]}, working_type);
    run_merge(merge, q.device());
  }
  return {{"out", merged.out}, {"lse", merged.lse}, {"lse_residual", merged.residual}};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpmax, library) {
  // q and v give the results their shapes and type, and are not read.
  Op::define(library, "attention_merge",
             "Tensor q, Tensor v, Tensor[] outs, Tensor[] lses, Tensor[] residuals, int[] starts, "
             "Tensor[] earlier, bool is_last",
             {"out", "lse", "lse_residual"}, merge_op);
}

}  // namespace warpmax::ops
