// The score options, for one warp's 16 rows of one key tile. Each option is a branch that a tile
// takes once. Nothing about the rows is kept between tiles: registers are scarcer than
// instructions.
#pragma once

#include "warpmax/attention/mask/bits.cuh"
#include "warpmax/attention/schedule/key_tiles.cuh"
#include "warpmax/ptx/half.cuh"
#include "warpmax/ptx/memory.cuh"
#include "warpmax/score/rules.h"

namespace warpmax::attention {

// What a loop over tiles is compiled for, the band and the sink aside. A branch for an option that
// a call lacks costs as much as 30 instructions, so the usual sets have loops of their own.
using Options = uint32_t;
inline constexpr Options kNoOptions = 0;
inline constexpr Options kMask = 1;           // in the tiles that it cuts
inline constexpr Options kDropout = 2;        // always
inline constexpr Options kStagedBias = 4;     // always, and nothing else changes the scores
inline constexpr Options kAnyOptions = 8;     // those that the call has
inline constexpr Options kGivenDraws = 16;    // with any of those: dropout's bits come by keep()
inline constexpr Options kTransform = 32;     // always, and nothing else changes the scores
inline constexpr Options kPositionTerm = 64;  // the same
inline constexpr Options kChangesScores = kStagedBias | kTransform | kPositionTerm;

template <class Traits>
inline constexpr Options kOptionsOf = Traits::kGeneral ? kAnyOptions : kNoOptions;

// The narrowest set that serves a call.
WARPMAX_DEVICE Options options_of(const KernelArgs& args, bool bias_is_staged) {
  const ActiveOptions active = args.active();
  const bool drops = args.dropout.seed != nullptr;
  if (!drops && !active.bias) {
    if (active.transform && !active.position_term) return kMask | kTransform;
    if (active.position_term && !args.scales_first) return kMask | kPositionTerm;
  }
  if (args.scales_first || active.position_term || (active.bias && !bias_is_staged))
    return kAnyOptions;
  return kMask | (drops ? kDropout : 0) | (active.bias ? kStagedBias : 0);
}

// A lane's share of the bias of some keys.
template <class Acc, int kKeys>
struct BiasRun {
  Fragment<Acc, kKeys> values;
  bool finite;

  WARPMAX_DEVICE Acc operator[](int element) const { return values[element]; }
};

// For kernels that always read the bias from global memory.
struct NoStagedBias {
  static constexpr bool kMayExist = false;
};

struct IgnoreDerivatives {
  template <class Acc>
  WARPMAX_DEVICE void operator()(int, Acc, Acc) const {}
};

// kBiasKeys of the bias are in registers at once.
template <class T, int kKeys, Options kOptions, int kBiasKeys = smaller(kKeys, 64)>
class TileRules {
  using Acc = Accumulator<T>;
  using Scores = Fragment<Acc, kKeys>;
  static constexpr bool kGeneral = (kOptions & kAnyOptions) != 0;

 public:
  // Does all that needs no scores, so that it can run while they are computed.
  WARPMAX_DEVICE TileRules(const KernelArgs& args, const Work& work, int first_row, KeyTile tile)
      : args_(args), work_(work), first_row_(first_row), tile_(tile) {
    if constexpr (kGeneral || (kOptions & kMask) != 0) {
      if (tile.is(KeyTile::kCutByMask)) hidden_ = read_mask<kKeys>(args, work, first_row, tile.key);
    }
    if (drops()) {
      stream_ = args.dropout.stream(work.batch, work.head);
      if constexpr (kOptions == kAnyOptions) draw_kept<0>();
    }
    if (tile.is(KeyTile::kCutByBand)) {
      const auto visible = [&](int r) {
        const KeyRange<int> keys = work.visible(row(r).query);
        return KeyRange<int>{keys.begin - tile.key, keys.end - tile.key};
      };
      hidden_.set_outside(fresh_lane_index(), visible(0), visible(1));
    }
  }

  // A loop that always drops chooses when to draw. kUnrolled is Dropout::draw()'s.
  template <int kUnrolled>
  WARPMAX_DEVICE void draw() {
    if constexpr ((kOptions & kDropout) != 0) draw_kept<kUnrolled>();
  }

  WARPMAX_DEVICE void keep(const FragmentBits<kKeys>& kept) { kept_ = kept; }

