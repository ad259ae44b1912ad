// Attention backward in fp32 and fp64, and a repeatable bias gradient for any type. Each sum has
// one owner, which works out for itself every score that it needs.
#pragma once

#include "warpmax/attention/generic/products.cuh"
#include "warpmax/attention/schedule/query_steps.cuh"
#include "warpmax/attention/tile/gradients.cuh"

namespace warpmax::attention::generic {

template <class T>
class BackwardTile {
  using Acc = Accumulator<T>;
  using Scores = Fragment<Acc, kKeys>;

 public:
  enum class Wanted : uint8_t { kP, kDs, kDsBeforeOptions };

  Products<T> products;

  // The whole block calls these.
  WARPMAX_DEVICE Scores find(Wanted wanted, const BackwardArgs& args, const Work& work,
                             KeyTile tile) {
    const TileGradients<T, kKeys, kAnyOptions> rules(args, work, first_row(), tile);
    const TileRows rows = args.rows_of(work);
    const LaneTerms terms(args.short_terms_of<Acc>(rows), rows, first_row(), lane_index());
    Scores scores = products.with_keys(args, work, tile.key);
    rules.find_scores(scores, own());
    rules.find_probabilities(scores, terms);
    if (wanted == Wanted::kP) {
      rules.drop(scores);
      return scores;
    }
    Scores grads = products.dot(Tokens::queries(args.grad.out, args.value_size, work),
                                Tokens::keys(args.v, args.value_size, work, tile.key));
    rules.find_ds(scores, grads, terms);
    if (wanted == Wanted::kDsBeforeOptions) rules.pass_through_options(grads, own());
    return grads;
  }

  WARPMAX_DEVICE Scores transposed(Scores scores) {
    own().store(scores);
    ptx::sync_threads();  // all are written; the next product's barriers come before the next write
    WARPMAX_UNROLL
    for (int e = 0; e < Scores::kSize; ++e) {
      scores[e] = scores_.at(lane_column(lane_index()) + column_of(e),
                             first_row() + lane_row(lane_index(), row_of(e)));
    }
    return scores;
  }

 private:
  using Tile = PaddedTile<Acc, kRows, kKeys>;

  static WARPMAX_DEVICE int first_row() { return threadIdx.x / kLanes * kWarpRows; }
  WARPMAX_DEVICE OwnElements<Acc, Tile> own() { return {scores_, first_row(), 0}; }

  Tile scores_;
};

// dQ += dS·K. A block does kGenericValueColumns of a query tile.
template <class T>
__global__ void __launch_bounds__(kThreads) dq_kernel(const __grid_constant__ BackwardArgs args) {
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<BackwardTile<T>*>(memory);
  Work work;
  if (!find_work(args, blockIdx.x, work)) return;
  const int column = blockIdx.y * kGenericValueColumns;
  Fragment<double, kGenericValueColumns> sums{};
  KeyTiles<kKeys, true> key_tiles(args, work);
  for (KeyTile tile; key_tiles.next(args, work, tile);) {
    const auto grads = shared.find(BackwardTile<T>::Wanted::kDsBeforeOptions, args, work, tile);
    shared.products.add_weighted(grads, Tokens::keys(args.k, args.head_size, work, tile.key),
                                 column, sums);
  }
  const double scale = args.scale.as<double>();
  Tokens::queries(args.grad.q, args.head_size, work).store<T>(column, sums, {{scale, scale}});
}

// dK += dSᵀ·Q if blockIdx.z is 0, and else dV += Pᵀ·dO. A block does kGenericValueColumns of a key
// tile.
template <class T>
__global__ void __launch_bounds__(kThreads) dkv_kernel(const __grid_constant__ BackwardArgs args) {
  using Wanted = typename BackwardTile<T>::Wanted;
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<BackwardTile<T>*>(memory);
  const bool of_k = blockIdx.z == 0;
  const int features = of_k ? args.head_size : args.value_size;
  const int column = blockIdx.y * kGenericValueColumns;
  KeyWork item;
  if (column >= features || !find_key_work(args, blockIdx.x, item)) return;

  Fragment<double, kGenericValueColumns> sums{};
  QueryStep step{item.work};
  for (QuerySteps<kRows, kKeys, true> queries(args, item); queries.advance(args, item);) {
    queries.describe(args, item, step);
    const auto scores =
        shared.find(of_k ? Wanted::kDsBeforeOptions : Wanted::kP, args, step.work, step.tile);
    shared.products.add_weighted(
        shared.transposed(scores),
        Tokens::queries(of_k ? args.q : args.grad.out, features, step.work), column, sums);
  }
  const double factor = (of_k ? args.scale : args.dropout.keep_scale).as<double>();
  Tokens::keys(of_k ? args.grad.k : args.grad.v, features, item.work, item.key)
      .store<T>(column, sums, {{factor, factor}});
}

// The tiles of the bias's gradient, or of all the scores that add to one of them.
struct BiasTiles {
  uint32_t count[kAxes];

