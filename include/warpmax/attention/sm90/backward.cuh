// Attention backward on Hopper. A block keeps the gradients of a tile of keys and values in
// registers. Its two warpgroups each work out half of a step's scores, in the forward pass's
// layout, and trade them through shared memory, from where wgmma reads them either way round.
#pragma once

#include "warpmax/attention/backward/results.cuh"
#include "warpmax/attention/backward/tile_gradients.cuh"
#include "warpmax/attention/sm90/backward_pipeline.cuh"
#include "warpmax/attention/sm90/staged_bias.cuh"
#include "warpmax/ptx/barrier.cuh"

namespace warpmax::attention::sm90 {

template <class Traits>
class BackwardConsumer {
  using T = typename Traits::T;
  using Shared = BackwardPipeline<Traits>;
  using Sum = ptx::Sum;
  static constexpr int kRows = Traits::kRows;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kSize = Traits::kHeadSize;
  static constexpr int kOwnKeys = kKeys / 2;
  // Of the gradients of k and v, a warpgroup has half the keys, or else half the columns.
  static constexpr bool kHalvesKeys = kOwnKeys == ptx::kWarpgroupRows;
  static constexpr int kOwnColumns = kHalvesKeys ? kSize : kSize / 2;
  // Whether the registers hold two tiles of products while the options are applied to the first.
  static constexpr bool kRoomForBoth = !Traits::kGeneral || kOwnColumns + kOwnKeys <= 160;
  using Own = OwnElements<T, typename Shared::Scores>;

 public:
  WARPMAX_DEVICE BackwardConsumer(const BackwardArgs& args, int bias_rows, Shared& shared, int warp)
      : args_(args), bias_rows_(bias_rows), shared_(shared), warp_(warp) {}

  WARPMAX_DEVICE void run() {
    for (uint32_t step = 0;; ++step) {
      const int s = step % Shared::kStages;
      shared_.loaded[s].wait(step / Shared::kStages % 2);
      const uint32_t flags = uniform(shared_.steps[s].flags);
      if (flags == kNoMoreQueries) break;
      shared_.keys_loaded.wait(0);
      take_step(shared_.steps[s], flags, shared_.stages[s], shared_.weights[step % 2],
                shared_.score_grads[step % 2]);
      __syncwarp();  // every lane has read the stage
      if (ptx::elected()) shared_.free[s].arrive();
    }
    store_key_gradients<T>(args_, shared_.item, summed_key() + first_row(), summed_column(),
                           grad_k_, grad_v_);
  }

 private:
  WARPMAX_DEVICE void take_step(const QueryStep& step, uint32_t flags,
                                typename Shared::Stage& stage, typename Shared::Scores& weights,
                                typename Shared::Scores& score_grads) {
    const int own_key = group() * kOwnKeys;
    Fragment<float, kOwnKeys> scores;
    Fragment<float, kOwnKeys> grads;
    dot(stage.q, shared_.k, scores);
    if (kRoomForBoth) dot(stage.grad_out_and_bias, shared_.v, grads);
    const TileGradients<T, kOwnKeys, Traits::kGeneral> rules(
        args_, step.work, step.slot, first_row(), {shared_.item.key + own_key, flags});
    const auto own_grads = [&] { return Own{score_grads, first_row(), own_key}; };

    await_product<kRoomForBoth>(scores);
    rules.find_scores(scores, own_grads(),
                      StagedBias<T, kRows, Shared::kStagesBias>{
                          stage.bias() + group() * kRows * kRowBytes, bias_rows_, first_row()});
    if (!kRoomForBoth) dot(stage.grad_out_and_bias, shared_.v, grads);
    rules.find_probabilities(scores);
    rules.store_kept(scores, Own{weights, first_row(), own_key});
    await_stores<kHalvesKeys>();  // the weights that this warpgroup multiplies
    add_transposed(weights, stage.grad_out_and_bias, grad_v_);

    await_product<1>(grads);
    rules.find_score_gradients(scores, grads);
    rules.pass_through_options(grads, own_grads());
    own_grads().store(grads);
    await_stores<false>();  // all the scores' gradients
    Fragment<float, kSize / 2> grad_q;
    multiply_keys(score_grads, grad_q);
    add_transposed(score_grads, stage.q, grad_k_);

    const Turn turn(args_, step, warp_);
    turn.await();
    await_product<1>(grad_q);
    QuerySums(args_, step.slot, kSize, first_row(), group() * kSize / 2).add(grad_q);
    turn.pass(shared_.item.key / kKeys);
    await_product<0>(grad_k_);
    ptx::pin(grad_v_.value);
  }

