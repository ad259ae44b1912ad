// The CUDA entry points: plan a call and hand it to the launcher for its types.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "softmax/launchers.h"
#include "warpmax/softmax/cuda.h"

namespace warpmax::softmax::cuda_backend {
namespace {

template <class Launch>
cudaError_t with_types(const Params& params, Launch launch) {
  return dispatch_types<__half, __nv_bfloat16>(params, launch);
}

template <class Launch>
cudaError_t with_type_of_x(const Params& params, Launch launch) {
  return dispatch_type<__half, __nv_bfloat16>(params.x_type, launch);
}

// Only a call that wants a cluster pays for asking how large one may be.
template <class AnyPlan, class PlanWithin>
cudaError_t plan_for(cudaStream_t stream, Limits limits, AnyPlan& plan, PlanWithin plan_within) {
  plan = plan_within(smaller(kMaxClusterBlocks, limits.cluster_blocks));
  if (plan.cluster_blocks == 1) return cudaSuccess;
  int most = 1;
  const cudaError_t status = max_cluster_blocks(stream, most);
  if (status == cudaSuccess) plan = plan_within(smaller(most, limits.cluster_blocks));
  return status;
}

// Stops at the first that fails.
template <class AnyParams, class Launch>
cudaError_t in_launches(const AnyParams& whole, int64_t max_rows, Launch launch) {
  cudaError_t status = cudaSuccess;
  for_each_launch(whole, max_rows, [&](const AnyParams& params) {
    if (status == cudaSuccess) status = launch(params);
  });
  return status;
}

bool is_empty(const Params& params) { return params.rows() == 0 || params.size[kKey] == 0; }

cudaError_t run_staged(const Params& params, Pass pass, int64_t columns, cudaStream_t stream,
                       Limits limits) {
  StagedArgs args{params, {}};
  const StagedPlanner planner(params, pass, columns);
  const cudaError_t status =
      plan_for(stream, limits, args.plan, [&](int most) { return planner.plan(most); });
  if (status != cudaSuccess) return status;
  return with_types(params,
                    [&]<class X, class Y>() { return launch_staged<X, Y>(pass, args, stream); });
}

template <Pass kPass>
cudaError_t run(const Params& whole, cudaStream_t stream, Limits limits) {
  if (is_empty(whole)) return cudaSuccess;
  if (const int64_t columns = staged_columns(whole, kPass); columns != 0)
    return run_staged(whole, kPass, columns, stream, limits);
  for (const auto& [view, type] : operands_of(whole, kPass)) {
    if (view && view.strides.along[kKey] != size_of(type)) return cudaErrorInvalidValue;
  }
  const int width = vector_width(size_of(whole.y_type));
  if (whole.dropout.seed != nullptr &&
      !result_phases(whole, kPass).match(position_phases(whole), whole, width)) {
    return cudaErrorMisalignedAddress;
  }
  return in_launches(whole, limits.rows_per_launch, [&](const Params& params) {
    KernelArgs args = make_kernel_args(params, kPass);
    Plan plan{};
    const cudaError_t status = plan_for(stream, limits, plan, [&](int most) {
      return make_plan(kPass, choose_variant(args, kPass), params.y_type, params.size[kKey], most);
    });
    if (status != cudaSuccess) return status;
    args.row_lanes = plan.row_lanes;
    return with_types(
        params, [&]<class X, class Y>() { return launch_rows<X, Y, kPass>(args, plan, stream); });
  });
}

}  // namespace

cudaError_t forward(const Params& params, cudaStream_t stream, Limits limits) {
  return run<Pass::kForward>(params, stream, limits);
}

cudaError_t backward(const Params& params, cudaStream_t stream, Limits limits) {
  return params.x ? run<Pass::kBackwardFromX>(params, stream, limits)
                  : run<Pass::kBackwardFromY>(params, stream, limits);
}

cudaError_t backward(const Params& params, const BiasGradParams& grad_bias, cudaStream_t stream,
                     Limits limits) {
  if (is_empty(params)) return cudaSuccess;
  if (params.rows() <= limits.rows_per_launch) {
    KernelArgs args = make_kernel_args(params, Pass::kBackwardFromY);
    if (can_sum_bias_grad(args, grad_bias)) {
      const Plan plan = summing_plan(params.size[kKey] / vector_width(size_of(params.y_type)));
      args.row_lanes = plan.row_lanes;
      return with_type_of_x(params, [&]<class X>() {
        return launch_summing_backward<X>(args, plan, grad_bias, stream);
      });
    }
  }
  if (const cudaError_t status = backward(params, stream, limits); status != cudaSuccess)
    return status;
  return with_types(params, [&]<class X, class Y>() {
    return params.x ? launch_bias_grad<X, Y, Pass::kBackwardFromX>(params, grad_bias, stream)
                    : launch_bias_grad<X, Y, Pass::kBackwardFromY>(params, grad_bias, stream);
  });
}

cudaError_t token_sums(const Params& params, const TokenParams& tokens, cudaStream_t stream,
                       Limits limits) {
  if (is_empty(params)) return cudaSuccess;
  return in_launches(TokenCall{params, tokens}, limits.rows_per_launch, [&](const TokenCall& call) {
    TokenArgs args{make_kernel_args(call, Pass::kTokenSums), call.tokens, {}};
    Plan plan{};
    const cudaError_t status =
        plan_for(stream, limits, plan, [&](int most) { return token_sums_plan(call, most); });
    if (status != cudaSuccess) return status;
    args.rows.row_lanes = plan.row_lanes;
    return with_type_of_x(call,
                          [&]<class X>() { return launch_token_sums<X>(args, plan, stream); });
  });
}

cudaError_t token_sums_backward(const Params& params, const TokenParams& tokens,
                                cudaStream_t stream, Limits limits) {
  if (is_empty(params)) return cudaSuccess;
  const int64_t row_warps = token_gradient_warps(params);
  const int64_t max_rows = smaller(limits.rows_per_launch, kMaxRowsPerLaunch / row_warps);
  return in_launches(TokenCall{params, tokens}, max_rows, [&](const TokenCall& call) {
    const TokenArgs args{make_kernel_args(call, Pass::kTokenSumsBackward), call.tokens,
                         Divisor(row_warps)};
    return with_type_of_x(call,
                          [&]<class X>() { return launch_token_sums_backward<X>(args, stream); });
  });
}

}  // namespace warpmax::softmax::cuda_backend
