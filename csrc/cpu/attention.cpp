#include "attention.h"

#include <ATen/Parallel.h>

#include <cstring>

#include "attention_kernels.h"

namespace warpmax::attention::cpu_backend {
namespace {

Plan make_cpu_plan(const Params& params) {
  // Tall tiles multiply faster, and short ones follow a band more closely.
  const bool tall = params.size[kQuery] >= (params.window.bounded() ? 2048 : 512);
  Plan plan;
  plan.tile = {tall ? 256 : 128, kTileKeys};
  plan.packed_heads = choose_packed_heads(params, plan.tile.rows);
  plan.order = choose_order(params, plan);
  TORCH_CHECK(plan.order.items() <= INT32_MAX, "attention got too many heads and queries");
  return plan;
}

void clear_unused_tokens(const Params& params) {
  for (int token = 0; token < params.out_tokens(); ++token) {
    if (is_used_token(params, token)) continue;
    for (int head = 0; head < params.size[kHead]; ++head) {
      const RowIndex<int> row{0, head, token};
      std::memset(params.out.row(row), 0, params.value_size * size_of(params.type));
      if (!params.lse) continue;
      if (params.type == DType::kFloat64) {
        *params.lse.row<double>(row) = hidden_score<double>();
      } else {
        *params.lse.row<float>(row) = hidden_score<float>();
      }
    }
  }
}

}  // namespace

void forward(const Params& params) {
  if (params.out_rows() == 0) return;
  if (params.ragged()) clear_unused_tokens(params);
  if (params.size[kBatch] == 0) return;
  const KernelArgs args = make_kernel_args(params, make_cpu_plan(params), nullptr);
  std::atomic<uint32_t> next_item = 0;
  const int64_t threads = smaller<int64_t>(at::get_num_threads(), args.order.items());
  at::parallel_for(0, threads, 1, [&](int64_t, int64_t) { kernels().forward(args, next_item); });
}

}  // namespace warpmax::attention::cpu_backend
