// A warp that converts dQ from fp32 while the other warps go on, as each tile becomes complete and
// is still in L2. The kernel after this one converts what the block had no time for.
#pragma once

#include "warpmax/attention/sm90/backward/pipeline.cuh"
#include "warpmax/attention/tile/gradient_results.cuh"

namespace warpmax::attention::sm90::backward {

template <class Traits>
WARPMAX_DEVICE bool must_stop(Pipeline<Traits>& shared) {
  return __any_sync(kAllLanes, shared.last_item_loaded.is_over(0));
}

// Returns false if it must stop first. So it never depends on a block that may not be running.
template <class Traits>
WARPMAX_DEVICE bool await_additions(Pipeline<Traits>& shared, const int* count, int additions) {
  while (!__all_sync(kAllLanes, ptx::published_value(count) == additions)) {
    if (must_stop(shared)) return false;
    __nanosleep(1000);
  }
  return true;
}

// The first of the 16 rows goes to `target`.
template <class Traits>
WARPMAX_DEVICE void convert_rows(const BackwardArgs& args, float* dq, char* target) {
  testing::note_loop<Traits>();
  using T = typename Traits::T;
  constexpr int kColumns = 32;  // as many as there are registers for
  const float scale = args.dq_dk_scale.as<float>();
  WARPMAX_NO_UNROLL
  for (int column = 0; column < args.head_size; column += kColumns) {
    const auto values = DqRows(dq, Traits::kHeadSize, 0, column).read<kColumns>();
    store_fragment<T>(values, {{scale, scale}}, args.head_size - column, [&](int row) {
      return reinterpret_cast<T*>(target + row * args.grad.q.strides.along[kQuery]) + column;
    });
  }
}

template <class Traits>
WARPMAX_DEVICE void run_dq_converter(const BackwardArgs& args, Pipeline<Traits>& shared) {
  for (uint32_t item = blockIdx.x; item < args.order.items(); item += gridDim.x) {
    Work work;
    if (!find_work(args, item, work) || work.key_tiles.begin == work.key_tiles.end) continue;
    const int additions = (work.key_tiles.end - work.key_tiles.begin) * shared.kBlocks;
    const uint32_t slot = args.slot(work);
    const TileRows rows = args.rows_of(work);
    char* target = args.grad.q.row(work.token({work.batch, work.head, work.first_query}));
    if (!await_additions(shared, args.dq_flags_of(slot) + kAdditionsWord, additions)) return;
    WARPMAX_NO_UNROLL
    for (int row = 0; row + kWarpRows <= rows.count; row += kWarpRows) {
      if (must_stop(shared)) return;
      convert_rows<Traits>(args, args.dq_of(rows, Traits::kHeadSize) + row * Traits::kHeadSize,
                           target + row * args.grad.q.strides.along[kQuery]);
      if (ptx::elected()) args.dq_flags_of(slot)[kConvertedRowsWord] = row + kWarpRows;
    }
  }
}

}  // namespace warpmax::attention::sm90::backward
