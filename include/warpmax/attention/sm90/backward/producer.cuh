// The warp that finds a block's work and loads it.
#pragma once

#include "warpmax/attention/sm90/backward/pipeline.cuh"
#include "warpmax/attention/tile/gradient_results.cuh"

namespace warpmax::attention::sm90::backward {

template <class Traits>
class Producer {
  using Shared = Pipeline<Traits>;
  static constexpr int kRows = Traits::kRows;
  static constexpr int kKeys = Shared::kKeys;
  using Queries = QuerySteps<kRows, Traits::kKeys, Traits::kGeneral>;

 public:
  WARPMAX_DEVICE Producer(const BackwardArgs& args, const Maps& maps, Shared& shared)
      : args_(args), maps_(maps), shared_(shared) {}

  WARPMAX_DEVICE void run() {
    while (claim_item()) {
      if (Traits::kGeneral && args_.query_bounds) narrow_item();
      Queries queries(args_, item());
      if (queries.advance(args_, item())) {
        load_item(queries);
      } else {
        clear_gradient(true);
        clear_gradient(false);
      }
    }
    if (ptx::elected()) shared_.last_item_loaded.arrive();
    for (int end = 0; end < 2; ++end, ++step_) {  // for the roles that take every other step too
      shared_.finished.await(step_ - kSlots);
      if (ptx::elected()) shared_.queries(step_).tile.flags = kEndsStream;
      shared_.loaded.arrive(step_);
    }
    if constexpr (Shared::kHasPartner) meet_partner();  // it has read the last claim
  }

 private:
  WARPMAX_DEVICE const KeyWork& item() const { return shared_.item; }
  WARPMAX_DEVICE int first_key(int part = Shared::part()) const {
    return item().key + part * kKeys;
  }

  // Even a block's first item comes from the counter. So in deterministic mode a tile only
  // ever waits for a block that is running.
  WARPMAX_DEVICE bool claim_item() {
    __syncwarp();  // every lane is done with the last item
    while (true) {
      const uint32_t number = claim_number();
      if (number >= args_.key_order.items()) return false;
      KeyWork found{};  // by every lane, so that it stays in the warp's uniform registers
      if (!find_key_work(args_, number, found)) continue;
      if (ptx::elected()) shared_.item = found;
      __syncwarp();  // the item is written
      return true;
    }
  }

  // In shared memory, as the registers cannot hold both the item and its bounds.
  WARPMAX_DEVICE void narrow_item() {
    if (ptx::elected()) narrow_to_masks(args_, shared_.item);
    __syncwarp();  // it is written
  }

  // Of two partners, the first claims for both.
  WARPMAX_DEVICE uint32_t claim_number() {
    const bool claims = fresh_lane_index() == 0 && Shared::part() == 0;
    const uint32_t number = claims ? atomicAdd(args_.counter, 1) : 0;
    if constexpr (!Shared::kHasPartner) {
      return uniform(number);
    } else {
      uint32_t* claim = shared_.partner.claims[claims_ % 2];
      if (claims) claim[0] = number;
      meet_partner();
      uint32_t words[4];
      ptx::read_remote(0, claim, words);
      return uniform(words[0]);
    }
  }

  WARPMAX_DEVICE void meet_partner() {
    shared_.partner.claimed.arrive_in_partner(claims_);
    shared_.partner.claimed.await_partner(claims_++);
  }

  // dK or dV of an item that has no steps.
  WARPMAX_DEVICE void clear_gradient(bool of_keys) const {
    const int lane = fresh_lane_index();
    const DkvRows rows = DkvRows::of(args_, item().work, first_key());
    const int bytes = (of_keys ? args_.head_size : args_.value_size) *
                      (rows.is_partial ? sizeof(float) : sizeof(typename Traits::T));
    WARPMAX_NO_UNROLL
    for (int key = lane / 8; key < smaller(rows.count, kKeys); key += 4) {
      char* row = rows.row(args_, of_keys, key);
      WARPMAX_NO_UNROLL
      for (int byte = lane % 8 * 16; byte < bytes; byte += 8 * 16)
        ptx::store_if(true, row + byte, {});
    }
  }

  WARPMAX_DEVICE bool has_bias() const { return Traits::kGeneral && maps_.bias_rows != 0; }
  WARPMAX_DEVICE uint32_t stages() const {
    return has_bias() ? Shared::stages(true) : Shared::stages(false);
  }
  WARPMAX_DEVICE bool has_second_key_slot() const {
    return has_bias() ? Shared::has_second_key_slot(true) : Shared::has_second_key_slot(false);
  }

