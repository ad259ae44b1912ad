// What the backward pass's warps share. An item is a tile of K and V, and each of its steps a tile
// of Q and dO. A block's items make one stream of steps, and a step passes through these roles:
//
//   the producer     loads Q and dO, and at an item's first step K and V
//   a dS warpgroup   S = Q·Kᵀ,  P = exp(S − lse),  dP = dO·Vᵀ,  dS = P ∘ (dP − Δ),  dQ = dS·K
//   dKV warpgroups   dV += Pᵀ·dO and dK += dSᵀ·Q, which stay in their registers
//   a dQ writer      adds dQ to its accumulator in global memory
//   the dBias writer adds dS to the gradient of a bias
//
// Where the last is not needed, its warp converts finished tiles of dQ, and follows no steps.
//
// Above head size 128, two partner blocks take the same steps, each with half of the keys. They
// read each other's dS, and each works out half the columns of dQ. That halves the additions to its
// accumulator, whose rate in L2 would be the limit.
#pragma once

#include "warpmax/attention/sm90/panels.cuh"
#include "warpmax/attention/tile/gradient_results.cuh"
#include "warpmax/mma/shared_tile.cuh"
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
inline constexpr int kDsBarrier = 1;
inline constexpr int kDkvBarrier = 2;

WARPMAX_DEVICE uint32_t partner_block() { return __clusterRelativeBlockRank() ^ 1; }

// Something that happens once in every step. It has happened in the steps before the first.
//
// Step t shares a barrier with t − 4 and t + 4, so awaiting it is safe on two conditions, and each
// event below says why they hold. Early: the waiter knows that t − 4 has happened, as it does if it
// awaits every step or every other. Late: t + 4 cannot happen until the waiter has moved on.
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

struct DqWriterState {
  // A step's dQ is in shared memory. Its writer awaits every other step, and the buffer is not
  // filled again until that writer has `sent` it.
  StepEvent staged;
  // TMA has read it. A dS warpgroup awaits this for each of its steps before it stages the next.
  StepEvent sent;
};

// Both blocks run, as they are a cluster. Each awaits all that the other signals before it ends.
struct PartnerState {
  alignas(16) uint32_t claims[2][4];  // the numbers of the last items
  // By claim, not by step. Each producer signals and then awaits, so neither gets two ahead, and
  // `claims` is read before it is reused: the next signal depends on the number.
  StepEvent claimed;
  // The partner has written its dS, and has read ours. Every step is awaited, and each block writes
  // the next dS only once the last is read. That is signalled when the reads have returned.
  StepEvent wrote;
  StepEvent read;
};

struct Absent {};

template <class Traits>
struct Pipeline {
  static constexpr int kRows = Traits::kRows;
  static constexpr int kSize = Traits::kHeadSize;
  static constexpr int kBlocks = blocks_sharing_keys(kSize);
  static constexpr bool kHasPartner = kBlocks == 2;
  static constexpr int kKeys = Traits::kKeys / kBlocks;  // this block's
  static constexpr int kDqColumns = kSize / kBlocks;
  static_assert(kRows == ptx::kWarpgroupRows && kKeys * kSize <= 128 * 128);

  // Two dS warpgroups take every other step, and so do the dQ writers, which are single warps.
  static constexpr int kDkvWarpgroups = kKeys * kSize > 64 * 128 ? 2 : 1;
  static constexpr int kDsWarpgroups = 3 - kDkvWarpgroups;
  static constexpr int kThreads = 4 * ptx::kWarpgroupThreads;
  static constexpr int kWarpgroupRegisters = 160;
  static constexpr int kProducerRegisters = 32;
  // With no room to stage dQ in, the dS warpgroup adds it itself.
  static constexpr int kDqWriters = has_dq_writers(kSize) ? 2 : 0;

  static constexpr int kPanels = ceil_div(kSize, kPanelColumns);
  static constexpr int kValuePanels = ceil_div(Traits::kValueSize, kPanelColumns);
  static constexpr int kPartnerPanels = kHasPartner ? ceil_div(kDqColumns, kPanelColumns) : 0;
  // A product cannot start within a panel, so each partner's columns of K start one.
  static constexpr int kKeyPanels = kHasPartner ? 2 * kPartnerPanels : kPanels;
  static constexpr int kKeyPanelBytes = kKeys * kRowBytes;
  static constexpr int kBiasPanels = Traits::kGeneral ? kKeys / kPanelColumns : 0;
  static constexpr int kDqBytes = kDqWriters > 0 ? kRows* kDqColumns * sizeof(float) : 0;
  using Scores = mma::SharedTile<typename Traits::T, kRows, kKeys>;