  WARPMAX_DEVICE int group() const { return warp_ / 4; }
  WARPMAX_DEVICE int first_row() const { return warp_ % 4 * kWarpRows; }
  WARPMAX_DEVICE int summed_key() const { return kHalvesKeys ? group() * kOwnKeys : 0; }
  WARPMAX_DEVICE int summed_column() const { return kHalvesKeys ? 0 : group() * kOwnColumns; }

  // The part of a tile from a row and a column on.
  static WARPMAX_DEVICE ptx::SharedMatrix matrix(const void* tile, int rows, uint32_t row = 0,
                                                 uint32_t column = 0) {
    const uint32_t bytes =
        (column / kPanelColumns * rows + row) * kRowBytes + column % kPanelColumns * sizeof(T);
    return {ptx::shared_address(tile) + bytes, rows};
  }

  // result = rows * this warpgroup's keys, transposed
  WARPMAX_DEVICE void dot(const char* rows, const char* keys,
                          Fragment<float, kOwnKeys>& result) const {
    const ptx::SharedMatrix a = matrix(rows, kRows);
    const ptx::SharedMatrix b = matrix(keys, kKeys, group() * kOwnKeys);
    ptx::begin_products();
    WARPMAX_UNROLL
    for (int d = 0; d < kSize; d += 16) {
      ptx::Product<kOwnKeys>::template from_shared<T>(result.value, a.at(0, d), b.at(0, d), d > 0);
    }
    ptx::commit_products();
  }

  // sums += transposed scores * rows
  WARPMAX_DEVICE void add_transposed(const typename Shared::Scores& scores, const char* rows,
                                     Fragment<float, kOwnColumns>& sums) const {
    const ptx::SharedMatrix a = matrix(&scores, kRows, 0, summed_key());
    const ptx::SharedMatrix b = matrix(rows, kRows, 0, summed_column());
    ptx::begin_products();
    WARPMAX_UNROLL
    for (int row = 0; row < kRows; row += 16) {
      ptx::Product<kOwnColumns>::template from_shared<T, Sum::kDownColumns, Sum::kDownColumns>(
          sums.value, a.at(row, 0), b.at(row, 0), true);
    }
    ptx::commit_products();
  }

  // result = scores * this warpgroup's columns of the keys
  WARPMAX_DEVICE void multiply_keys(const typename Shared::Scores& scores,
                                    Fragment<float, kSize / 2>& result) const {
    const ptx::SharedMatrix a = matrix(&scores, kRows);
    const ptx::SharedMatrix b = matrix(shared_.k, kKeys, 0, group() * kSize / 2);
    ptx::begin_products();
    WARPMAX_UNROLL
    for (int key = 0; key < kKeys; key += 16) {
      ptx::Product<kSize / 2>::template from_shared<T, Sum::kAlongRows, Sum::kDownColumns>(
          result.value, a.at(0, key), b.at(key, 0), key > 0);
    }
    ptx::commit_products();
  }

  template <bool kOwnOnly>
  WARPMAX_DEVICE void await_stores() const {
    ptx::publish_shared();
    ptx::named_sync<kOwnOnly ? ptx::kWarpgroupThreads : Shared::kConsumerThreads>(
        kOwnOnly ? 2 + group() : 1);
  }

  const BackwardArgs& args_;
  int bias_rows_;
  Shared& shared_;
  int warp_;
  Fragment<float, kOwnColumns> grad_k_{};
  Fragment<float, kOwnColumns> grad_v_{};
};

template <class Traits>
__global__ void __launch_bounds__(BackwardPipeline<Traits>::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardMaps maps,
                    const __grid_constant__ BackwardArgs args) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<BackwardPipeline<Traits>*>(memory);
  KeyWork item;
  if (!find_key_work(args, blockIdx.x, item)) return;
  if (threadIdx.x == 0) shared.init(item);
  __syncthreads();  // the item and the barriers exist

  const int warp = warp_index();
  if (warp < 4) {
    ptx::give_up_registers<40>();
    if (warp == 0) shared.produce(args, maps);
  } else {
    ptx::take_registers<232>();
    BackwardConsumer<Traits>(args, maps.bias_rows, shared, warp - 4).run();
  }
}

}  // namespace warpmax::attention::sm90
