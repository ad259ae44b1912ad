/* libwarpmax: fused softmax and flash attention on CUDA GPUs, without PyTorch. See docs/c-api.md.
 *
 * Start each parameter struct as all zeros, then set `struct_size` to its sizeof. Fields are only
 * ever added at the end, where zero keeps the earlier behaviour. Tensors are in device memory.
 * Calls use the current device, and neither allocate nor synchronise. */
#ifndef WARPMAX_WARPMAX_H
#define WARPMAX_WARPMAX_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define WARPMAX_API __attribute__((visibility("default")))

struct CUstream_st; /* a cudaStream_t points to one */

/* NOLINTBEGIN(performance-enum-size): C has no smaller enums */
typedef enum warpmax_status {
  WARPMAX_OK = 0,
  WARPMAX_BAD_ARGUMENT = 1, /* nothing was launched */
  WARPMAX_CUDA_ERROR = 2
} warpmax_status;

typedef enum warpmax_dtype {
  WARPMAX_FLOAT16 = 1,
  WARPMAX_BFLOAT16 = 2,
  WARPMAX_FLOAT32 = 3,
  WARPMAX_FLOAT64 = 4
} warpmax_dtype;
/* NOLINTEND(performance-enum-size) */

/* Why this thread's latest call failed; empty if it did not. Valid until the thread's next call. */
WARPMAX_API const char* warpmax_last_error(void);

/* Strides count elements, and are 0 along an axis that is broadcast. The elements of a row (its
 * keys, or its features) are adjacent. */
typedef struct warpmax_tensor {
  void* data; /* null: absent */
  int64_t batch_stride;
  int64_t head_stride;
  int64_t row_stride; /* from one query, or token, to the next */
} warpmax_tensor;

/* "Working precision" is fp32, or fp64 for fp64 input. */
typedef struct warpmax_score_options {
  size_t struct_size;
  double scale;                /* has no default: 0 makes all scores equal */
  double softcap;              /* 0: none */
  warpmax_tensor bias;         /* [batch, heads, queries, keys] */
  int32_t bias_is_float32;     /* else it has the input's type */
  warpmax_tensor alibi_slopes; /* [batch, heads], in the working precision */
  warpmax_tensor hide;         /* [batch, heads, queries, keys] of bytes, nonzero = hidden */
  int32_t causal;
  int32_t has_window;
  int64_t window_left; /* both: keys shown on that side of the diagonal, or -1 for all */
  int64_t window_right;
  int32_t align_top_left; /* else the diagonal passes through the bottom right */
  const void* sink;       /* [heads], in the working precision */
  double dropout_p;
  const uint64_t* dropout_seed; /* in device memory */
} warpmax_score_options;

typedef struct warpmax_softmax_params {
  size_t struct_size;
  int32_t dtype;        /* a warpmax_dtype: that of x and grad_x */
  int32_t y_is_float32; /* for half types: y and grad_y are fp32 */
  int64_t batch;
  int64_t heads;
  int64_t queries;
  int64_t keys;
  const warpmax_score_options* options; /* null: a scale of 1 and nothing else */

  warpmax_tensor x;
  warpmax_tensor y; /* may be x. With dropout: contiguous, on a 32-byte boundary */
  /* Two numbers per row in the working precision, contiguous. With a softcap, a sink or dropout the
   * backward pass needs these and x; otherwise it needs only y. */
  void* stats;

  /* For the backward pass. */
  warpmax_tensor grad_y;
  warpmax_tensor grad_x; /* may be grad_y. With dropout: as y */
  void* grad_sink;       /* optional; one term per row, contiguous, in the working precision */

  /* y holds logarithms. That takes no causal rule, window, sink, dropout or stats, and going
   * backward no softcap. */
  int32_t logarithm;
  /* 0: keys are adjacent. Otherwise x, y and their gradients each fill [n, keys, key_stride], whose
   * rows count along its last axis first. That takes none of the above, nor ALiBi. */
  int64_t key_stride;
} warpmax_softmax_params;

WARPMAX_API warpmax_status warpmax_softmax_forward(const warpmax_softmax_params* params,
                                                   struct CUstream_st* stream);

WARPMAX_API warpmax_status warpmax_softmax_backward(const warpmax_softmax_params* params,
                                                    struct CUstream_st* stream);

