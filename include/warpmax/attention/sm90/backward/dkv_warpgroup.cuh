// A warpgroup that keeps an item's dV, or its dK, or both, in registers.
//
// A product is fastest when it is wide, so with few features it holds them transposed.
#pragma once

#include "warpmax/attention/sm90/backward/pipeline.cuh"
#include "warpmax/attention/tile/gradient_results.cuh"

namespace warpmax::attention::sm90::backward {

// kSize is that of the gradients that it has.
template <class Traits, int kSize>
class DkvWarpgroup {
  using T = typename Traits::T;
  using Shared = Pipeline<Traits>;
  static constexpr int kRows = Traits::kRows;
  static constexpr int kKeys = Shared::kKeys;
  static constexpr int kGradients = 2 / Shared::kDkvWarpgroups;
  static constexpr bool kTransposed = kSize <= ptx::kWarpgroupRows;
  // The sums are parts of 64 rows by kWidth, one under another or side by side.
  static constexpr int kWidth = kTransposed ? kKeys : kSize == 256 ? 128 : kSize;
  static constexpr int kParts = kTransposed ? 1 : kSize / kWidth * (kKeys / ptx::kWarpgroupRows);
  static constexpr int kPartRows = kSize > kWidth ? 0 : ptx::kWarpgroupRows;
  static constexpr int kPartColumns = kSize > kWidth ? kWidth : 0;
  using Sums = Fragment<float, kWidth>[kParts];

 public:
  // `warp` counts the warps of all dKV warpgroups.
  WARPMAX_DEVICE DkvWarpgroup(const BackwardArgs& args, Shared& shared, int warp)
      : args_(args), shared_(shared), warp_(warp) {}

  WARPMAX_DEVICE void run() {
    const bool draws = Traits::kGeneral && Shared::kDsWarpgroups == 1 &&
                       args_.dropout.seed != nullptr && !is_of_keys(0);
    Sums sums[kGradients] = {};
    for (uint32_t step = 0, flags; ((flags = shared_.await_step(step)) & kEndsStream) == 0;
         ++step) {
      if (draws) draw(step);
      // dV += Pᵀ·dO and dK += dSᵀ·Q
      WARPMAX_UNROLL
      for (int g = 0; g < kGradients; ++g) add(is_of_keys(g), step, flags, sums[g]);
      WARPMAX_UNROLL
      for (int i = 0; i < kGradients * kParts; ++i) await_product<0>(sums[i / kParts][i % kParts]);
      if ((flags & kEndsItem) == 0) {
        shared_.finished.arrive(step);
        continue;
      }
      // The step's description is read before the producer may reuse it.
      const QueryStep& last = shared_.queries(step);
      const DkvRows rows = DkvRows::of(args_, last.work, last.tile.key);
      shared_.finished.arrive(step);
      // Or the compiler would choose the tensors before the loop, in registers that it needs.
      const int warp = fresh_thread_index() / kLanes - 4 * (1 + Shared::kDsWarpgroups);
      WARPMAX_UNROLL
      for (int g = 0; g < kGradients; ++g)
        store(kGradients == 2 ? g == 1 : warp >= 4, rows, sums[g]);
    }
  }

 private:
  WARPMAX_DEVICE bool is_of_keys(int gradient) const {
    return kGradients == 2 ? gradient == 1 : warp_ >= 4;
  }

  // Dropout's bits for the dS warp of the same number, as a pipelined one has no time to draw.
  WARPMAX_DEVICE void draw(uint32_t step) const {
    const QueryStep& queries = shared_.queries(step);
    const Work& work = queries.work;
    const uint64_t stream = args_.dropout.stream(work.batch, work.head);
    const int lane = fresh_lane_index();
    ptx::named_sync<ptx::kWarpgroupThreads>(kDkvBarrier);  // all four warps have read the last P
    FragmentBits<kKeys> bits;
    args_.dropout.draw(stream, work.first_query + warp_ * kWarpRows, queries.tile.key, lane,
                       bits.word);
    shared_.results(step).kept(warp_ * kWarpRows, lane) = bits;
    shared_.drawn.arrive(step);
  }

