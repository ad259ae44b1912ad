// A block's queries, keys and values in shared memory, for the forward kernels on mma.sync.
#pragma once

#include "warpmax/attention/schedule/work.h"
#include "warpmax/mma/products.cuh"

namespace warpmax::attention::sm80 {

using mma::kThreads;
using mma::kWarps;
using mma::SharedTile;

template <class Traits>
struct Tiles {
  using T = typename Traits::T;

  SharedTile<T, Traits::kRows, Traits::kHeadSize> q;
  SharedTile<T, Traits::kKeys, Traits::kHeadSize> k;
  SharedTile<T, Traits::kKeys, Traits::kValueSize> v;

  // Kept here, because the main loop has no registers to spare.
  Work work;
  const char* first_key;
  const char* first_value;

  WARPMAX_DEVICE void start(const KernelArgs& args, const Work& found) {
    if (threadIdx.x == 0) {
      work = found;
      first_key = args.k.row(found.key_token(0));
      first_value = args.v.row(found.key_token(0));
    }
    ptx::sync_threads();  // they are written
  }

  WARPMAX_DEVICE void load_queries(const KernelArgs& args) {
    WARPMAX_NO_UNROLL
    for (int number = threadIdx.x / q.kRowThreads; number < Traits::kRows;
         number += q.kRowsAtOnce) {
      const TileRow row = work.row(args, number);
      q.load_row(threadIdx.x, number, args.q.row(work.token(row.index)),
                 row.exists ? args.head_size : 0);
    }
  }

  WARPMAX_DEVICE void load_keys(const KernelArgs& args, int key) {
    const int64_t stride = args.k.strides.along[kQuery];
    k.load(first_key + key * stride, stride, work.keys.length - key, args.head_size);
  }

  WARPMAX_DEVICE void load_values(const KernelArgs& args, int key) {
    const int64_t stride = args.v.strides.along[kQuery];
    v.load(first_value + key * stride, stride, work.keys.length - key, args.value_size);
  }
};

}  // namespace warpmax::attention::sm80
