// The staged kernels for columns of any length. Threads share a row, and read it from the tile
// twice.
#pragma once

#include "warpmax/softmax/rows/gradient_rule.cuh"
#include "warpmax/softmax/rows/running_weights.cuh"
#include "warpmax/softmax/staged/group.cuh"

namespace warpmax::softmax {

inline constexpr int kKeysAtOnce = 8;

// Calls step(keys) on a thread's share, kKeysAtOnce at a time. Only the last pays for a test per
// key.
template <class Step>
WARPMAX_DEVICE void for_each_batch(StagedKeys share, Step step) {
  int done = 0;
  const auto whole_batches = [&](int stride) {
    WARPMAX_NO_UNROLL
    for (; done + kKeysAtOnce <= share.count; done += kKeysAtOnce)
      step(StagedKeys{share.first + done * stride, stride, kKeysAtOnce});
  };
  // That of a tile with no padding. As a constant, it costs no arithmetic on addresses.
  share.stride == kSharedRowThreads ? whole_batches(kSharedRowThreads)
                                    : whole_batches(share.stride);
  if (done < share.count)
    step(StagedKeys{share.first + done * share.stride, share.stride, share.count - done});
}

// Calls add() on each of a block's tiles, then finish(), then write() on each. Usually there is one
// tile, which is loaded once.
template <class Load, class Add, class Finish, class Write>
WARPMAX_DEVICE void visit_tiles_twice(const StagedArgs& args, Tile& tile, Load load, Add add,
                                      Finish finish, Write write) {
  const int64_t step = int64_t{args.plan.tile_keys} * ptx::cluster_blocks();
  const auto load_at = [&](int64_t key, bool is_first) {
    if (!is_first) ptx::sync_threads();  // every thread has done with the last tile
    tile.move_to(key);
    load();
    tile.await_loads();
  };
  int64_t key = int64_t{args.plan.tile_keys} * ptx::cluster_rank();
  for (; key < args.params.size[kKey]; key += step) {
    load_at(key, key < step);
    add();
  }
  const auto total = finish();
  while ((key -= step) >= 0) {
    if (key != tile.first_key()) load_at(key, false);
    write(total);
  }
}

// The rules of score/rules.h in order, with `hide` and the bias read from where they lie.
template <class X>
class ColumnScores {
  using Acc = Accumulator<X>;

 public:
  WARPMAX_DEVICE ColumnScores(const Params& params, int64_t row) : params_(params) {
    const ActiveOptions active = params.active();
    if (!active.bias && !active.hide) return;
    const RowIndex<int64_t> index = params.row_index(row);
    hide_ = params.hide.row(index);
    bias_ = params.bias.row(index);
  }

  // From x at `count` keys, which are `step` apart.
  WARPMAX_DEVICE void compute(int64_t key, int step, int count, Acc (&value)[kKeysAtOnce]) const {
    const Acc scale = params_.scale.as<Acc>();
    const ActiveOptions active = params_.active();
    for_each_key(value, [&](int k) { value[k] = apply_scale(value[k], scale); });
    if (active.transform)
      for_each_key(value, [&](int k) { value[k] = transform_score<Acc>(params_, value[k]).score; });
    const auto with = [&]<class T>(const View& view, const T* row, auto rule) {
      const int64_t stride = view.strides.along[kKey] / static_cast<int>(sizeof(T));
      T option[kKeysAtOnce];
      for_each_key(option, [&](int k) {
        option[k] = ptx::load_or_zero(k < count, row + (key + k * step) * stride);
      });
      for_each_key(value, [&](int k) { value[k] = rule(value[k], option[k]); });
    };
    const auto add_bias = [](Acc score, auto bias) {
      return apply_bias(score, static_cast<Acc>(bias));
    };
    if (active.bias && params_.bias_type == DType::kFloat32) {
      with(params_.bias, reinterpret_cast<const float*>(bias_), add_bias);
    } else if (active.bias) {
      with(params_.bias, reinterpret_cast<const X*>(bias_), add_bias);
    }
    if (active.hide)
      with(params_.hide, hide_,
           [](Acc score, char hide) { return hide != 0 ? hidden_score<Acc>() : score; });
  }

