// Attention backward in fp32 and fp64. Each sum has one owner, which works out for itself every
// score that it needs.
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
  narrow_to_masks(args, item);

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

}  // namespace warpmax::attention::generic
