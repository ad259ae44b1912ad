// The inputs as TMA sees them: five dimensions, of which a box takes 64 features of some tokens.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "warpmax/attention/plan/cache.h"
#include "warpmax/attention/schedule/work.h"

namespace warpmax::attention::sm90 {

// A dense tensor is [feature, head, token, batch, 1], and TMA gives zeros past its last token.
//
// A ragged one must do that at the end of each sequence, or the next one's NaN would leak in. So
// a sequence is addressed as the last tokens of a dimension of kRaggedSpan. The fourth dimension
// moves that span to where the sequence ends, and the fifth takes kRaggedSpan tokens off again,
// with a stride that wraps around 2^64.
inline constexpr int32_t kRaggedSpan = 1 << 30;

struct TokenAddress {
  int32_t head;
  int32_t token;
  int32_t outer;

  static WARPMAX_INLINE TokenAddress of(const Params& params, int batch, int head,
                                        Sequence sequence, int token) {
    if (!params.ragged()) return {head, token, batch};
    return {head, kRaggedSpan - sequence.length + token, sequence.start + sequence.length};
  }

  static WARPMAX_INLINE TokenAddress of_bias(const Params& params, const Work& work) {
    const int64_t* strides = params.bias.strides.along;
    return {strides[kHead] != 0 ? work.head : 0, strides[kQuery] != 0 ? work.first_query : 0,
            strides[kBatch] != 0 ? work.batch : 0};
  }

  static WARPMAX_INLINE int32_t fifth(const Params& params) {
    return params.ragged() ? kRaggedSpan : 0;
  }
};

struct TensorMaps {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap bias;
  int bias_rows;  // of a box: the tile's, 1 if queries share the bias, or 0 if it is not staged
};

// A cache is [feature, head, slot, page, 1]. A tile that is not in one page is loaded in parts.
struct CacheMaps : TensorMaps {
  struct Parts {
    CUtensorMap run;  // a box has kPageMultiple slots
    CUtensorMap row;  // or one
  };

  Parts key_parts;
  Parts value_parts;
};

cudaError_t make_tensor_maps(const Params& params, const Plan& plan, bool has_room_for_bias,
                             TensorMaps& maps);

// Without a cache, they are the ordinary ones.
cudaError_t make_cache_maps(const Params& params, const Cache& cache, const Plan& plan,
                            CacheMaps& maps);

// After make_tensor_maps().
cudaError_t make_grad_out_map(const Params& params, const View& grad_out, int rows,
                              CUtensorMap& map);

}  // namespace warpmax::attention::sm90