 private:
  const Params& params_;
  const char* hide_ = nullptr;
  const char* bias_ = nullptr;
};

template <class X, class Y>
__global__ void column_forward_kernel(const __grid_constant__ StagedArgs args) {
  using Acc = Accumulator<X>;
  const Params& params = args.params;
  const ColumnGroup<WeightSum<Acc>> group(args.plan);
  Tile tile(args);
  const ColumnScores<X> scores(params, tile.first_row() + group.row());
  const auto for_each_score = [&](auto step) {
    const Staged<X> x = tile.staged<X>(kSaved, params.x);
    const StagedKeys share = group.share_of(tile);
    Acc value[kKeysAtOnce];
    if (params.has_plain_scores()) {
      return for_each_batch(share, [&](StagedKeys keys) {
        x.template read<false, Fill::kHidden>(keys, value);
        for_each_key(
            value, [&](int k) { value[k] = apply_scale<true>(value[k], params.scale.as<Acc>()); });
        step(keys, value);
      });
    }
    for (int done = 0; done < share.count; done += kKeysAtOnce) {
      const StagedKeys keys{share.first + done * share.stride, share.stride, share.count - done};
      x.template read<false, Fill::kHidden>(keys, value);
      scores.compute(tile.first_key() + group.rank() + done * group.size(), group.size(),
                     keys.count, value);
      step(keys, value);
    }
  };

  RunningWeights<Acc> own;
  const auto add = [&] {
    WeightSum<Acc> of_tile{own.max(), 0};
    for_each_score([&](StagedKeys, auto& value) {
      Acc max = of_tile.max;
      for_each_key(value, [&](int k) { max = fmax(max, value[k]); });
      of_tile = {max, of_tile.sum_relative_to(max)};
      for_each_key(value, [&](int k) { of_tile.sum += weight_of(value[k], max); });
    });
    own.add(of_tile);
  };
  const auto write = [&](WeightSum<Acc> weights) {
    const Staged<Y> y = tile.staged<Y>(kResult, params.y);
    const RowStats<Acc> stats{weights.max, inverse_of_sum(weights.sum)};
    const Acc log_sum = params.logarithm ? log(weights.sum) : 0;
    for_each_score([&](StagedKeys keys, auto& value) {
      if (params.logarithm) {
        for_each_key(value,
                     [&](int k) { value[k] = log_probability_of(value[k], stats.max, log_sum); });
      } else if (__builtin_expect(isnan(weights.sum), false)) {
        for_each_key(value, [&](int k) { value[k] = zero_if_hidden(value[k], weights.sum); });
      } else {
        for_each_key(value,
                     [&](int k) { value[k] = weight_of(value[k], stats.max) * stats.inverse_sum; });
      }
      y.template write<false>(keys, value);
    });
    tile.store_result<Y>(params.y);
  };
  visit_tiles_twice(
      args, tile, [&] { tile.load<X>(kSaved, params.x); }, add,
      [&] { return group.total(own.total()); }, write);
}

template <class X, class Y>
__global__ void column_backward_kernel(const __grid_constant__ StagedArgs args) {
  using Acc = Accumulator<X>;
  const Params& params = args.params;
  const ColumnGroup<Acc> group(args.plan);
  Tile tile(args);
  const auto load = [&] {
    tile.load<Y>(kSaved, params.y);
    tile.load<Y>(kGrad, params.grad_y);
  };
  const auto for_each_term = [&](auto step) {
    const Staged<Y> y = tile.staged<Y>(kSaved, params.y);
    const Staged<Y> grad_y = tile.staged<Y>(kGrad, params.grad_y);
    for_each_batch(group.share_of(tile), [&](StagedKeys keys) {
      Acc saved[kKeysAtOnce], grad[kKeysAtOnce];
      y.template read<false>(keys, saved);
      grad_y.template read<false>(keys, grad);
      step(keys, saved, grad);
    });
  };

  double own_dot = 0;
  const auto add = [&] {
    Acc of_tile = 0;
    for_each_term([&](StagedKeys, auto& saved, auto& grad) {
      add_to_dot(params.logarithm, saved, grad, of_tile);
    });
    own_dot += of_tile;
  };
  const auto write = [&](Acc dot) {
    const Staged<X> grad_x = tile.staged<X>(kResult, params.grad_x);
    for_each_term([&](StagedKeys keys, auto& saved, auto& grad) {
      to_input_gradient(params.logarithm, saved, grad, dot, params.scale.as<Acc>());
      grad_x.template write<false>(keys, grad);
    });
    tile.store_result<X>(params.grad_x);
  };
  visit_tiles_twice(
      args, tile, load, add, [&] { return group.total(static_cast<Acc>(own_dot)); }, write);
}

}  // namespace warpmax::softmax
