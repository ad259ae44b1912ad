// What the backward pass's warps share. Work is one stream of steps across all of a block's items,
// and a step passes through these roles, each with warps of its own:
//
//   the producer loads a tile of queries, and at an item's first step its keys and values;
//   a scorer works out the weights, the scores' gradients and their share of the gradient of q;
//   the summers add the first two's products to the gradients of v and k, which they keep;
//   an adder sends the third to its sums in global memory;
//   the bias adder adds the second to the gradient of a staged bias.
//
// Where the bias adder's warp is free, it is the rounder, which follows no steps.
//
// At head size 256, two partner blocks take the same steps, each with half of the keys. They read
// each other's gradients of the scores, and each works out half the columns of the gradient of q.
// That halves the additions to its sums, whose rate in L2 would be the limit.
#pragma once

#include "warpmax/attention/backward/results.cuh"
#include "warpmax/attention/sm80/shared_tile.cuh"
#include "warpmax/attention/sm90/panels.cuh"
#include "warpmax/ptx/barrier.cuh"
#include "warpmax/ptx/remote.cuh"

namespace warpmax::attention::sm90::backward {

// A step's flags: its KeyTile's, these, and above them where its stage is in the pool.
inline constexpr uint32_t kStartsItem = 4;
inline constexpr uint32_t kEndsItem = 8;
inline constexpr uint32_t kEndsStream = 16;
inline constexpr uint32_t kSecondKeySlot = 32;
// The block's items are counted in three bits, which is as much as a StepEvent tells apart.
inline constexpr uint32_t kOneItem = 64;
inline constexpr uint32_t kItemOverflow = 8 * kOneItem;
inline constexpr uint32_t kStageOffsetBits = ~1023U;

struct Maps : TensorMaps {
  CUtensorMap grad_out;
};

inline constexpr int kSlots = 4;

// Named barriers, each within one warpgroup.
inline constexpr int kScorerBarrier = 1;
inline constexpr int kSummerBarrier = 2;

WARPMAX_DEVICE uint32_t partner_block() { return __clusterRelativeBlockRank() ^ 1; }

// Something that happens once in every step. It has happened in the steps before the first.
class StepEvent {
 public:
  WARPMAX_DEVICE void init(int arrivals) {
    for (ptx::SharedBarrier& barrier : barriers_) barrier.init(arrivals);
  }

  WARPMAX_DEVICE ptx::SharedBarrier& of(uint32_t step) { return barriers_[step % kSlots]; }
  WARPMAX_DEVICE void await(uint32_t step) { of(step).wait(step / kSlots % 2); }

  // For what lanes have stored, and TMA or wgmma is to read. Those who wait have the time for the
  // fence.
  WARPMAX_DEVICE void await_stores(uint32_t step) {
    await(step);
    ptx::publish_shared();
  }

  // One arrival for the whole warp.
  WARPMAX_DEVICE void arrive(uint32_t step) {
    __syncwarp();
    if (ptx::elected()) of(step).arrive();
  }

  WARPMAX_DEVICE void arrive_in_partner(uint32_t step) {
    __syncwarp();
    if (ptx::elected()) of(step).arrive_in(partner_block());
  }

  WARPMAX_DEVICE void await_partner(uint32_t step) {
    await(step);
    ptx::acquire_remote();
  }

 private:
  ptx::SharedBarrier barriers_[kSlots];
};

struct AdderState {
  StepEvent sums_written;
  StepEvent sums_read;
};

struct PartnerState {
  alignas(16) uint32_t claims[2][4];  // the numbers of the last items
  StepEvent claimed;                  // by claim, not by step
  StepEvent wrote;                    // its gradients of the scores
  StepEvent read;                     // this block's

  // Each scorer warp's, for a step whose QueryStep it has given up.
  struct {
    Turn turn;
    TileRows rows;
  } sums_targets[4];
};

template <class Traits>
struct Pipeline {
  static constexpr int kRows = Traits::kRows;
  static constexpr int kSize = Traits::kHeadSize;
  static constexpr int kBlocks = blocks_sharing_keys(kSize);
  static constexpr bool kHasPartner = kBlocks == 2;
  static constexpr int kKeys = Traits::kKeys / kBlocks;  // this block's
  static constexpr int kSumColumns = kSize / kBlocks;    // of the gradient of q
  static_assert(kRows == ptx::kWarpgroupRows && kKeys * kSize <= 128 * 128);

  // Warpgroups. Scorers take steps in turn, and so do the adders, which are single warps.
  static constexpr int kSummers = kKeys * kSize > 64 * 128 ? 2 : 1;
  static constexpr int kScorers = 3 - kSummers;
  static constexpr int kThreads = 4 * ptx::kWarpgroupThreads;
  static constexpr int kWarpgroupRegisters = 160;
  static constexpr int kProducerRegisters = 32;
  // With no room to leave the gradient of q in, a scorer adds it itself.
  static constexpr int kAdders = kHasPartner ? 0 : 2;

