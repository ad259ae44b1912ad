// The tangent of dQ. A block keeps that of a tile of queries in registers.
#pragma once

#include "warpmax/attention/tangents/key_steps.cuh"
#include "warpmax/attention/tangents/tile_gradients.cuh"
#include "warpmax/attention/tile/results.cuh"

namespace warpmax::attention::tangents {

template <class Traits>
using DqBlock = QueryBlock<Traits, QueriesAndGrads<Traits>>;

template <class Traits, class Products>
__global__ void __launch_bounds__(DqBlock<Traits>::kThreads, 1)
    dq_kernel(const __grid_constant__ TangentArgs args) {
  using T = typename Traits::T;
  using Block = DqBlock<Traits>;
  using Step = StepGradients<Traits, Products, Traits::kKeys>;
  extern __shared__ __align__(1024) char memory[];
  Block& block = *reinterpret_cast<Block*>(memory);

  Work found;
  if (!find_work(args, blockIdx.x, found)) return;
  KeySteps<Traits, Products, Block> steps(args, block, found);
  const int first_row = warp_index() * kWarpRows;
  const SavedRows saved(args, args.rows_of(found), first_row);
  Fragment<float, Traits::kHeadSize> tangent_dq = {};

  for (KeyTile tile; steps.advance(tile);) {
    Step step;
    step.start(block.rows, first_row, steps.keys(), 0);
    steps.load_next();
    step.finish(args, {args, block.work, first_row, tile}, saved);

    // dQ̇ += dS·K̇ + dṠ·K
    uint32_t weights[2][Traits::kKeys / 4];
    pack_weights<T>(step.ds, weights[0]);
    pack_weights<T>(step.tangent_ds, weights[1]);
    Products::start_sum(weights[0], steps.keys().tangent_k, tangent_dq);
    Products::start_sum(weights[1], steps.keys().k, tangent_dq);
    Products::template await<0>(tangent_dq);
  }
  const float scale = args.dq_dk_scale.as<float>();
  store_fragment<T>(tangent_dq, {{scale, scale}}, args.head_size,
                    query_rows<T>(args, args.grad.q, block.work, first_row));
}

}  // namespace warpmax::attention::tangents
