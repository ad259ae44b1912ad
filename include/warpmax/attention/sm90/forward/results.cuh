// What a consumer warp does with its sums when they end.
#pragma once

#include "warpmax/attention/sm90/forward/pipeline.cuh"

namespace warpmax::attention::sm90 {

// A consumer warp, and the item whose sums end.
template <class Traits>
struct Ending {
  const ArgsOf<Traits>& args;
  Pipeline<Traits>& shared;
  const Work& work;
  int warp;
  bool ends_item;  // otherwise only a chunk of it

  WARPMAX_DEVICE int first_row() const { return warp * kWarpRows; }

  template <class Sums>
  WARPMAX_DEVICE void store_staged(const Sums& out, const RowFactors<float>& final) const {
    shared.rows[warp].store(out, final, args.value_size,
                            query_rows<typename Traits::T>(args, args.out, work, first_row()));
  }
};

// finish() runs while the last values are multiplied, and store() after that.
template <class Traits>
struct Results {
  using Factors = RowFactors<float>;

  template <class Softmax>
  WARPMAX_DEVICE Factors finish(const Ending<Traits>& at, const Softmax& softmax) const {
    return finish_rows(at.args, at.work, at.first_row(), softmax);
  }

  WARPMAX_DEVICE void store(const Ending<Traits>& at,
                            const Fragment<float, Traits::kValueSize>& out,
                            const Factors& final) const {
    if constexpr (!Pipeline<Traits>::kStagesRows) {
      store_rows<typename Traits::T>(at.args, at.work, at.first_row(), out, final);
    } else if (at.args.split_sums != nullptr) {
      store_split(at.args, at.work, at.first_row(), out);
    } else {
      at.store_staged(out, final);
    }
  }
};

}  // namespace warpmax::attention::sm90