/* The sums over a vocabulary that losses are made of. With u = score - max, a token's cross-entropy
 * is max - target_score + log(weight_sum). An ignored token's results and gradient are 0. */
typedef struct warpmax_token_params {
  size_t struct_size;
  int32_t dtype; /* a warpmax_dtype: that of logits and grad_logits */
  int64_t batch;
  int64_t tokens;
  int64_t classes;
  const warpmax_score_options* options; /* null: a scale of 1. It takes a scale and a softcap */

  warpmax_tensor logits; /* [batch, tokens, classes]; the head stride is not used */
  const int64_t* target; /* [batch, tokens], contiguous */
  int64_t ignore_index;  /* has no default */
  int64_t first_class;   /* the id of the first of these classes */
  /* Of the whole vocabulary. Any other target makes weight_sum NaN; with 0, none does. */
  int64_t total_classes;
  const void* class_weight; /* optional; [classes], in the working precision */

  /* Each is [batch, tokens], contiguous, in the working precision. The forward pass writes them.
   * The backward pass reads max, and in the others their gradients, where null means 0. */
  void* max;
  void* weight_sum;   /* of exp(u) */
  void* target_score; /* 0 if the target is not among these classes */
  void* score_sum;    /* optional, for label smoothing: of class_weight * u */
  void* moment;       /* optional, for the entropy: of exp(u) * u */

  warpmax_tensor grad_logits; /* for the backward pass; may be logits */
  void* loss;                 /* optional, as max: the forward pass writes each cross-entropy */
} warpmax_token_params;

WARPMAX_API warpmax_status warpmax_token_sums_forward(const warpmax_token_params* params,
                                                      struct CUstream_st* stream);

WARPMAX_API warpmax_status warpmax_token_sums_backward(const warpmax_token_params* params,
                                                       struct CUstream_st* stream);

typedef struct warpmax_attention_params {
  size_t struct_size;
  int32_t dtype; /* a warpmax_dtype */
  int64_t batch;
  int64_t heads;
  int64_t key_heads;
  int64_t queries; /* in a ragged batch, both are the most in one sequence */
  int64_t keys;
  int64_t head_size; /* both: 1 to 512, and for half types a multiple of 8 */
  int64_t value_size;
  const warpmax_score_options* options; /* null: a scale of 1 / sqrt(head_size) and nothing else */

  /* For half types, each row of these four starts on a 16-byte boundary. */
  warpmax_tensor q;
  warpmax_tensor k;
  warpmax_tensor v;
  warpmax_tensor out;
  warpmax_tensor lse;   /* optional; one number per row, in the working precision */
  warpmax_tensor probs; /* optional; [batch, heads, queries, keys] */

  /* A ragged batch has offsets, batch + 1 of each. Its tensors' batch strides are not used, and it
   * takes no bias, hide or probs. */
  const void* cu_seqlens_q;
  const void* cu_seqlens_k;
  const void* seqused_q; /* both optional: a length for each sequence */
  const void* seqused_k;
  int32_t offsets_are_int64; /* else these four arrays are int32 */
  int64_t total_queries;
  int64_t total_keys;

  /* On a 16-byte boundary, of any content. The forward pass can do without, but masks and few
   * queries are then slower. */
  void* workspace;
  size_t workspace_bytes;

  /* Optional, as lse: what rounding took from it. Without it, the gradients of a row whose scores
   * are all huge, as under a bias of -FLT_MAX, are wrong. */
  warpmax_tensor lse_residual;

  /* For the backward pass, which also reads out and lse. Each is laid out as what it belongs to. */
  warpmax_tensor grad_out;
  warpmax_tensor grad_lse; /* optional */
  warpmax_tensor grad_q;
  warpmax_tensor grad_k;
  warpmax_tensor grad_v;
  warpmax_tensor grad_bias; /* optional, in the working precision; added to, and may be broadcast */
  warpmax_tensor grad_sink; /* optional, as lse: one term per row */
  int32_t deterministic;

  /* Optional, int32 [batch, heads, queries, runs, 2], with a row's runs adjacent. A query sees the
   * union of its runs [begin, end), which may hold anything. In a ragged batch the rows are those
   * of q, and keys count from their sequence's first. */
  warpmax_tensor ranges;
  int32_t runs; /* 1 to 8 */
  /* Optional, [batch, heads, blocks of queries, blocks of keys] of bytes, nonzero = hidden. Not
   * for a ragged batch. */
  warpmax_tensor hide_blocks;
  int64_t block_rows; /* both: multiples of 64 */
  int64_t block_keys;

  /* The rest is for the forward pass, which then needs its workspace and takes no dropout. */
  int32_t batch_invariant;

  /* With cache_lengths, k and v are a cache, and `keys` is the most slots of a sequence. That takes
   * no bias, mask or probs, and a ragged batch has no offsets of keys. A sequence that outgrows its
   * slots, or needs a page out of range, writes nothing and gets NaN results. */
  const void* cache_lengths; /* [batch], the keys already there; of the offsets' type */
  /* Optional, [batch, keys / page_size]. With it, k's and v's batch strides lead from page to page.
   */
  const int32_t* page_table;
  int64_t page_table_stride; /* from one sequence to the next */
  int64_t pages;
  int64_t page_size; /* a multiple of 16 */
  /* Both optional, one for each query: they are first written behind the keys already there. */
  warpmax_tensor new_k;
  warpmax_tensor new_v;

  /* Optional, as lse: each row's largest visible score. Not with batch_invariant or a cache. Rows
   * in no sequence are left alone. */
  warpmax_tensor row_maxima;

  /* For warpmax_attention_tangents. Each is laid out as what it belongs to. */
  warpmax_tensor tangent_q; /* these three are the direction; one that is null is zero */
  warpmax_tensor tangent_k;
  warpmax_tensor tangent_v;
  warpmax_tensor tangent_out;
  warpmax_tensor tangent_lse; /* optional */
} warpmax_attention_params;

