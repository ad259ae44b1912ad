// A warpgroup that computes 64 rows of each of its block's items.
#pragma once

#include "warpmax/attention/results.cuh"
#include "warpmax/attention/sm90/staged_bias.cuh"
#include "warpmax/attention/sm90/tensor_maps.h"
#include "warpmax/attention/tile_rules.cuh"
#include "warpmax/ptx/barrier.cuh"

namespace warpmax::attention::sm90 {

template <class Traits>
class Consumer {
  using T = typename Traits::T;
  using Shared = Pipeline<Traits>;
  using Rules = TileRules<T, Traits::kKeys, Traits::kGeneral, (Traits::kValueSize > 128 ? 32 : 64)>;

 public:
  // `warp` counts the consumers' warps.
  WARPMAX_DEVICE Consumer(const KernelArgs& args, int bias_rows, Shared& shared, int warp)
      : args_(args), bias_rows_(bias_rows), shared_(shared), warp_(warp) {}

  // A step's scores are multiplied together with the step before's values, so the softmax runs
  // while the tensor cores work. That holds across items too, so one's end overlaps the next one's
  // start. The first step multiplies values that it never uses.
  WARPMAX_DEVICE void run() {
    if (group() == Shared::kConsumers - 1) pass_turn();
    OnlineSoftmax<T> softmax;
    uint32_t items = 0;  // begun so far
    bool out_has_sums = false;
    uint32_t step = 0;
    for (;; ++step) {
      const KeyTile tile = await_step(step);
      if (tile.is(kEndsStream)) break;
      const bool starts_item = tile.is(kStartsItem);
      items += starts_item;

      await_turn();
      multiply_keys(step, items - 1);
      multiply_values(step, out_has_sums);
      pass_turn();

      const Rules rules(args_, shared_.work(items - 1), first_row(), tile);
      FinalFactors<float> final;
      if (starts_item) {
        if (items > 1) final = finish_rows(args_, shared_.work(items - 2), first_row(), softmax);
        softmax = {};
      }

      await_product<1>(scores_);
      rules.apply(scores_, StagedBias<Traits>{shared_.bias(step), bias_rows_, first_row()});
      release(shared_.keys_free, step);
      const Rescale<float> rescale = softmax.add(args_, scores_);
      rules.drop(scores_);
      ptx::finish_first(softmax.checksum());  // or the wait would come before the exponentials

      await_product<0>(out_);
      release(shared_.values_free, step);
      if (starts_item && items > 1) store(items - 2, final);
      out_has_sums = !starts_item;
      if (out_has_sums) rescale.apply(out_);
      ptx::pin(scores_.value);
      pack_weights<T>(scores_, weights_);
    }

    await_turn();
    multiply_values(step, out_has_sums);
    if (group() != Shared::kConsumers - 1) pass_turn();
    await_product<0>(out_);
    if (items == 0) return;
    store(items - 1, finish_rows(args_, shared_.work(items - 1), first_row(), softmax));
  }

 private:
  WARPMAX_DEVICE int group() const { return warp_ / 4; }
  WARPMAX_DEVICE int first_row() const { return warp_ * kWarpRows; }

  // Warpgroups start their products in turn, so that one's softmax meets another's products.
  WARPMAX_DEVICE void await_turn() const {
    ptx::named_sync<2 * ptx::kWarpgroupThreads>(1 + group());
  }

  WARPMAX_DEVICE void pass_turn() const {
    ptx::named_arrive<2 * ptx::kWarpgroupThreads>(group() == Shared::kConsumers - 1 ? 1
                                                                                    : 2 + group());
  }

  WARPMAX_DEVICE KeyTile await_step(uint32_t step) const {
    shared_.keys_loaded[Shared::stage(step)].wait(Shared::parity(step));
    const KeyTile tile = shared_.tiles[Shared::stage(step)];
    shared_.values_loaded[Shared::stage(step)].wait(Shared::parity(step));
    return {tile.key, uniform(tile.flags)};
  }

  static WARPMAX_DEVICE void release(ptx::SharedBarrier (&barriers)[Shared::kStages],
                                     uint32_t step) {
    __syncwarp();  // every lane has read the stage
    if (lane_index() == 0) barriers[Shared::stage(step)].arrive();
  }

  WARPMAX_DEVICE void multiply_keys(uint32_t step, uint32_t item) {
    using Product = ptx::Product<Traits::kKeys>;
    const char* rows =
        shared_.queries(item, bias_rows_ != 0) + group() * ptx::kWarpgroupRows * kRowBytes;
    const ptx::SharedMatrix q(ptx::shared_address(rows), Traits::kRows);
    const ptx::SharedMatrix k(ptx::shared_address(shared_.keys[Shared::stage(step)]),
                              Traits::kKeys);
    ptx::begin_products();
    WARPMAX_UNROLL
    for (int d = 0; d < Traits::kHeadSize; d += 16) {
      Product::template from_shared<T>(scores_.value, q.at(0, d), k.at(0, d), d > 0);
    }
    ptx::commit_products();
  }

  WARPMAX_DEVICE void multiply_values(uint32_t step, bool adds) {
    using Product = ptx::Product<Traits::kValueSize>;
    const ptx::SharedMatrix v(ptx::shared_address(shared_.values[Shared::stage(step)]),
                              Traits::kKeys);
    ptx::pin(out_.value);
    ptx::pin(weights_);
    ptx::begin_products();
    WARPMAX_UNROLL
    for (int key = 0; key < Traits::kKeys; key += 16) {
      Product::template from_registers<T>(out_.value, weights_ + key / 4, v.at(key, 0),
                                          adds || key > 0);
    }
    ptx::commit_products();
  }

  template <int kStillRunning, class Result>
  static WARPMAX_DEVICE void await_product(Result& result) {
    ptx::await_products<kStillRunning>();
    ptx::pin(result.value);
  }

  WARPMAX_DEVICE void store(uint32_t item, const FinalFactors<float>& final) {
    store_rows<T>(args_, shared_.work(item), first_row(), out_, final);
  }

  const KernelArgs& args_;
  int bias_rows_;
  Shared& shared_;
  int warp_;
  Fragment<float, Traits::kKeys> scores_{};
  uint32_t weights_[Traits::kKeys / 4] = {};
  Fragment<float, Traits::kValueSize> out_{};
};

}  // namespace warpmax::attention::sm90
