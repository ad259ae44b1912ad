// A warpgroup that computes 64 rows of each of its block's items.
#pragma once

#include "warpmax/attention/sm90/forward/results.cuh"
#include "warpmax/attention/sm90/staged_bias.cuh"
#include "warpmax/attention/sm90/tensor_maps.h"
#include "warpmax/attention/tile/rules.cuh"
#include "warpmax/ptx/barrier.cuh"

namespace warpmax::attention::sm90 {

template <class Traits>
class Consumer {
  using T = typename Traits::T;
  using Shared = Pipeline<Traits>;
  static constexpr Options kOptions = Traits::kGeneral     ? kAnyOptions
                                      : Shared::kTakesMask ? kMask
                                                           : kNoOptions;
  static constexpr bool kHasSpareRegisters = Traits::kHeadSize <= 128;
  // Beside a second block, registers do not hold P and the next S at once.
  static constexpr bool kOverlapsProducts =
      Shared::kResidentBlocks == 1 || (Traits::kValueSize <= 32 && !Traits::kGeneral);

  // How many keys' bias the registers hold at once. A staged one stays in pairs.
  static WARPMAX_DEVICE constexpr int bias_keys(Options options) {
    if (Shared::kResidentBlocks > 1 && options == kAnyOptions) return 16;
    const bool has_room = options != kAnyOptions || (kHasSpareRegisters && !kIsChunked<Traits>);
    return smaller(has_room ? 64 : 32, +Traits::kKeys);
  }

 public:
  // `warp` counts the consumers' warps.
  WARPMAX_DEVICE Consumer(const ArgsOf<Traits>& args, int bias_rows, Shared& shared, int warp)
      : args_(args), bias_rows_(bias_rows), shared_(shared), warp_(warp) {}

  WARPMAX_DEVICE void run() {
    if (group() == Shared::kConsumers - 1) pass_ping_pong();
    take_all_steps();

    await_ping_pong();
    multiply_values();
    if (group() != Shared::kConsumers - 1) pass_ping_pong();
    await_product<0>(out_);
    if (items_ == 0) return;
    const Ending<Traits> last = ending_of(items_ - 1, true);
    results_.store(last, out_, results_.finish(last, softmax_));
  }

 private:
  // The usual sets of options have loops of their own. In the softcap's, a row's bits depend on the
  // other rows, so a chunked pass has none.
  WARPMAX_DEVICE void take_all_steps() {
    if constexpr (Traits::kGeneral && kHasSpareRegisters && !kIsChunked<Traits>) {
      switch (options_of(args_, bias_rows_ != 0) & ~kMask) {
        case kDropout: return take_steps<kMask | kDropout>();
        case kStagedBias: return take_steps<kMask | kStagedBias>();
        case kTransform: return take_steps<kMask | kTransform>();
        case kPositionTerm: return take_steps<kMask | kPositionTerm>();
        default: break;
      }
    }
    take_steps<kOptions>();
  }

  template <Options kStepOptions>
  WARPMAX_DEVICE void take_steps() {
    for (KeyTile tile = await_step(); !tile.is(kEndsStream); tile = await_step()) {
      take_step<kStepOptions>(tile);
      if constexpr (kStepOptions != kAnyOptions) {
        if (tile.is(kOrdinaryFollows)) take_ordinary_steps<kStepOptions & ~kMask>();
      }
    }
  }

  // A run of wholly visible tiles.
  template <Options kStepOptions>
  WARPMAX_DEVICE void take_ordinary_steps() {
    KeyTile tile;
    do {
      tile = await_step();
      take_step<kStepOptions, true>({tile.key, 0});
    } while (tile.is(kOrdinaryFollows));
  }

