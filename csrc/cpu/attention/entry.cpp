#include "cpu/attention/entry.h"

#include <ATen/Parallel.h>

#include <cstring>
#include <vector>

#include "cpu/attention/kernels.h"
#include "warpmax/attention/schedule/cache_update.h"
#include "warpmax/attention/schedule/unused_rows.h"

namespace warpmax::attention::cpu_backend {
namespace {

Plan make_cpu_plan(const Params& params, bool may_pack) {
  // Tall tiles multiply faster, and short ones follow a band more closely.
  const bool tall = params.size[kQuery] >= (params.window.bounded() ? 2048 : 512);
  Plan plan;
  plan.tile = {tall ? 256 : 128, kTileKeys};
  if (may_pack) plan.packed_heads = choose_packed_heads(params, plan.tile.rows);
  plan_order(params, plan);
  TORCH_CHECK(plan.order.items() <= INT32_MAX, "attention got too many heads and queries");
  return plan;
}

void fill_unused_rows(const UnusedResults& results) {
  for (int token = 0; token < results.side.packing.tokens; ++token) {
    if (results.side.uses(token)) continue;
    for (const UnusedRows* rows : {&results.first, &results.second}) {
      for (int head = 0; rows->view && head < rows->heads; ++head) {
        for (int d = 0; d < rows->features; ++d) rows->fill_element({0, head, token}, d);
      }
    }
  }
}

void update_cache(const ChunkedArgs& args, int batch) {
  const CacheUpdate update(args, batch);
  const bool fits = update.fits({});
  args.refused[batch] = fits ? 0 : 1;
  if (fits) return update.append({}, std::memcpy);
  update.refuse({}, [](char* row, int bytes) { std::memset(row, CacheUpdate::kNanByte, bytes); });
}

template <class Run>
void on_each_thread(int64_t items, const Run& run) {
  std::atomic<uint32_t> next_item = 0;
  at::parallel_for(0, smaller<int64_t>(at::get_num_threads(), items), 1,
                   [&](int64_t, int64_t) { run(next_item); });
}

}  // namespace

void forward(const ChunkedParams& params) {
  if (params.ragged()) fill_unused_rows(unused_outputs(params));
  if (params.size[kBatch] == 0) return;
  params.dropout.copy_seed();
  // A call with no queries may still append.
  const Plan plan =
      params.out_rows() == 0 ? Plan{.tile = kGenericTile} : make_cpu_plan(params, true);
  std::vector<uint8_t> refused(params.cache ? params.size[kBatch] : 0);
  ChunkedArgs args{make_kernel_args(params, plan, nullptr), params.cache, params.batch_invariant};
  args.refused = refused.data();
  for (int batch = 0; batch < std::ssize(refused); ++batch) update_cache(args, batch);
  if (params.out_rows() == 0) return;
  on_each_thread(args.order.items(), [&](auto& next_item) { kernels().forward(args, next_item); });
}

void backward(const Params& params, const Gradients& grad) {
  if (params.ragged()) {
    for (const UnusedResults& unused : unused_gradients(params, grad)) fill_unused_rows(unused);
  }
  const KernelArgs args = make_kernel_args(params, make_cpu_plan(params, false), nullptr);
  on_each_thread(BackwardItems(params, grad).count(),
                 [&](auto& next_item) { kernels().backward(args, grad, next_item); });
}

}  // namespace warpmax::attention::cpu_backend