  struct Stage {
    char q[kPanels * kRows * kRowBytes];
    char grad_out[kValuePanels * kRows * kRowBytes];

    WARPMAX_DEVICE char* bias() { return reinterpret_cast<char*>(this + 1); }
  };

  struct Keys {
    char v[kValuePanels * kKeyPanelBytes];
    char k[(kKeyPanels + kPartnerPanels) * kKeyPanelBytes];

    // The columns of which this block works out dQ: of its partner's keys, and of its own.
    WARPMAX_DEVICE char* partners() { return k + kKeyPanels * kKeyPanelBytes; }
    WARPMAX_DEVICE char* own() { return k + part() * kPartnerPanels * kKeyPanelBytes; }
  };

  // A dS warpgroup's.
  struct Results {
    Scores p;  // after dropout
    Scores ds;

    // Until a lane writes its P, the first bytes hold which scores dropout keeps.
    WARPMAX_DEVICE FragmentBits<kKeys>& kept(int first_row, int lane) {
      return reinterpret_cast<FragmentBits<kKeys>*>(&p.at(first_row, 0))[lane];
    }
  };

  // The pool has the stages, each with its bias if that is staged, and then a second slot for keys
  // if there is room left.
  static constexpr int kPoolBytes =
      224 * 1024 - sizeof(Keys) - kDsWarpgroups * (sizeof(Results) + kDqBytes);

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
  Results p_and_ds[kDsWarpgroups];
  float staged_dq[kDsWarpgroups][larger<int>(kDqBytes / sizeof(float), 4)];
  ShortTerms<float> step_terms[kSlots][kRows];
  QueryStep steps[kSlots];
  KeyWork item;      // the producer's
  DqTile converted;  // the dQ converter's

  ptx::SharedBarrier last_item_loaded;  // it has one phase, which is tested and never awaited
  // K and V, by item. A dS warpgroup can skip an item, so it cannot go by the slot's last phase.
  // But an item's first step is `loaded` only after the step four before is `finished`, and with it
  // the keys four items before. The item four later needs this one's steps to be finished.
  StepEvent keys_loaded;
  // The stage, its terms and the QueryStep. Each role awaits every step or every other, and the
  // producer reuses them only once all of those have `finished`.
  StepEvent loaded;
  // Every role is done with the stage, the dKV warpgroups with P and dS, and at an item's end all
  // with K and V. The producer awaits each step in order, before it loads the one that could pass
  // it. A dS warpgroup awaits its own last step, and is needed for the next.
  StepEvent finished;
  // Whoever awaits one of these four knows that the step four before is `finished`. The next that
  // could pass one of the first three needs its waiter to have `finished`. The dBias writer does
  // that early, but dS is not written again until `dbias_added`, whose next phase needs that dS.
  StepEvent drawn;  // Results::kept()
  StepEvent p_written;
  StepEvent ds_written;
  StepEvent dbias_added;
  // Shared memory has no room for what a block does not use.
  [[no_unique_address]] std::conditional_t<(kDqWriters > 0), DqWriterState, Absent> dq_writers;
  [[no_unique_address]] std::conditional_t<kHasPartner, PartnerState, Absent> partner;

  // Which of the partners this block is.
  static WARPMAX_DEVICE int part() { return kHasPartner ? __clusterRelativeBlockRank() : 0; }

  WARPMAX_DEVICE void init_barriers(bool has_dbias_writer) {
    keys_loaded.init(1);
    last_item_loaded.init(1);
    loaded.init(1);
    drawn.init(4);
    p_written.init(4);
    ds_written.init(4);
    finished.init(4 + 4 * kDkvWarpgroups + (kDqWriters > 0 ? 1 : 0) + (has_dbias_writer ? 1 : 0));
    dbias_added.init(1);
    if constexpr (kHasPartner) {
      partner.claimed.init(1);
      partner.wrote.init(4);
      partner.read.init(4);
    }
    if constexpr (kDqWriters > 0) {
      dq_writers.staged.init(4);
      dq_writers.sent.init(1);
    }
    ptx::publish_shared();
  }

  WARPMAX_DEVICE Stage& stage(uint32_t flags) {
    return *reinterpret_cast<Stage*>(pool + (flags & kStageOffsetBits));
  }

  WARPMAX_DEVICE Keys& keys(uint32_t flags) { return *(&first_key_slot - key_slot(flags)); }
  WARPMAX_DEVICE ShortTerms<float>* terms(uint32_t step) { return step_terms[step % kSlots]; }
  WARPMAX_DEVICE Results& results(uint32_t step) { return p_and_ds[step % kDsWarpgroups]; }
  WARPMAX_DEVICE float* dq(uint32_t step) { return staged_dq[step % kDsWarpgroups]; }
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
