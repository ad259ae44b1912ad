// What comes before and after the main kernel, row by row. A block has a query tile, and a warp 16
// of its rows.
#pragma once

#include "warpmax/attention/tile/gradient_results.cuh"
#include "warpmax/attention/tile/row_terms.cuh"
#include "warpmax/ptx/early_start.cuh"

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

WARPMAX_DEVICE DqTile describe_dq_tile(const BackwardArgs& args, const Work& work) {
  return {args.grad.q.strides.offset(work.token({work.batch, work.head, work.first_query})),
          args.rows_of(work), args.slot(work), work.key_tiles.end - work.key_tiles.begin};
}

// Δ = sum(O ∘ dO), and the rest of each row's terms.
template <class T, bool kHasVectors>
__global__ void __launch_bounds__(kMaxRowThreads, 8)
    row_terms_kernel(const __grid_constant__ BackwardArgs args, const int size) {
  ptx::await_last_kernel();
  if (args.dq_flags != nullptr) clear_counts(args);
  Work work;
  const bool exists = find_work(args, blockIdx.x, work);
  if (args.converts_dq_early && threadIdx.x == 0)
    args.dq_tiles[blockIdx.x] = exists ? describe_dq_tile(args, work) : DqTile{};
  if (!exists) return;
  const TileRows rows = args.rows_of(work);
  if (args.dq_accumulator != nullptr && !args.first_stores_dq)
    clear_dq(args, rows, args.has_fp64_dq ? 2 * size : size);
  const int first_row = threadIdx.x / kLanes * kWarpRows;
  if (first_row >= rows.count) return;
  const auto terms = find_row_terms<T, 2, kHasVectors>(args, work, first_row);
  const int lane = lane_index();
  const int number = first_row + lane_row(lane, lane % 2);
  // TMA loads these in pairs.
  if (lane % 4 < 2 && number / 2 * 2 < rows.count)
    args.short_terms_of<Accumulator<T>>(rows)[number] = terms;
}

// Last tile first, since the main kernel has left those in L2.
template <class T>
__global__ void __launch_bounds__(kMaxRowThreads)
    convert_dq_kernel(const __grid_constant__ BackwardArgs args, const int size) {
  Work work;
  if (!find_work(args, gridDim.x - 1 - blockIdx.x, work)) return;
  const uint32_t slot = args.slot(work);
  const int first_row = threadIdx.x / kLanes * kWarpRows;
  const TileRows rows = args.rows_of(work);
  if (first_row >= rows.count) return;
  if (args.converts_dq_early && first_row < args.dq_flags_of(slot)[kConvertedRowsWord]) return;
  const bool sees_keys = !args.first_stores_dq || *args.dq_flags_of(slot) != 0;
  const float scale = args.dq_dk_scale.as<float>();
  const auto convert = [&]<int kColumns>(int column, std::integral_constant<int, kColumns>) {
    const auto values = with_dq_rows<T>(args, rows, size, first_row, column, [&](auto dq) {
      return sees_keys ? dq.template read<kColumns>() : Fragment<float, kColumns>{};
    });
    store_fragment<T>(values, {{scale, scale}}, args.head_size - column,
                      query_rows<T>(args, args.grad.q, work, first_row, column));
  };
  int column = 0;
  for (; column + 32 < args.head_size; column += 64)
    convert(column, std::integral_constant<int, 64>());
  if (column < args.head_size) convert(column, std::integral_constant<int, 32>());
}

}  // namespace warpmax::attention