  // Starts dK += dSᵀ·Q, or dV += Pᵀ·dO.
  WARPMAX_DEVICE void add(bool of_keys, uint32_t step, uint32_t flags, Sums& sums) const {
    using ptx::Sum;
    const typename Shared::Stage& stage = shared_.stage(flags);
    const typename Shared::Results& results = shared_.results(step);
    const ptx::SharedMatrix tokens(ptx::shared_address(of_keys ? stage.q : stage.grad_out), kRows);
    const ptx::SharedMatrix scores(ptx::shared_address(of_keys ? &results.ds : &results.p), kRows);
    const ptx::SharedMatrix& a = kTransposed ? tokens : scores;
    const ptx::SharedMatrix& b = kTransposed ? scores : tokens;
    (of_keys ? shared_.ds_written : shared_.p_written).await_stores(step);
    ptx::begin_products();
    WARPMAX_UNROLL
    for (int row = 0; row < kRows; row += 16) {
      WARPMAX_UNROLL
      for (int part = 0; part < kParts; ++part) {
        ptx::Product<kWidth>::template from_shared<T, Sum::kDownColumns, Sum::kDownColumns>(
            sums[part].value, a.at(row, part * kPartRows), b.at(row, part * kPartColumns),
            row > 0 || (flags & kStartsItem) == 0);
      }
    }
    ptx::commit_products();
  }

  WARPMAX_DEVICE void store(bool of_keys, const DkvRows& rows, const Sums& sums) const {
    if constexpr (kTransposed) {
      rows.is_partial ? store_transposed_partial(of_keys, rows, sums[0])
                      : store_transposed(of_keys, rows, sums[0]);
    } else {
      WARPMAX_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const int key = part * kPartRows + warp_ % 4 * kWarpRows;
        store_dkv<T>(args_, of_keys, rows.from(key), part * kPartColumns, sums[part]);
      }
    }
  }

  // A warp has 16 features, and turns 16 keys of them around at a time.
  WARPMAX_DEVICE void store_transposed(bool of_keys, const DkvRows& rows,
                                       const Fragment<float, kKeys>& sums) const {
    const View& view = of_keys ? args_.grad.k : args_.grad.v;
    const float factor = args_.dkv_scale(of_keys);
    const int lane = fresh_lane_index();
    const int column = warp_ % 4 * kWarpRows + lane % 4 / 2 * 8;
    const bool has_column = column < (of_keys ? args_.head_size : args_.value_size);
    const DkvRows own = rows.from(lane_row(lane, lane % 2));
    char* target = view.row(own.first) + column * sizeof(T);
    WARPMAX_UNROLL
    for (int key = 0; key < kKeys; key += 16, target += 16 * view.strides.along[kQuery]) {
      uint32_t pairs[4];
      WARPMAX_UNROLL
      for (int p = 0; p < 4; ++p) {
        const float* pair = sums.value + key / 2 + 2 * p;
        pairs[p % 2 * 2 + p / 2] = ptx::transposed(ptx::pack_scaled<T>(pair[0], pair[1], factor));
      }
      quad_transpose(pairs);
      ptx::store_if(key < own.count && has_column, target, pairs);
    }
  }

  WARPMAX_DEVICE void store_transposed_partial(bool of_keys, const DkvRows& rows,
                                               const Fragment<float, kKeys>& sums) const {
    const View& view = of_keys ? args_.partial_dk : args_.partial_dv;
    const int lane = fresh_lane_index();
    const int column = warp_ % 4 * kWarpRows + lane_row(lane, 0);
    const int columns = (of_keys ? args_.head_size : args_.value_size) - column;
    const DkvRows own = rows.from(lane_column(lane));
    float* target = view.row<float>(own.first) + column;
    WARPMAX_UNROLL
    for (int e = 0; e < sums.kSize; ++e) {
      if (column_of(e) < own.count && lane_row(0, row_of(e)) < columns)
        target[column_of(e) * Shared::kSize + lane_row(0, row_of(e))] = sums[e];
    }
  }

  const BackwardArgs& args_;
  Shared& shared_;
  int warp_;
};

}  // namespace warpmax::attention::sm90::backward