  // From products to scores, in the unit args.score_unit. With a transform, it calls
  // keep_derivatives(element, its derivative, the next one's) for every pair. `staged_bias` is what
  // StagedBias::prepare() gave.
  template <class StagedBias = NoStagedBias, class KeepDerivatives = IgnoreDerivatives>
  WARPMAX_DEVICE void apply(Scores& scores, const StagedBias& staged_bias = {},
                            KeepDerivatives keep_derivatives = {}) const {
    if constexpr (kGeneral) {
      Acc unit = args_.scale.as<Acc>();
      if (args_.active().transform) {
        scale_and_transform(scores, keep_derivatives);
        unit = 1;
      } else if (args_.scales_first) {
        WARPMAX_UNROLL
        for (int e = 0; e < Scores::kSize; ++e) scores[e] = apply_scale(scores[e], unit);
        unit = 1;
      }
      if (args_.active().bias) {
        add_bias(scores, unit, staged_bias);
        unit = 1;
      }
      if (args_.active().position_term) add_position_term(scores, unit);
    } else if constexpr ((kOptions & kStagedBias) != 0) {
      WARPMAX_UNROLL
      for (int run = 0; run < kKeys / kBiasKeys; ++run)
        add_run(scores, run, args_.scale.as<Acc>(), staged_bias.run(run));
    } else if constexpr ((kOptions & kTransform) != 0) {
      scale_and_transform(scores, keep_derivatives);
    } else if constexpr ((kOptions & kPositionTerm) != 0) {
      add_position_term(scores, args_.scale.as<Acc>());
    }
    if (tile_.is(KeyTile::kCutByBand | KeyTile::kCutByMask)) {
      WARPMAX_UNROLL
      for (int n = 0; n < Scores::kSize; ++n) {
        const int e = hidden_.nth_element(n);
        scores[e] = hidden_[e] ? hidden_score<Acc>() : scores[e];
      }
    }
  }

  WARPMAX_DEVICE bool drops() const {
    return kGeneral ? args_.dropout.seed != nullptr : (kOptions & kDropout) != 0;
  }

  // Calls visit(element, whether dropout keeps it).
  template <class Visit>
  WARPMAX_DEVICE void for_each_draw(Visit visit) const {
    WARPMAX_UNROLL
    for (int n = 0; n < Scores::kSize; ++n) {
      const int e = kept_.nth_element(n);
      visit(e, kept_[e]);
    }
  }

  WARPMAX_DEVICE void drop(Scores& weights) const {
    if (drops()) for_each_draw([&](int e, bool is_kept) { weights[e] = is_kept ? weights[e] : 0; });
  }

  // The same for a half type's pairs, in half the instructions.
  WARPMAX_DEVICE void drop(uint32_t (&pairs)[kKeys / 4]) const {
    if (!drops()) return;
    WARPMAX_UNROLL
    for (int p = 0; p < kKeys / 4; ++p)
      pairs[p] &= ptx::spread_two_bits(kept_.word[p / 16], kept_.bit_of(2 * p));
  }

 private:
  template <int kUnrolled>
  WARPMAX_DEVICE void draw_kept() {
    args_.dropout.template draw<kUnrolled>(stream_, work_.first_query + first_row_, tile_.key,
                                           fresh_lane_index(), kept_.word);
    if (kKeys < kWordKeys) kept_.word[0] >>= tile_.key % kWordKeys / 4;
  }

  WARPMAX_DEVICE RowIndex<int> row(int r) const {
    return work_.row(args_, first_row_ + lane_row(fresh_lane_index(), r)).index;
  }

  WARPMAX_DEVICE int first_key() const { return tile_.key + lane_column(fresh_lane_index()); }

  template <class KeepDerivatives>
  WARPMAX_DEVICE void scale_and_transform(Scores& scores, KeepDerivatives keep_derivatives) const {
    if constexpr ((kOptions & kTransform) != 0) {
      Acc largest[2] = {};
      WARPMAX_UNROLL
      for (int e = 0; e < Scores::kSize; ++e)
        largest[e % 2] = Math<Acc>::max(largest[e % 2], Math<Acc>::abs(scores[e]));
      const Acc score = apply_scale(Math<Acc>::max(largest[0], largest[1]), args_.scale.as<Acc>());
      if (__all_sync(kAllLanes, is_small_score(args_, score)))
        return scale_and_transform_all<true>(scores, keep_derivatives);
    }
    scale_and_transform_all<false>(scores, keep_derivatives);
  }

