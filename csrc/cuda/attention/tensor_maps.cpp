#include "warpmax/attention/sm90/tensor_maps.h"

#include "driver.h"

namespace warpmax::attention::sm90 {
namespace {

constexpr uint32_t kBoxFeatures = 64;
constexpr uint64_t kUnusedStride = 16;

struct Extents {
  int64_t features;
  int64_t heads;
  int64_t tokens;
  int64_t batches;
};

bool encode(bool ragged, const View& view, Extents extents, int box_heads, int box_tokens,
            CUtensorMap& map) {
  const int64_t* along = view.strides.along;
  const auto word = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  cuuint64_t sizes[] = {word(extents.features), word(extents.heads), word(extents.tokens),
                        word(extents.batches), 1};
  cuuint64_t strides[] = {word(along[kHead]), word(along[kQuery]), word(along[kBatch]), 0};
  if (ragged) {
    constexpr cuuint64_t kWrapsAround = cuuint64_t{1} << 35;  // times kRaggedSpan, it is 0
    sizes[2] = kRaggedSpan;
    sizes[3] = sizes[4] = cuuint64_t{kRaggedSpan} + 1;
    strides[2] = strides[1];
    strides[3] = kWrapsAround - strides[1];
  }
  for (int dim = 1; dim < 5; ++dim) {
    if (sizes[dim] == 1) strides[dim - 1] = kUnusedStride;
  }
  const cuuint32_t box[] = {kBoxFeatures, static_cast<cuuint32_t>(box_heads),
                            static_cast<cuuint32_t>(box_tokens), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  static const auto encoder =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  return encoder(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, view.data, sizes, strides, box, steps,
                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

bool encode_queries(const Params& params, const Plan& plan, CUtensorMap& map) {
  const Extents q{params.head_size, params.size[kHead], params.size[kQuery], params.size[kBatch]};
  return encode(params.ragged(), params.q, q, plan.packed_heads, plan.tile_queries(), map);
}

int staged_bias_rows(const Params& params, const Plan& plan) {
  if (!params.bias || params.bias_type != params.type || !params.bias.has_vector_rows(2)) return 0;
  const int64_t* along = params.bias.strides.along;
  if (plan.packed_heads > 1 && (along[kHead] != 0 || along[kQuery] != 0)) return 0;
  return along[kQuery] == 0 ? 1 : plan.tile.rows;
}

}  // namespace

cudaError_t make_tensor_maps(const Params& params, const Plan& plan, bool has_room_for_bias,
                             TensorMaps& maps) {
  if (const cudaError_t status = ensure_context(); status != cudaSuccess) return status;

  const int64_t* size = params.size;
  const Extents k{params.head_size, params.key_heads, size[kKey], size[kBatch]};
  const Extents v{params.value_size, params.key_heads, size[kKey], size[kBatch]};
  bool encoded = encode_queries(params, plan, maps.q) &&
                 encode(params.ragged(), params.k, k, 1, plan.tile.keys, maps.k) &&
                 encode(params.ragged(), params.v, v, 1, plan.tile.keys, maps.v);

  maps.bias_rows = has_room_for_bias ? staged_bias_rows(params, plan) : 0;
  if (encoded && maps.bias_rows != 0) {
    const auto own = [&](Axis axis) {
      return params.bias.strides.along[axis] == 0 ? 1 : size[axis];
    };
    const Extents bias{size[kKey], own(kHead), own(kQuery), own(kBatch)};
    encoded = encode(params.ragged(), params.bias, bias, 1, maps.bias_rows, maps.bias);
  }
  return encoded ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t make_cache_maps(const Params& params, const Cache& cache, const Plan& plan,
                            CacheMaps& maps) {
  if (!cache) return make_tensor_maps(params, plan, false, maps);
  if (const cudaError_t status = ensure_context(); status != cudaSuccess) return status;

  const auto encode_cache = [&](const View& view, int features, CUtensorMap& tile,
                                CacheMaps::Parts& parts) {
    const int64_t slots = smaller<int64_t>(cache.page_size.value(), params.size[kKey]);
    const Extents extents{features, params.key_heads, slots, cache.pages};
    return encode(false, view, extents, 1, plan.tile.keys, tile) &&
           encode(false, view, extents, 1, kPageMultiple, parts.run) &&
           encode(false, view, extents, 1, 1, parts.row);
  };
  maps.bias_rows = 0;
  const bool encoded = encode_queries(params, plan, maps.q) &&
                       encode_cache(params.k, params.head_size, maps.k, maps.key_parts) &&
                       encode_cache(params.v, params.value_size, maps.v, maps.value_parts);
  return encoded ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t make_grad_out_map(const Params& params, const View& grad_out, int rows,
                              CUtensorMap& map) {
  const Extents extents{params.value_size, params.size[kHead], params.size[kQuery],
                        params.size[kBatch]};
  return encode(params.ragged(), grad_out, extents, 1, rows, map) ? cudaSuccess
                                                                  : cudaErrorInvalidValue;
}

}  // namespace warpmax::attention::sm90