  static constexpr int kPanels = kSize / kPanelColumns;
  static constexpr int kPartnerPanels = kHasPartner ? kSumColumns / kPanelColumns : 0;
  static constexpr int kQueryBytes = kPanels * kRows * kRowBytes;
  static constexpr int kKeyPanelBytes = kKeys * kRowBytes;
  static constexpr int kBiasPanels = Traits::kGeneral ? kKeys / kPanelColumns : 0;
  static constexpr int kSumBytes = kAdders > 0 ? kRows* kSize * sizeof(float) : 0;
  using Scores = sm80::SharedTile<typename Traits::T, kRows, kKeys>;

  struct Stage {
    char q[kQueryBytes];
    char grad_out[kQueryBytes];

    WARPMAX_DEVICE char* bias() { return reinterpret_cast<char*>(this + 1); }
  };

  struct Keys {
    char v[kPanels * kKeyPanelBytes];
    char k[(kPanels + kPartnerPanels) * kKeyPanelBytes];

    // This block's columns of its partner's keys.
    WARPMAX_DEVICE char* partners() { return k + kPanels * kKeyPanelBytes; }
  };

  // A scorer's.
  struct Results {
    Scores weights;
    Scores score_grads;

    // Until a lane writes its weights, their first bytes hold which of them dropout keeps.
    WARPMAX_DEVICE FragmentBits<kKeys>& kept(int first_row, int lane) {
      return reinterpret_cast<FragmentBits<kKeys>*>(&weights.at(first_row, 0))[lane];
    }
  };

  // The pool has the stages, each with its bias if that is staged, and then a second slot for keys
  // if there is room left.
  static constexpr int kPoolBytes =
      224 * 1024 - sizeof(Keys) - kScorers * (sizeof(Results) + kSumBytes);

  static WARPMAX_INLINE constexpr int stage_bytes(bool has_bias) {
    return sizeof(Stage) + (has_bias ? kBiasPanels * kRows * kRowBytes : 0);
  }

  static WARPMAX_INLINE constexpr int stages(bool has_bias) {
    return smaller(kPoolBytes / stage_bytes(has_bias), kSlots);
  }

  static WARPMAX_INLINE constexpr bool has_second_key_slot(bool has_bias) {
    return stages(has_bias) * stage_bytes(has_bias) + sizeof(Keys) <= kPoolBytes;
  }

  alignas(1024) char pool[kPoolBytes];
  Keys first_key_slot;
  Results scorer_results[kScorers];
  float scorer_sums[kScorers][larger<int>(kSumBytes / sizeof(float), 4)];
  ShortTerms<float> step_terms[kSlots][kRows];
  QueryStep steps[kSlots];
  KeyWork item;  // the producer's

  ptx::SharedBarrier last_item_loaded;
  // By item, and not by slot of keys: a scorer skips items, and a parity says nothing to one who
  // has missed the phase before. Four items back, that phase is over, as its step is `finished`.
  StepEvent keys_loaded;
  StepEvent loaded;  // the stage, its terms and the QueryStep
  StepEvent drawn;   // Results::kept()
  StepEvent weights_written;
  StepEvent score_grads_written;
  StepEvent finished;  // with the stage and the summers' products; at an item's end, with the keys
  StepEvent bias_added;
  // A block has adders or a partner, and shared memory has no room for both's.
  union {
    AdderState adders;
    PartnerState partner;
  };

  // Which of the partners this block is.
  static WARPMAX_DEVICE int part() { return kHasPartner ? __clusterRelativeBlockRank() : 0; }

  WARPMAX_DEVICE void init_barriers(bool has_bias_adder) {
    keys_loaded.init(1);
    last_item_loaded.init(1);
    loaded.init(1);
    drawn.init(4);
    weights_written.init(4);
    score_grads_written.init(4);
    finished.init(4 + 4 * kSummers + (kAdders > 0 ? 1 : 0) + (has_bias_adder ? 1 : 0));
    bias_added.init(1);
    if constexpr (kHasPartner) {
      partner.claimed.init(1);
      partner.wrote.init(4);
      partner.read.init(4);
    } else {
      adders.sums_written.init(4);
      adders.sums_read.init(1);
    }
    ptx::publish_shared();
  }

  WARPMAX_DEVICE Stage& stage(uint32_t flags) {
    return *reinterpret_cast<Stage*>(pool + (flags & kStageOffsetBits));
  }

  WARPMAX_DEVICE Keys& keys(uint32_t flags) { return *(&first_key_slot - key_slot(flags)); }
  WARPMAX_DEVICE ShortTerms<float>* terms(uint32_t step) { return step_terms[step % kSlots]; }
  WARPMAX_DEVICE Results& results(uint32_t step) { return scorer_results[step % kScorers]; }
  WARPMAX_DEVICE float* sums(uint32_t step) { return scorer_sums[step % kScorers]; }
  WARPMAX_DEVICE QueryStep& queries(uint32_t step) { return steps[step % kSlots]; }

  // Returns the step's flags.
  WARPMAX_DEVICE uint32_t await_step(uint32_t step) {
    loaded.await(step);
    return uniform(queries(step).tile.flags);
  }

  WARPMAX_DEVICE void await_keys(uint32_t flags) { keys_loaded.await(flags / kOneItem); }

  static WARPMAX_DEVICE int key_slot(uint32_t flags) {
    return has_second_key_slot(false) && (flags & kSecondKeySlot) != 0 ? 1 : 0;
  }
};

}  // namespace warpmax::attention::sm90::backward