  template <bool kSmall, class KeepDerivatives>
  WARPMAX_DEVICE void scale_and_transform_all(Scores& scores,
                                              KeepDerivatives keep_derivatives) const {
    const auto transform = [&](Acc product) {
      return transform_score<Acc, kSmall>(args_,
                                          apply_scale<kSmall>(product, args_.scale.as<Acc>()));
    };
    WARPMAX_UNROLL
    for (int e = 0; e < Scores::kSize; e += 2) {
      const auto even = transform(scores[e]);
      const auto odd = transform(scores[e + 1]);
      scores[e] = even.score;
      scores[e + 1] = odd.score;
      keep_derivatives(e, even.derivative, odd.derivative);
    }
  }

  template <class StagedBias>
  WARPMAX_DEVICE void add_bias(Scores& scores, Acc unit, const StagedBias& staged_bias) const {
    WARPMAX_UNROLL
    for (int run = 0; run < kKeys / kBiasKeys; ++run) {
      BiasRun<Acc, kBiasKeys> bias;
      bool is_read = false;
      if constexpr (StagedBias::kMayExist) is_read = staged_bias.read(run, bias);
      if (!is_read) {
        const bool single = std::is_same_v<T, float> || args_.bias_type == DType::kFloat32;
        single ? read_bias<float>(run, bias) : read_bias<T>(run, bias);
      }
      add_run(scores, run, unit, bias);
    }
  }

  template <class Run>
  static WARPMAX_DEVICE void add_run(Scores& tile, int run, Acc unit, const Run& bias) {
    constexpr int kElements = kBiasKeys / 2;
    Acc* scores = tile.value + run * kElements;
    if (__all_sync(kAllLanes, bias.finite)) {
      WARPMAX_UNROLL
      for (int e = 0; e < kElements; ++e) scores[e] = fma(scores[e], unit, bias[e]);
    } else {
      WARPMAX_UNROLL
      for (int e = 0; e < kElements; ++e)
        scores[e] = unless_either_hidden(scores[e], bias[e], fma(scores[e], unit, bias[e]));
    }
  }

  template <class Bias>
  struct Pair {
    Bias even;
    Bias odd;
  };

  template <class Bias>
  static WARPMAX_DEVICE bool has_pairs(const Bias* (&rows)[2]) {
    const auto address = [&](int r) { return reinterpret_cast<uintptr_t>(rows[r]); };
    return (address(0) | address(1)) % sizeof(Pair<Bias>) == 0;
  }

  template <class Bias>
  WARPMAX_DEVICE void read_bias(int run, BiasRun<Acc, kBiasKeys>& bias) const {
    const Bias* rows[2] = {args_.bias.row<Bias>(row(0)), args_.bias.row<Bias>(row(1))};
    const int first = first_key() + run * kBiasKeys;
    const int remaining = work_.keys.length - first;
    Acc zero = 0;
    if (args_.bias.strides.along[kKey] == 0) {
      WARPMAX_UNROLL
      for (int e = 0; e < bias.values.kSize; ++e) bias.values[e] = __ldg(rows[row_of(e)]);
    } else if (__all_sync(kAllLanes, remaining > kBiasKeys - 7 && has_pairs(rows))) {
      WARPMAX_UNROLL
      for (int e = 0; e < bias.values.kSize; e += 2) {
        const auto pair = ptx::load_or_zero(
            true, reinterpret_cast<const Pair<Bias>*>(rows[row_of(e)] + first + column_of(e)));
        bias.values[e] = pair.even;
        bias.values[e + 1] = pair.odd;
      }
    } else {
      WARPMAX_UNROLL
      for (int e = 0; e < bias.values.kSize; ++e) {
        bias.values[e] =
            ptx::load_or_zero(column_of(e) < remaining, rows[row_of(e)] + first + column_of(e));
      }
    }
    WARPMAX_UNROLL
    for (int e = 0; e < bias.values.kSize; ++e) zero = fma(bias.values[e], Acc(0), zero);
    bias.finite = zero == 0;
  }

  WARPMAX_DEVICE void add_position_term(Scores& scores, Acc unit) const {
    PositionTerm<Acc> terms[2];
    Acc offsets[2];
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) {
      const RowIndex<int> index = row(r);
      terms[r] = {args_, index};
      offsets[r] = first_key() - work_.band.diagonal - index.query;
    }
    WARPMAX_UNROLL
    for (int e = 0; e < Scores::kSize; ++e) {
      scores[e] = fma(scores[e], unit, terms[row_of(e)].at(offsets[row_of(e)] + column_of(e)));
    }
  }

  const KernelArgs& args_;
  const Work& work_;
  int first_row_;
  KeyTile tile_;
  FragmentBits<kKeys> hidden_{};
  uint64_t stream_ = 0;
  FragmentBits<kKeys> kept_{};
};

}  // namespace warpmax::attention