  static WARPMAX_INLINE BiasTiles of(const BackwardArgs& args, bool adding) {
    BiasTiles tiles{{static_cast<uint32_t>(args.size[kBatch]),
                     static_cast<uint32_t>(args.size[kHead]), args.plane_query_tiles,
                     static_cast<uint32_t>(ceil_div(args.size[kKey], kKeys))}};
    WARPMAX_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      if ((args.grad.bias.strides.along[axis] == 0) != adding) tiles.count[axis] = 1;
    }
    return tiles;
  }

  WARPMAX_INLINE int64_t total() const {
    return int64_t{count[kBatch]} * count[kHead] * count[kQuery] * count[kKey];
  }

  WARPMAX_INLINE void add_position(uint32_t number, int (&position)[kAxes]) const {
    WARPMAX_UNROLL
    for (int axis = kKey; axis >= kBatch; --axis) {
      position[axis] += number % count[axis];
      number /= count[axis];
    }
  }
};

// A block does one tile of it.
template <class T>
__global__ void __launch_bounds__(kThreads)
    dbias_kernel(const __grid_constant__ BackwardArgs args) {
  using Acc = Accumulator<T>;
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<BackwardTile<T>*>(memory);
  const BiasTiles adding = BiasTiles::of(args, true);
  const uint32_t flags = KeyTile::kCutByBand | (args.hide ? KeyTile::kCutByMask : 0);
  const int lane = lane_index();
  const int first_row = threadIdx.x / kLanes * kWarpRows;

  Fragment<double, kKeys> long_sums{};
  Work work;
  int key = 0;
  for (uint32_t number = 0; number < adding.total(); ++number) {
    int position[kAxes] = {};
    BiasTiles::of(args, false).add_position(blockIdx.x, position);
    adding.add_position(number, position);
    start_sequence(args, position[kBatch], work);
    set_query_tile(args, position[kHead], position[kQuery], work);
    key = position[kKey] * kKeys;
    const KeyRange<int> seen = work.seen_by_any();
    if (!seen.overlaps(key, kKeys)) continue;
    const auto grads = shared.find(BackwardTile<T>::Wanted::kDs, args, work, {key, flags});
    WARPMAX_UNROLL
    for (int e = 0; e < grads.kSize; ++e)
      long_sums[e] += work.row(args, first_row + lane_row(lane, row_of(e))).exists ? grads[e] : 0;
  }
  Fragment<Acc, kKeys> sums;
  WARPMAX_UNROLL
  for (int e = 0; e < sums.kSize; ++e) sums[e] = long_sums[e];

  if (args.grad.bias.strides.along[kQuery] != 0) {
    WARPMAX_UNROLL
    for (int e = 0; e < sums.kSize; ++e) {
      const TileRow row = work.row(args, first_row + lane_row(lane, row_of(e)));
      const int column = key + lane_column(lane) + column_of(e);
      if (row.exists && column < work.keys.length)
        args.grad.bias.row<Acc>(row.index)[column] += sums[e];
    }
    return;
  }
  sums = shared.transposed(sums);
  WARPMAX_UNROLL
  for (int r = 0; r < 2; ++r) {
    Acc sum = 0;
    WARPMAX_UNROLL
    for (int e = 0; e < sums.kSize; ++e) sum += row_of(e) == r ? sums[e] : 0;
    sum = quad_sum(sum);
    const int column = key + first_row + lane_row(lane, r);
    if (lane % 4 == 0 && column < work.keys.length)
      args.grad.bias.row<Acc>(work.row(args, 0).index)[column] += sum;
  }
}

}  // namespace warpmax::attention::generic