  WARPMAX_DEVICE void load_item(Queries& queries) {
    prefetch_keys();
    flags_ |= kStartsItem;
    while ((flags_ & kEndsItem) == 0) {
      // The QueryStep is free once the step four before is finished, so with fewer stages it is
      // written while the stage is still in use.
      if (stages() == kSlots) shared_.finished.await(step_ - kSlots);
      copy_words(item().work, shared_.queries(step_).work);
      if (ptx::elected()) queries.describe(args_, item(), shared_.queries(step_));
      if (!queries.advance(args_, item())) flags_ |= kEndsItem;
      if (stages() < kSlots) shared_.finished.await(step_ - stages());
      if (ptx::elected()) load_step();
      if ((flags_ & kStartsItem) != 0) load_keys();

      ++step_;
      flags_ = (flags_ & ~kStartsItem) + Shared::stage_bytes(has_bias());
      if (flags_ >= stages() * Shared::stage_bytes(has_bias())) flags_ &= ~kStageOffsetBits;
    }
    flags_ = (flags_ + kOneItem) & ~(kEndsItem | kItemOverflow);
    if (has_second_key_slot()) flags_ ^= kSecondKeySlot;
  }

  WARPMAX_DEVICE void load_step() {
    typename Shared::Stage& stage = shared_.stage(flags_);
    QueryStep& step = shared_.queries(step_);
    ptx::SharedBarrier& loaded = shared_.loaded.of(step_);
    step.tile.flags |= flags_;
    if (Shared::kHasPartner) step.tile.key = first_key();
    constexpr int kTermBytes = sizeof(shared_.step_terms[0]);
    loaded.arrive_expecting(sizeof(stage) + kTermBytes +
                            Shared::kBiasPanels * maps_.bias_rows * kRowBytes);
    const Work& work = step.work;
    const auto at = TokenAddress::of(args_, work.batch, work.head, work.queries, work.first_query);
    load_panels<Shared::kPanels, kRows>(args_, loaded, stage.q, maps_.q, at);
    load_panels<Shared::kValuePanels, kRows>(args_, loaded, stage.grad_out, maps_.grad_out, at);
    load_terms(step.rows, loaded);
    if (!has_bias()) return;
    load_panels<Shared::kBiasPanels, kRows>(args_, loaded, stage.bias(), maps_.bias,
                                            TokenAddress::of_bias(args_, work), step.tile.key);
  }

  WARPMAX_DEVICE void load_terms(TileRows tile, ptx::SharedBarrier& loaded) {
    alignas(16) static const ShortTerms<float> kRowsPastTheEnd[kRows]{};
    const int rows = (tile.count + 1) & ~1;
    ShortTerms<float>* target = shared_.terms(step_);
    loaded.load_bytes(target, args_.short_terms_of<float>(tile), rows * sizeof(*target));
    if (rows < kRows)
      loaded.load_bytes(target + rows, kRowsPastTheEnd, (kRows - rows) * sizeof(*target));
  }

  WARPMAX_DEVICE TokenAddress key_address(int part = Shared::part()) const {
    const Work& work = item().work;
    return TokenAddress::of(args_, work.batch, work.key_head, work.keys, first_key(part));
  }

  WARPMAX_DEVICE void prefetch_keys() const {
    if (!ptx::elected()) return;
    prefetch_panels<Shared::kPanels>(args_, maps_.k, key_address());
    prefetch_panels<Shared::kValuePanels>(args_, maps_.v, key_address());
  }

  WARPMAX_DEVICE void load_keys() {
    // Until the slot's last item is finished. Steps older than the stages have been awaited.
    const uint32_t slot_in_use_until = has_second_key_slot() ? last_item_start_ : step_;
    WARPMAX_NO_UNROLL
    for (uint32_t step = step_ - stages() + 1; static_cast<int>(slot_in_use_until - step) > 0;
         ++step)
      shared_.finished.await(step);
    last_item_start_ = step_;
    if (!ptx::elected()) return;
    typename Shared::Keys& keys = shared_.keys(flags_);
    ptx::SharedBarrier& loaded = shared_.keys_loaded.of(flags_ / kOneItem);
    loaded.arrive_expecting(sizeof(keys));
    if constexpr (Shared::kHasPartner) {
      const auto load_half = [&](char* target, TokenAddress at, int half) {
        load_panels<Shared::kPartnerPanels, kKeys>(args_, loaded, target, maps_.k, at,
                                                   half * Shared::kDqColumns);
      };
      load_half(keys.k, key_address(), 0);
      load_half(keys.k + Shared::kPartnerPanels * Shared::kKeyPanelBytes, key_address(), 1);
      load_half(keys.partners(), key_address(partner_block()), Shared::part());
    } else {
      load_panels<Shared::kPanels, kKeys>(args_, loaded, keys.k, maps_.k, key_address());
    }
    load_panels<Shared::kValuePanels, kKeys>(args_, loaded, keys.v, maps_.v, key_address());
  }

  const BackwardArgs& args_;
  const Maps& maps_;
  Shared& shared_;
  uint32_t step_ = 0;
  uint32_t flags_ = 0;  // all but those of the KeyTile
  uint32_t last_item_start_ = 0;
  uint32_t claims_ = 0;
};

}  // namespace warpmax::attention::sm90::backward
