// dQ = dS·K for a pipelined dS warpgroup, with dS from shared memory.
#pragma once

#include "warpmax/attention/sm90/backward/step_tiles.cuh"

namespace warpmax::attention::sm90::backward {

template <class Traits>
class DqProduct {
  using T = typename Traits::T;
  using Shared = Pipeline<Traits>;
  using Pairs = typename StepTiles<Traits>::Pairs;
  using Product = ptx::Product<Shared::kDqColumns>;
  static constexpr int kKeys = Shared::kKeys;

 public:
  using Dq = Fragment<float, Shared::kDqColumns>;

  WARPMAX_DEVICE DqProduct(const BackwardArgs& args, Shared& shared, int warp)
      : args_(args), shared_(shared), warp_(warp) {}

  // Once this warp has written a step's dS.
  WARPMAX_DEVICE void offer(uint32_t step) const {
    if constexpr (Shared::kHasPartner) shared_.partner.wrote.arrive_in_partner(step);
  }

  // Before dS is overwritten, or the block ends.
  WARPMAX_DEVICE void await_taken(uint32_t step) const {
    if constexpr (Shared::kHasPartner) shared_.partner.read.await(step);
  }

  // Starts dQ = dS·K. It does so even if that is not `wanted`: the tensor
  // cores have time then, and around a branch ptxas would serialise products. kAnnounced says that
  // ds_written has been arrived at.
  template <bool kAnnounced>
  WARPMAX_DEVICE void start(uint32_t step, typename Shared::Keys& keys, bool wanted, Dq& dq) const {
    using ptx::Sum;
    const ptx::SharedMatrix ds(ptx::shared_address(&shared_.results(step).ds), Shared::kRows);
    const ptx::SharedMatrix own_keys(ptx::shared_address(keys.own()), kKeys);
    const ptx::SharedMatrix partner_keys(ptx::shared_address(keys.partners()), kKeys);
    Pairs partner_ds = {};
    if constexpr (Shared::kHasPartner) {
      if (wanted) read_partner(step, partner_ds);
    }
    if constexpr (kAnnounced) {
      shared_.ds_written.await_stores(step);
    } else {
      ptx::publish_shared();
      ptx::named_sync<ptx::kWarpgroupThreads>(kDsBarrier);  // all four warps have written
    }
    if constexpr (Shared::kHasPartner) ptx::pin(partner_ds);

    ptx::begin_products();
    WARPMAX_UNROLL
    for (int key = 0; key < kKeys; key += 16) {
      Product::template from_shared<T, Sum::kAlongRows, Sum::kDownColumns>(
          dq.value, ds.at(0, key), own_keys.at(key, 0), key > 0);
      if constexpr (Shared::kHasPartner) {
        Product::template from_registers<T>(dq.value, partner_ds + key / 4, partner_keys.at(key, 0),
                                            true);
      }
    }
    ptx::commit_products();
  }

  // Before this warp finishes the next step.
  WARPMAX_DEVICE void hand_over(uint32_t step, const Dq& dq, int lane) const {
    if constexpr (Shared::kDqWriters > 0) {
      stage_dq(shared_, step, first_row(), lane, dq);
    } else {
      const int part = Shared::part() * 4 + warp_;
      // The step may be `finished`, but its description still stands: with two stages the producer
      // reuses that only after this warp has finished the next step too.
      static_assert(Shared::stages(false) <= kSlots - 2);
      const DqOrder order(args_, shared_.queries(step), Traits::kKeys);
      const TileRows rows = shared_.queries(step).rows;
      order.await(args_, part);
      with_dq_rows<T>(args_, rows, Shared::kSize, first_row(), Shared::part() * Shared::kDqColumns,
                      [&](auto target) { target.add(dq); });
      order.pass(args_, part);
    }
  }

 private:
  WARPMAX_DEVICE int first_row() const { return warp_ * kWarpRows; }

  // A lane reads 8 adjacent keys at a time, and its quad then deals them out.
  WARPMAX_DEVICE void read_partner(uint32_t step, Pairs& pairs) const {
    const int lane = fresh_lane_index();
    uint32_t runs[kKeys / 16][4];
    shared_.partner.wrote.await_partner(step);
    WARPMAX_UNROLL
    for (int i = 0; i < kKeys / 16; ++i) {
      const int row = first_row() + lane_row(lane, i % 2);
      const int key = i / 2 * 32 + lane % 4 * 8;
      ptx::read_remote(partner_block(), &shared_.results(step).ds.at(row, key), runs[i]);
    }
    shared_.partner.read.arrive_in_partner(step + ptx::zero_after(runs));
    WARPMAX_UNROLL
    for (int i = 0; i < kKeys / 16; ++i) {
      quad_transpose(runs[i]);
      WARPMAX_UNROLL
      for (int p = 0; p < 4; ++p) pairs[i / 2 * 8 + 2 * p + i % 2] = runs[i][p];
    }
  }

  const BackwardArgs& args_;
  Shared& shared_;
  int warp_;
};

}  // namespace warpmax::attention::sm90::backward