/* These give the workspace_bytes for these parameters on the current device. */
WARPMAX_API warpmax_status
warpmax_attention_forward_workspace(const warpmax_attention_params* params, size_t* bytes);
WARPMAX_API warpmax_status
warpmax_attention_backward_workspace(const warpmax_attention_params* params, size_t* bytes);
WARPMAX_API warpmax_status
warpmax_attention_tangents_workspace(const warpmax_attention_params* params, size_t* bytes);

WARPMAX_API warpmax_status warpmax_attention_forward(const warpmax_attention_params* params,
                                                     struct CUstream_st* stream);

/* There must be at least one query and one key. */
WARPMAX_API warpmax_status warpmax_attention_backward(const warpmax_attention_params* params,
                                                      struct CUstream_st* stream);

/* The forward pass, with the tangents of out and lse. If grad_out is given, then grad_q, grad_k,
 * grad_v and grad_sink get the tangents of those gradients, with grad_out and grad_lse held fixed;
 * that takes no softcap. It takes half types, head sizes up to 128 and at least one query and one
 * key, and no cache, batch_invariant, probs, row_maxima or grad_bias. */
WARPMAX_API warpmax_status warpmax_attention_tangents(const warpmax_attention_params* params,
                                                      struct CUstream_st* stream);

/* The entry point that candle's early flash-attention crate links against: fp16, the default
 * stream, top-left causal, softmax_lse fp32 [b, h, seqlen_q]. With offsets, seqlen_q and seqlen_k
 * are the maxima. A failure sets the last error and prints it. */
WARPMAX_API void run_mha(void* q, void* k, void* v, void* o, void* softmax_lse,
                         int32_t* cu_seqlens_q, int32_t* cu_seqlens_k, uint32_t q_batch_stride,
                         uint32_t k_batch_stride, uint32_t v_batch_stride, uint32_t o_batch_stride,
                         uint32_t q_row_stride, uint32_t k_row_stride, uint32_t v_row_stride,
                         uint32_t o_row_stride, uint32_t q_head_stride, uint32_t k_head_stride,
                         uint32_t v_head_stride, uint32_t o_head_stride, uint32_t b, uint32_t h,
                         uint32_t h_k, uint32_t d, uint32_t d_rounded, float softmax_scale,
                         uint32_t seqlen_q, uint32_t seqlen_k, uint32_t seqlen_q_rounded,
                         uint32_t seqlen_k_rounded, int is_causal);

#ifdef __cplusplus
}
#endif

#endif
