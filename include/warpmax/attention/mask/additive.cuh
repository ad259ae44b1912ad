// A bias that is used as a mask. A tile of −inf is hidden. A tile of `finfo.min` or the like is
// faint: its weights are exactly 0 only if each of its rows has a far larger score elsewhere. The
// summary marks it as hidden, and a second kernel shows it again unless it can prove that.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "warpmax/attention/schedule/work.h"
#include "warpmax/core/vector.h"
#include "warpmax/mma/warp.cuh"
#include "warpmax/ptx/early_start.cuh"
#include "warpmax/score/rules.h"

namespace warpmax::attention {

inline constexpr int kSummaryThreads = 128;

// A faint bias is at most minus this. If no scaled product is over a quarter of it in size, and
// a row has a bias within an eighth, its scores there lie 3/8 of it under its maximum.
WARPMAX_DEVICE float faint_size(const KernelArgs& args) {
  return args.bias_type == DType::kFloat16 ? 60000 : 0x1p29F;
}

template <class Use>
WARPMAX_DEVICE auto with_type(DType type, Use use) {
  if (type == DType::kFloat32) return use(float{});
  return type == DType::kFloat16 ? use(__half{}) : use(__nv_bfloat16{});
}

// The block's answer for one tile: kShowsSome, kIsFaint or 0.
template <class Bias>
WARPMAX_DEVICE int summarise_bias(const KernelArgs& args, const Bias* corner, int rows, int keys) {
  const int64_t stride = args.bias.strides.along[kQuery] / static_cast<int64_t>(sizeof(Bias));
  const float faint = args.active().position_term ? -INFINITY : -faint_size(args);
  bool shown = false;
  bool finite = false;
  const auto note = [&](float bias) {
    shown |= !(bias <= faint);
    finite |= !is_hidden(bias);
  };
  // One element settles most tiles.
  note(corner[(rows - 1) * stride]);
  if (shown) return kShowsSome;

  constexpr int kSize = Vector<Bias>::kSize;
  if (args.bias_has_vectors && keys % kSize == 0) {
    for (int column = threadIdx.x % 16 * kSize; column < keys; column += 16 * kSize) {
#pragma unroll 8
      for (int row = threadIdx.x / 16; row < rows; row += kSummaryThreads / 16) {
        const auto vector = *reinterpret_cast<const Vector<Bias>*>(corner + row * stride + column);
        WARPMAX_UNROLL
        for (int i = 0; i < kSize; ++i) note(vector.element[i]);
      }
    }
  } else {
    for (int column = threadIdx.x; column < keys; column += kSummaryThreads) {
#pragma unroll 8
      for (int row = 0; row < rows; ++row) note(corner[row * stride + column]);
    }
  }
  if (__syncthreads_or(shown)) return kShowsSome;
  return __syncthreads_or(finite) ? kIsFaint : 0;
}

// A run of the summary, which a block reads together.
struct TileStates {
  volatile uint8_t* first;  // other blocks show tiles meanwhile
  int64_t count;

  WARPMAX_DEVICE bool has_faint() const {
    bool found = false;
    for (int64_t tile = threadIdx.x; tile < count; tile += kSummaryThreads)
      found |= (const_cast<const uint8_t*>(first)[tile] & kIsFaint) != 0;
    return __syncthreads_or(found);
  }

