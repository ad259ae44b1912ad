// The backward pass's shared memory, and the warp that fills it: the block's keys and values once,
// then a ring of stages with a tile of queries each.
#pragma once

#include "warpmax/attention/backward/query_steps.cuh"
#include "warpmax/attention/sm80/shared_tile.cuh"
#include "warpmax/attention/sm90/panels.cuh"

namespace warpmax::attention::sm90 {

inline constexpr uint32_t kNoMoreQueries = 4;  // a flag beside those of a KeyTile

struct BackwardMaps : TensorMaps {
  CUtensorMap grad_out;
};

template <class Traits>
struct BackwardPipeline {
  static constexpr int kRows = Traits::kRows;
  static constexpr int kKeys = Traits::kKeys;
  static_assert(kRows == ptx::kWarpgroupRows && (kKeys == 64 || kKeys == 128));

  static constexpr int kConsumerThreads = 2 * ptx::kWarpgroupThreads;
  static constexpr int kThreads = kConsumerThreads + ptx::kWarpgroupThreads;
  static constexpr int kStages = 2;
  static constexpr int kPanels = Traits::kHeadSize / kPanelColumns;
  static constexpr bool kStagesBias = Traits::kGeneral && kKeys == 128;
  static constexpr int kBiasPanels = kStagesBias ? kKeys / kPanelColumns : 0;
  using Scores = sm80::SharedTile<typename Traits::T, kRows, kKeys>;

  struct Stage {
    char q[kPanels * kRows * kRowBytes];
    char grad_out_and_bias[(kPanels + kBiasPanels) * kRows * kRowBytes];

    WARPMAX_DEVICE char* bias() { return grad_out_and_bias + sizeof(q); }
  };

  alignas(1024) char k[kPanels * kKeys * kRowBytes];
  char v[kPanels * kKeys * kRowBytes];
  Stage stages[kStages];
  // Two of each, so that a warpgroup can write the next while the other still multiplies the last.
  Scores weights[2];
  Scores score_grads[2];
  KeyWork item;
  QueryStep steps[kStages];
  ptx::SharedBarrier keys_loaded;
  ptx::SharedBarrier loaded[kStages];  // also the stage's QueryStep
  ptx::SharedBarrier free[kStages];

  WARPMAX_DEVICE void init(const KeyWork& found) {
    item = found;
    keys_loaded.init(1);
    for (int s = 0; s < kStages; ++s) {
      steps[s].work = found.work;
      loaded[s].init(1);
      free[s].init(kConsumerThreads / kLanes);
    }
    ptx::publish_shared();
  }

  WARPMAX_DEVICE void produce(const BackwardArgs& args, const BackwardMaps& maps) {
    const Work& work = item.work;
    QuerySteps<kRows, kKeys, Traits::kGeneral> queries(args, item);
    for (uint32_t step = 0;; ++step) {
      const bool has_queries = queries.advance(args, item);
      const int s = step % kStages;
      free[s].wait((step - kStages) / kStages % 2);
      if (!has_queries) {
        if (!ptx::elected()) return;
        steps[s].flags = kNoMoreQueries;
        return loaded[s].arrive();
      }
      if (step == 0) load_keys(args, maps);

      const int bias_rows = kStagesBias ? maps.bias_rows : 0;
      if (ptx::elected()) {
        queries.describe(args, item, steps[s]);
        loaded[s].arrive_expecting((2 * kPanels * kRows + kBiasPanels * bias_rows) * kRowBytes);
      }
      __syncwarp();  // the step is written
      const auto at =
          TokenAddress::of(args, work.batch, queries.head(), work.queries, queries.first_query());
      load_panels<kPanels, kRows>(args, loaded[s], stages[s].q, maps.q, at);
      load_panels<kPanels, kRows>(args, loaded[s], stages[s].grad_out_and_bias, maps.grad_out, at);
      if constexpr (kStagesBias) {
        if (bias_rows == 0) continue;
        load_panels<kBiasPanels, kRows>(args, loaded[s], stages[s].bias(), maps.bias,
                                        TokenAddress::of_bias(args, steps[s].work), item.key);
      }
    }
  }

 private:
  WARPMAX_DEVICE void load_keys(const BackwardArgs& args, const BackwardMaps& maps) {
    const Work& work = item.work;
    const auto at = TokenAddress::of(args, work.batch, work.key_head, work.keys, item.key);
    if (ptx::elected()) keys_loaded.arrive_expecting(sizeof(k) + sizeof(v));
    load_panels<kPanels, kKeys>(args, keys_loaded, k, maps.k, at);
    load_panels<kPanels, kKeys>(args, keys_loaded, v, maps.v, at);
  }
};

}  // namespace warpmax::attention::sm90
