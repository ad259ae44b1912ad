// The CUDA back end's entry points. They launch on the current device and never synchronise.
#pragma once

#include <cuda_runtime_api.h>

#include "warpmax/attention/plan/backward.h"
#include "warpmax/attention/plan/chunked.h"
#include "warpmax/attention/plan/dropout_mask.h"
#include "warpmax/attention/plan/forward.h"
#include "warpmax/attention/plan/merge.h"
#include "warpmax/attention/plan/tangents.h"

namespace warpmax::attention::cuda_backend {

// The current device as make_plan() wants it. WARPMAX_ATTENTION_KERNEL=sm80 in the environment
// makes Hopper take the mma.sync kernel, and WARPMAX_FREE_MULTIPROCESSORS takes some off the count.
// It throws std::invalid_argument if that is no such number.
cudaError_t current_device(Device& device);

// The keys of a bias are adjacent or broadcast.
// For fp16 and bf16, q, k, v and out have vector rows, and both head sizes are multiples of 8.
// `workspace` has plan.workspace.bytes(), of any content, on a 16-byte boundary.
cudaError_t forward(const Params& params, const Plan& plan, void* workspace, cudaStream_t stream);

// The same holds here, for a cache's new keys and values too, with plan.workspace_bytes().
cudaError_t forward(const ChunkedParams& params, const ChunkedPlan& plan, void* workspace,
                    cudaStream_t stream);

// The same holds for the gradients of q, k, v and out. `params` has the forward pass's results,
// and has_scores().
cudaError_t backward(const Params& params, const Gradients& grad, const BackwardPlan& plan,
                     void* workspace, cudaStream_t stream);

// The same holds for the tangents. It writes the forward pass's results and their tangents. With
// `grad.out`, it also writes the tangents of the gradients of q, k, v and the sink in their places.
cudaError_t find_tangents(const Params& params, const Tangents& tangent, const Gradients& grad,
                          const TangentPlan& plan, void* workspace, cudaStream_t stream);

// For a mask with a seed, and at least one score.
cudaError_t write(const DropoutMask& mask, cudaStream_t stream);

// For at least one row.
cudaError_t run(const Merge& merge, cudaStream_t stream);

}  // namespace warpmax::attention::cuda_backend