  WARPMAX_DEVICE void show_faint() const {
    for (int64_t tile = threadIdx.x; tile < count; tile += kSummaryThreads) {
      if (const uint8_t state = first[tile]; (state & kIsFaint) != 0)
        first[tile] = state | kShowsSome;
    }
  }
};

// Whether some of these tokens of q or k are so long that a product could pass its bound, or NaN.
template <class T>
WARPMAX_DEVICE bool has_long_tokens(const KernelArgs& args, const View& view, RowIndex<int> first,
                                    int count) {
  const float most = faint_size(args) / 4;
  const float scale = fabsf(args.scale.as<float>());
  bool found = false;
#pragma unroll 4
  for (int start = 0; start < count; start += kSummaryThreads / 4) {
    const int token = first.query + smaller<int>(start + threadIdx.x / 4, count - 1);
    const auto* row = view.row<Vector<T>>(RowIndex<int>{first.batch, first.head, token});
    float squares = 0;
#pragma unroll 4
    for (int number = threadIdx.x % 4; number * Vector<T>::kSize < args.head_size; number += 4) {
      const Vector<T> vector = row[number];
      for (const float feature : vector.element) squares = fmaf(feature, feature, squares);
    }
    found |= !(quad_sum(squares) * scale <= most);
  }
  return found;
}

// Whether a row sees a key whose bias is ordinary. It tries where masks have such keys: on the
// diagonal, and at the start of each tile that is shown.
template <class Bias>
WARPMAX_DEVICE bool has_ordinary_key(const KernelArgs& args, const Work& work, int query,
                                     const TileStates& tiles) {
  const KeyRange<int> visible = work.visible(query);
  const RowIndex<int> row{work.batch, work.head, query};
  const auto is_ordinary = [&](int key) {
    key = clamped(key, visible.begin, visible.end - 1);
    if (args.hide && args.hide.row(row)[key * args.hide.strides.along[kKey]] != 0) return false;
    return fabsf(args.bias.row<Bias>(row)[key]) <= faint_size(args) / 8;
  };
  if (visible.begin >= visible.end || is_ordinary(query + work.band.diagonal)) return true;
  for (int tile = 0; tile < tiles.count; ++tile) {
    const bool is_shown = (tiles.first[tile] & (kShowsSome | kIsFaint)) == kShowsSome;
    if (is_shown && is_ordinary(tile * args.tile_keys.value())) return true;
  }
  return false;
}

// A block has one tile of the queries and one of the keys of a plane, of which `plane_tiles` is the
// larger count. Blocks only ever show tiles, so their order is free.
__global__ void __launch_bounds__(kSummaryThreads, 8)
    check_faint_tiles_kernel(const __grid_constant__ KernelArgs args, const SummaryShape shape,
                             const int plane_tiles) {
  const int tile = blockIdx.x % plane_tiles;
  const int head = blockIdx.x / plane_tiles % args.size[kHead];
  const int batch = blockIdx.x / plane_tiles / args.size[kHead];
  const auto states = [&](int query_tile) {
    return args.mask_summary.row<uint8_t>(RowIndex<int>{batch, head, query_tile});
  };
  const TileStates plane{states(0), shape.size[kQuery] * shape.size[kKey]};
  ptx::await_last_kernel();
  if (!plane.has_faint()) return;

  Work work;
  start_sequence(args, batch, work);
  set_query_tile(args, head, tile, work);
  const int queries = work.last_query + 1 - work.first_query;
  const int key = tile * args.tile_keys.value();
  const int keys = smaller<int>(args.tile_keys.value(), work.keys.length - key);
  const auto has_long = [&]<class T>(T) {
    return has_long_tokens<T>(args, args.q, {batch, head, work.first_query}, queries) |
           has_long_tokens<T>(args, args.k, work.key_token(key), keys);
  };
  if (__syncthreads_or(args.type == DType::kFloat16 ? has_long(__half{})
                                                    : has_long(__nv_bfloat16{})))
    return plane.show_faint();

  const bool shares =
      (batch > 0 && shape.size[kBatch] == 1) || (head > 0 && shape.size[kHead] == 1);
  if (shares || queries <= 0) return;
  const TileStates own{states(tile), shape.size[kKey]};
  if (!own.has_faint()) return;
  bool lacks = false;
  for (int query = work.first_query + threadIdx.x; query <= work.last_query;
       query += kSummaryThreads) {
    lacks |= !with_type(args.bias_type, [&]<class Bias>(Bias) {
      return has_ordinary_key<Bias>(args, work, query, own);
    });
  }
  if (__syncthreads_or(lacks)) own.show_faint();
}

}  // namespace warpmax::attention
