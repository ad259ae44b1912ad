// The staged kernels for short rows, each of which one thread holds in N registers.
#pragma once

#include "warpmax/softmax/rows/gradient_rule.cuh"
#include "warpmax/softmax/staged/tile.cuh"

namespace warpmax::softmax {

// A visible NaN or +inf makes the row's visible keys NaN. Weights do not tell those from the hidden
// ones, so x is read again.
template <class X, class Y>
WARPMAX_DEVICE void write_nan_row(Staged<X> x, Staged<Y> y, StagedKeys keys, float scale,
                                  float if_hidden) {
  WARPMAX_NO_UNROLL
  for (int k = 0; k < keys.count; ++k) {
    const StagedKeys key{keys.first + k * keys.stride, 0, 1};
    float value[1];
    x.template read<false>(key, value);
    y.template write<false>(key, {is_hidden(apply_scale<true>(value[0], scale)) ? if_hidden : NAN});
  }
}

template <int N, bool kLogarithm, class X, class Y>
WARPMAX_DEVICE void normalise_rows(const Tile& tile, Staged<X> x, Staged<Y> y, float scale) {
  for (int row = threadIdx.x; row < tile.rows(); row += blockDim.x) {
    const StagedKeys keys = tile.keys_of(row);
    float value[N];
    x.template read<true, Fill::kHidden>(keys, value);
    float max = initial_max<float>();
    for_each_key(value,
                 [&](int k) { max = fmax(max, value[k] = apply_scale<true>(value[k], scale)); });

    float sum = 0;
    for_each_key(value, [&](int k) {
      const float weight = weight_of(value[k], max);
      sum += weight;
      value[k] = kLogarithm ? value[k] - max : weight;
    });
    if (__builtin_expect(isnan(sum), false)) {
      write_nan_row(x, y, keys, scale, kLogarithm ? hidden_score<float>() : 0);
      continue;
    }
    // The sum is from 1 to N, or 0 where nothing is visible.
    const float norm = kLogarithm ? __logf(fmax(sum, 1.0F)) : inverse_of_sum(sum);
    for_each_key(value, [&](int k) { value[k] = kLogarithm ? value[k] - norm : value[k] * norm; });
    y.template write<true>(keys, value);
  }
}

// The scale is positive, and there is no other option.
template <class X, class Y, int N>
__global__ __maxnreg__(held_registers(Pass::kForward, N)) void held_forward_kernel(
    const __grid_constant__ StagedArgs args) {
  const Params& params = args.params;
  const Tile tile(args);
  tile.load<X>(kSaved, params.x);
  const Staged<X> x = tile.staged<X>(kSaved, params.x);
  const Staged<Y> y = tile.staged<Y>(kResult, params.y);
  tile.await_loads();
  if (params.logarithm) {
    normalise_rows<N, true>(tile, x, y, params.scale.as<float>());
  } else {
    normalise_rows<N, false>(tile, x, y, params.scale.as<float>());
  }
  tile.store_result<Y>(params.y);
}

template <class X, class Y, int N>
__global__ __maxnreg__(held_registers(Pass::kBackwardFromY, N)) void held_backward_kernel(
    const __grid_constant__ StagedArgs args) {
  const Params& params = args.params;
  const Tile tile(args);
  tile.load<Y>(kSaved, params.y);
  tile.load<Y>(kGrad, params.grad_y);
  const Staged<Y> y = tile.staged<Y>(kSaved, params.y);
  const Staged<Y> grad_y = tile.staged<Y>(kGrad, params.grad_y);
  const Staged<X> grad_x = tile.staged<X>(kResult, params.grad_x);
  tile.await_loads();

  for (int row = threadIdx.x; row < tile.rows(); row += blockDim.x) {
    const StagedKeys keys = tile.keys_of(row);
    float saved[N], grad[N], dot = 0;
    y.template read<true>(keys, saved);
    grad_y.template read<true>(keys, grad);
    add_to_dot(params.logarithm, saved, grad, dot);
    to_input_gradient(params.logarithm, saved, grad, dot, params.scale.as<float>());
    grad_x.template write<true>(keys, grad);
  }
  tile.store_result<X>(params.grad_x);
}

}  // namespace warpmax::softmax
