// Programs built against version 0.1.0 rely on these offsets, sizes, values and signatures.
#include <gtest/gtest.h>

#include "warpmax/warpmax.h"

namespace {

#define EXPECT_FIELD(field, offset, bytes) \
  static_assert(offsetof(Struct, field) == (offset) && sizeof(decltype(Struct::field)) == (bytes))

TEST(ReleasedCApi, Tensor) {
  using Struct = warpmax_tensor;
  EXPECT_FIELD(data, 0, 8);
  EXPECT_FIELD(batch_stride, 8, 8);
  EXPECT_FIELD(head_stride, 16, 8);
  EXPECT_FIELD(row_stride, 24, 8);
  EXPECT_EQ(sizeof(Struct), 32);  // it lies inside the others, and so cannot grow
}

TEST(ReleasedCApi, ScoreOptions) {
  using Struct = warpmax_score_options;
  EXPECT_FIELD(struct_size, 0, 8);
  EXPECT_FIELD(scale, 8, 8);
  EXPECT_FIELD(softcap, 16, 8);
  EXPECT_FIELD(bias, 24, 32);
  EXPECT_FIELD(bias_is_float32, 56, 4);
  EXPECT_FIELD(alibi_slopes, 64, 32);
  EXPECT_FIELD(hide, 96, 32);
  EXPECT_FIELD(causal, 128, 4);
  EXPECT_FIELD(has_window, 132, 4);
  EXPECT_FIELD(window_left, 136, 8);
  EXPECT_FIELD(window_right, 144, 8);
  EXPECT_FIELD(align_top_left, 152, 4);
  EXPECT_FIELD(sink, 160, 8);
  EXPECT_FIELD(dropout_p, 168, 8);
  EXPECT_FIELD(dropout_seed, 176, 8);
}

TEST(ReleasedCApi, SoftmaxParams) {
  using Struct = warpmax_softmax_params;
  EXPECT_FIELD(struct_size, 0, 8);
  EXPECT_FIELD(dtype, 8, 4);
  EXPECT_FIELD(y_is_float32, 12, 4);
  EXPECT_FIELD(batch, 16, 8);
  EXPECT_FIELD(heads, 24, 8);
  EXPECT_FIELD(queries, 32, 8);
  EXPECT_FIELD(keys, 40, 8);
  EXPECT_FIELD(options, 48, 8);
  EXPECT_FIELD(x, 56, 32);
  EXPECT_FIELD(y, 88, 32);
  EXPECT_FIELD(stats, 120, 8);
  EXPECT_FIELD(grad_y, 128, 32);
  EXPECT_FIELD(grad_x, 160, 32);
  EXPECT_FIELD(grad_sink, 192, 8);
}

TEST(ReleasedCApi, AttentionParams) {
  using Struct = warpmax_attention_params;
  EXPECT_FIELD(struct_size, 0, 8);
  EXPECT_FIELD(dtype, 8, 4);
  EXPECT_FIELD(batch, 16, 8);
  EXPECT_FIELD(heads, 24, 8);
  EXPECT_FIELD(key_heads, 32, 8);
  EXPECT_FIELD(queries, 40, 8);
  EXPECT_FIELD(keys, 48, 8);
  EXPECT_FIELD(head_size, 56, 8);
  EXPECT_FIELD(value_size, 64, 8);
  EXPECT_FIELD(options, 72, 8);
  EXPECT_FIELD(q, 80, 32);
  EXPECT_FIELD(k, 112, 32);
  EXPECT_FIELD(v, 144, 32);
  EXPECT_FIELD(out, 176, 32);
  EXPECT_FIELD(lse, 208, 32);
  EXPECT_FIELD(probs, 240, 32);
  EXPECT_FIELD(cu_seqlens_q, 272, 8);
  EXPECT_FIELD(cu_seqlens_k, 280, 8);
  EXPECT_FIELD(seqused_q, 288, 8);
  EXPECT_FIELD(seqused_k, 296, 8);
  EXPECT_FIELD(offsets_are_int64, 304, 4);
  EXPECT_FIELD(total_queries, 312, 8);
  EXPECT_FIELD(total_keys, 320, 8);
  EXPECT_FIELD(workspace, 328, 8);
  EXPECT_FIELD(workspace_bytes, 336, 8);
  EXPECT_FIELD(lse_residual, 344, 32);
  EXPECT_FIELD(grad_out, 376, 32);
  EXPECT_FIELD(grad_lse, 408, 32);
  EXPECT_FIELD(grad_q, 440, 32);
  EXPECT_FIELD(grad_k, 472, 32);
  EXPECT_FIELD(grad_v, 504, 32);
  EXPECT_FIELD(grad_bias, 536, 32);
  EXPECT_FIELD(grad_sink, 568, 32);
  EXPECT_FIELD(deterministic, 600, 4);
}

TEST(ReleasedCApi, Constants) {
  static_assert(WARPMAX_OK == 0 && WARPMAX_BAD_ARGUMENT == 1 && WARPMAX_CUDA_ERROR == 2);
  static_assert(WARPMAX_FLOAT16 == 1 && WARPMAX_BFLOAT16 == 2 && WARPMAX_FLOAT32 == 3 &&
                WARPMAX_FLOAT64 == 4);
}

// It compiles only if the signatures hold, and links only if the library exports each.
TEST(ReleasedCApi, Functions) {
  using U = uint32_t;
  using Softmax = warpmax_status(const warpmax_softmax_params*, CUstream_st*);
  using Attention = warpmax_status(const warpmax_attention_params*, CUstream_st*);
  using Workspace = warpmax_status(const warpmax_attention_params*, size_t*);
  using RunMha = void(void*, void*, void*, void*, void*, int32_t*, int32_t*, U, U, U, U, U, U, U, U,
                      U, U, U, U, U, U, U, U, U, float, U, U, U, U, int);
  for (Softmax* call : {warpmax_softmax_forward, warpmax_softmax_backward})
    EXPECT_EQ(call(nullptr, nullptr), WARPMAX_BAD_ARGUMENT);
  for (Attention* call : {warpmax_attention_forward, warpmax_attention_backward})
    EXPECT_EQ(call(nullptr, nullptr), WARPMAX_BAD_ARGUMENT);
  for (Workspace* call :
       {warpmax_attention_forward_workspace, warpmax_attention_backward_workspace})
    EXPECT_EQ(call(nullptr, nullptr), WARPMAX_BAD_ARGUMENT);
  EXPECT_STRNE(warpmax_last_error(), "");
  RunMha* volatile entry = run_mha;
  EXPECT_NE(entry, nullptr);
}

}  // namespace