  // A step's keys are multiplied together with the step before's values, and the softmax runs while
  // another warpgroup's products do. That holds across items too, so one's end overlaps the next
  // one's start. The first step multiplies values that it never uses.
  template <Options kStepOptions, bool kOrdinary = false>
  WARPMAX_DEVICE void take_step(KeyTile tile) {
    testing::note_loop<Consumer, kStepOptions, kOrdinary>();
    const bool starts_item = tile.is(kStartsItem);
    const bool starts_sums = tile.is(kStartsItem | (kIsChunked<Traits> ? kStartsChunk : 0));
    const bool ends_sums = starts_sums && items_ > 0;
    items_ += starts_item;

    // S = Q·Kᵀ, and O += P·V with the last step's P.
    await_ping_pong();
    Fragment<float, Traits::kKeys> scores;
    if constexpr (!kOverlapsProducts) {
      multiply_values();
      await_product<0>(out_);
    }
    multiply_keys(scores);
    if constexpr (kOverlapsProducts) multiply_values();
    pass_ping_pong();

    // Meanwhile, all that needs neither product.
    TileRules<T, Traits::kKeys, kStepOptions, bias_keys(kStepOptions)> rules(
        args_, shared_.work(items_ - 1), first_row(), tile);
    const auto ending = [&] {
      const bool ends_item = starts_item || !kIsChunked<Traits>;
      return ending_of(items_ - 1 - ends_item, ends_item);
    };
    typename Results<Traits>::Factors factors;  // 1 / l for the last O, which is being multiplied
    if (ends_sums) factors = results_.finish(ending(), softmax_);
    if (starts_sums) softmax_ = {};
    const auto bias = StagedBias<T, Traits::kRows, Shared::kStagesBias>{shared_.bias(step_),
                                                                        bias_rows_, first_row()}
                          .template prepare<kStepOptions, bias_keys(kStepOptions)>();

    // S = options(S)
    await_product<kOverlapsProducts>(scores);
    rules.apply(scores, bias);
    Shared::release(shared_.keys_free, step_);
    // Waiting for the values before the exponentials lets the weights be packed between them.
    await_product<0>(out_);
    Shared::release(shared_.values_free, step_);
    if (ends_sums) results_.store(ending(), out_, factors);
    out_has_sums_ = !starts_sums;

    // m = max(m, max S), rescaling O and l if it grew. Then P = exp(S − m) and l += sum P.
    const auto rescale = [&](const auto& shrinkage) {
      if (!starts_sums) shrinkage.apply(out_);
    };
    softmax_.template update_maxima<kOrdinary && kHasSpareRegisters>(args_, scores, rescale);
    rules.template draw<2>();  // in the pauses between the exponentials
    softmax_.add_weights(args_, scores);
    ptx::pin(scores.value);
    pack_weights<T>(scores, p_);
    rules.drop(p_);
    ++step_;
  }

  WARPMAX_DEVICE int group() const { return warp_ / 4; }
  WARPMAX_DEVICE int first_row() const { return warp_ * kWarpRows; }

  // Ping-pong: warpgroups start their products one after another, so that one's softmax meets
  // another's products. A single token goes round, so no barrier is signalled twice before its
  // wait.
  WARPMAX_DEVICE void await_ping_pong() const {
    if (!Shared::ping_pongs(args_)) return;
    ptx::named_sync<2 * ptx::kWarpgroupThreads>(1 + group());
  }

  WARPMAX_DEVICE void pass_ping_pong() const {
    if (!Shared::ping_pongs(args_)) return;
    ptx::named_arrive<2 * ptx::kWarpgroupThreads>(group() == Shared::kConsumers - 1 ? 1
                                                                                    : 2 + group());
  }

  WARPMAX_DEVICE KeyTile await_step() const {
    Shared::await(shared_.keys_loaded, step_);
    return shared_.tile_of(step_);
  }

  WARPMAX_DEVICE void multiply_keys(Fragment<float, Traits::kKeys>& scores) {
    const char* rows = shared_.queries(items_ - 1, Shared::needs_annex(args_, bias_rows_)) +
                       group() * ptx::kWarpgroupRows * kRowBytes;
    const ptx::SharedMatrix q(ptx::shared_address(rows), Traits::kRows);
    const ptx::SharedMatrix k(ptx::shared_address(shared_.keys[Shared::stage(step_)]),
                              Traits::kKeys);
    start_dot<T, Traits::kHeadSize>(q, k, scores);
  }

  WARPMAX_DEVICE void multiply_values() {
    const ptx::SharedMatrix v(ptx::shared_address(shared_.values[Shared::stage(step_)]),
                              Traits::kKeys);
    Shared::await(shared_.values_loaded, step_);
    ptx::pin(out_.value);
    ptx::pin(p_);
    start_weighted_sum<T>(p_, v, 0, out_has_sums_, out_);
  }

  WARPMAX_DEVICE Ending<Traits> ending_of(uint32_t item, bool ends_item) const {
    return {args_, shared_, shared_.work(item), warp_, ends_item};
  }

  const ArgsOf<Traits>& args_;
  int bias_rows_;
  Shared& shared_;
  int warp_;
  uint32_t step_ = 0;
  uint32_t items_ = 0;  // begun so far
  bool out_has_sums_ = false;
  OnlineSoftmax<T, true> softmax_;
  Results<Traits> results_;
  uint32_t p_[Traits::kKeys / 4] = {};
  Fragment<float, Traits::kValueSize> out_{};
};

}  // namespace warpmax::attention::sm90
