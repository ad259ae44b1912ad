// A warpgroup that sums the gradient of a tile of values, or of keys, or both.
//
// It holds them transposed: a product is fastest when it is wide, and a tile has more keys than a
// panel has features.
#pragma once

#include "warpmax/attention/results.cuh"
#include "warpmax/attention/sm90/backward/pipeline.cuh"

namespace warpmax::attention::sm90::backward {

template <class Traits>
class Summer {
  using T = typename Traits::T;
  using Shared = Pipeline<Traits>;
  static constexpr int kRows = Traits::kRows;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kGradients = 2 / Shared::kSummers;
  using Sums = Fragment<float, kKeys>[Shared::kPanels];

 public:
  // `warp` counts the summers' warps.
  WARPMAX_DEVICE Summer(const BackwardArgs& args, Shared& shared, int warp)
      : args_(args), shared_(shared), warp_(warp) {}

  WARPMAX_DEVICE void run() {
    Sums sums[kGradients] = {};
    for (uint32_t step = 0, flags; ((flags = shared_.await_step(step)) & kEndsStream) == 0;
         ++step) {
      WARPMAX_UNROLL
      for (int g = 0; g < kGradients; ++g) add(is_of_keys(g), step, flags, sums[g]);
      WARPMAX_UNROLL
      for (int i = 0; i < kGradients * Shared::kPanels; ++i)
        await_product<0>(sums[i / Shared::kPanels][i % Shared::kPanels]);
      if ((flags & kEndsItem) == 0) {
        shared_.finished.arrive(step);
        continue;
      }
      const QueryStep& last = shared_.queries(step);
      const RowIndex<int> first_token = last.work.key_token(last.tile.key);
      const int keys = last.work.keys.length - last.tile.key;
      shared_.finished.arrive(step);
      WARPMAX_UNROLL
      for (int g = 0; g < kGradients; ++g) store(is_of_keys(g), first_token, keys, sums[g]);
    }
  }

 private:
  WARPMAX_DEVICE bool is_of_keys(int gradient) const {
    return kGradients == 2 ? gradient == 1 : warp_ >= 4;
  }

  // sums += transposed q * the scores' gradients, or transposed grad_out * the weights
  WARPMAX_DEVICE void add(bool of_keys, uint32_t step, uint32_t flags, Sums& sums) const {
    using ptx::Sum;
    const typename Shared::Stage& stage = shared_.stage(flags);
    const typename Shared::Results& results = shared_.results(step);
    const ptx::SharedMatrix a(ptx::shared_address(of_keys ? stage.q : stage.grad_out), kRows);
    const ptx::SharedMatrix b(
        ptx::shared_address(of_keys ? &results.score_grads : &results.weights), kRows);
    (of_keys ? shared_.score_grads_written : shared_.weights_written).await_stores(step);
    ptx::begin_products();
    WARPMAX_UNROLL
    for (int row = 0; row < kRows; row += 16) {
      WARPMAX_UNROLL
      for (int panel = 0; panel < Shared::kPanels; ++panel) {
        ptx::Product<kKeys>::template from_shared<T, Sum::kDownColumns, Sum::kDownColumns>(
            sums[panel].value, a.at(row, panel * kPanelColumns), b.at(row, 0),
            row > 0 || (flags & kStartsItem) == 0);
      }
    }
    ptx::commit_products();
  }

  // A warp has 16 features of each panel, and turns 16 keys of them around at a time.
  WARPMAX_DEVICE void store(bool of_keys, RowIndex<int> token, int keys, const Sums& sums) const {
    const View& view = of_keys ? args_.grad.k : args_.grad.v;
    const float factor = (of_keys ? args_.scale : args_.dropout.keep_scale).template as<float>();
    const int column = warp_ % 4 * kWarpRows + stored_column();
    const int columns = (of_keys ? args_.head_size : args_.value_size) - column;
    token.query += stored_row();
    keys -= stored_row();
    char* target = view.row(token) + column * sizeof(T);
    WARPMAX_UNROLL
    for (int key = 0; key < kKeys; key += 16, target += 16 * view.strides.along[kQuery]) {
      WARPMAX_UNROLL
      for (int panel = 0; panel < Shared::kPanels; ++panel) {
        uint32_t pairs[4];
        WARPMAX_UNROLL
        for (int p = 0; p < 4; ++p) {
          const float* pair = sums[panel].value + key / 2 + 2 * p;
          pairs[p % 2 * 2 + p / 2] = ptx::transposed(ptx::pack_scaled<T>(pair[0], pair[1], factor));
        }
        quad_transpose(pairs);
        ptx::store_if(key < keys && panel * kPanelColumns < columns, target + panel * kRowBytes,
                      pairs);
      }
    }
  }

  const BackwardArgs& args_;
  Shared& shared_;
  int warp_;
};

}  // namespace warpmax::attention::sm90::backward
