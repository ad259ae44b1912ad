// Tokens and their tangents in shared memory.
#pragma once

#include "warpmax/attention/plan/tangents.h"
#include "warpmax/mma/shared_tile.cuh"

namespace warpmax::attention::tangents {

// A tile of an absent tensor is zeros, as are the rows from `count` on.
template <int kThreads, class Tile>
WARPMAX_DEVICE void load_tokens(Tile& tile, const View& view, RowIndex<int> first, int count,
                                int features) {
  tile.template load<kThreads>(view.row(first), view.strides.along[kQuery], view ? count : 0,
                               features);
}

template <class Traits>
struct Queries {
  using Tile = mma::SharedTile<typename Traits::T, Traits::kRows, Traits::kHeadSize>;

  Tile q;
  Tile tangent_q;

  template <int kThreads>
  WARPMAX_DEVICE void load(const TangentArgs& args, RowIndex<int> first, int count) {
    load_tokens<kThreads>(q, args.q, first, count, args.head_size);
    load_tokens<kThreads>(tangent_q, args.tangent.q, first, count, args.head_size);
  }
};

template <class Traits>
struct QueriesAndGrads : Queries<Traits> {
  typename Queries<Traits>::Tile grad_out;

  template <int kThreads>
  WARPMAX_DEVICE void load(const TangentArgs& args, RowIndex<int> first, int count) {
    Queries<Traits>::template load<kThreads>(args, first, count);
    load_tokens<kThreads>(grad_out, args.grad.out, first, count, args.value_size);
  }
};

template <class Traits>
struct Keys {
  using Tile = mma::SharedTile<typename Traits::T, Traits::kKeys, Traits::kHeadSize>;

  Tile k;
  Tile tangent_k;
  Tile v;
  Tile tangent_v;

  template <int kThreads>
  WARPMAX_DEVICE void load(const TangentArgs& args, const Work& work, int key) {
    const RowIndex<int> first = work.key_token(key);
    const int count = work.keys.length - key;
    load_tokens<kThreads>(k, args.k, first, count, args.head_size);
    load_tokens<kThreads>(tangent_k, args.tangent.k, first, count, args.head_size);
    load_tokens<kThreads>(v, args.v, first, count, args.value_size);
    load_tokens<kThreads>(tangent_v, args.tangent.v, first, count, args.value_size);
  }
};

// Starts S = Q·Kᵀ, and then Ṡ = Q̇·Kᵀ + Q·K̇ᵀ in two products.
template <class Products, class Traits, class Scores>
WARPMAX_DEVICE void start_scores(const Queries<Traits>& rows, int first_row,
                                 const Keys<Traits>& keys, int first_key, Scores& scores,
                                 Scores& tangents) {
  Products::start_dot(rows.q, first_row, keys.k, first_key, scores);
  Products::start_dot(rows.tangent_q, first_row, keys.k, first_key, tangents);
  Products::template start_dot<true>(rows.q, first_row, keys.tangent_k, first_key, tangents);
}

}  // namespace warpmax::attention::tangents
