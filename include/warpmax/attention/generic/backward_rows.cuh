// What comes before and after the main kernel, row by row. A block has a query tile, and a warp 16
// of its rows.
#pragma once

#include "warpmax/attention/tile/gradient_results.cuh"

namespace warpmax::attention {

inline constexpr int kMaxRowThreads = 128;

WARPMAX_DEVICE void check_offsets(const BackwardArgs& args) {
  const auto falls = [](const Packing& packing, int64_t batch) {
    return packing.start(batch + 1) < packing.start(batch);
  };
  bool fall = false;
  for (int64_t batch = threadIdx.x; batch < args.size[kBatch]; batch += blockDim.x)
    fall |= falls(args.packed_queries, batch) || falls(args.packed_keys, batch);
  fall = __syncthreads_or(fall);
  if (threadIdx.x == 0) *args.offsets_fall = fall;
}

// All that the main kernel counts in. The block has a slot, whether or not a tile is in it.
WARPMAX_DEVICE void clear_counts(const BackwardArgs& args) {
  if (threadIdx.x < kDqFlagsPerTile) args.dq_flags_of(blockIdx.x)[threadIdx.x] = 0;
  if (blockIdx.x != 0) return;
  if (threadIdx.x == 0 && args.counter != nullptr) *args.counter = 0;
  if (args.ragged() && args.orders_dq) check_offsets(args);
}

// `size`, here and below, is the main kernel's head size.
WARPMAX_DEVICE void clear_dq(const BackwardArgs& args, TileRows rows, int size) {
  auto* dq = reinterpret_cast<float4*>(args.dq_of(rows, size));
  for (int i = threadIdx.x; i < rows.count * size / 4; i += blockDim.x) dq[i] = {};
}

// Δ = sum(O ∘ dO), and the rest of each row's terms.
template <class T>
__global__ void __launch_bounds__(kMaxRowThreads)
    row_terms_kernel(const __grid_constant__ BackwardArgs args, const int size) {
  using Acc = Accumulator<T>;
  constexpr int kAtOnce = sizeof(T) == 2 ? 8 : 1;
  struct alignas(kAtOnce * sizeof(T)) Run {
    T feature[kAtOnce];
  };
  if (args.dq_flags != nullptr) clear_counts(args);
  Work work;
  if (!find_work(args, blockIdx.x, work)) return;
  const TileRows rows = args.rows_of(work);
  if (args.dq_accumulator != nullptr && !args.first_stores_dq) clear_dq(args, rows, size);
  if (static_cast<int>(threadIdx.x / kLanes * kWarpRows) >= rows.count) return;
  const int lane = lane_index();

  WARPMAX_UNROLL
  for (int r = 0; r < 2; ++r) {
    const int number = threadIdx.x / kLanes * kWarpRows + lane_row(lane, r);
    const TileRow row = work.row(args, number);
    const RowIndex<int> token = work.token(row.index);
    Acc dot = 0;
#pragma unroll 4
    for (int run = lane % 4; run * kAtOnce < args.value_size; run += 4) {
      const Run out = args.out.row<Run>(token)[run];
      const Run grad = args.grad.out.row<Run>(token)[run];
      WARPMAX_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        dot += static_cast<Acc>(out.feature[i]) * static_cast<Acc>(grad.feature[i]);
    }
    dot = quad_sum(dot);
    if (lane % 4 != 0) continue;
    const RowTerms<Acc> terms =
        row.exists ? make_row_terms(args, args.grad, token, dot) : RowTerms<Acc>{};
    if (row.exists) args.terms_of<Acc>(rows)[number] = terms;
    // TMA loads these in pairs.
    if (number / 2 * 2 < rows.count)
      args.short_terms_of<Acc>(rows)[number] = ShortTerms<Acc>::of(terms);
  }
}

// Last tile first, since the main kernel has left those in L2.
template <class T>
__global__ void __launch_bounds__(kMaxRowThreads)
    convert_dq_kernel(const __grid_constant__ BackwardArgs args, const int size) {
  constexpr int kColumns = 64;
  Work work;
  if (!find_work(args, gridDim.x - 1 - blockIdx.x, work)) return;
  const uint32_t slot = args.slot(work);
  const int first_row = threadIdx.x / kLanes * kWarpRows;
  const TileRows rows = args.rows_of(work);
  if (first_row >= rows.count) return;
  if (args.converts_dq_early && first_row < args.dq_flags_of(slot)[kConvertedRowsWord]) return;
  const bool sees_keys = !args.first_stores_dq || *args.dq_flags_of(slot) != 0;
  const float scale = args.dq_dk_scale.as<float>();
  for (int column = 0; column < args.head_size; column += kColumns) {
    const auto values = with_dq_rows(args, rows, size, first_row, column, [&](auto dq) {
      return sees_keys ? dq.template read<kColumns>() : Fragment<float, kColumns>{};
    });
    store_fragment<T>(values, {{scale, scale}}, args.head_size - column,
                      query_rows<T>(args, args.grad.q, work, first_row, column));
  }
}

}  // namespace warpmax::attention
