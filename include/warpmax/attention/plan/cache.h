// A key-value cache. Nobody has checked its lengths or its table, so the kernels do.
#pragma once

#include "warpmax/attention/plan/params.h"

namespace warpmax::attention {

inline constexpr int kPageMultiple = 16;

// A sequence's keys. `start` counts its slots, which run through its pages.
struct CachedKeys : Sequence {
  int32_t added = 0;  // the last so many are this call's
  bool fits = false;  // otherwise there are none
};

// The call's k and v are the cache, with a page where they have a batch, and size[kKey] is the most
// slots of a sequence. The defaults describe a call with no cache.
struct Cache {
  Integers lengths;                     // the slots in use before the call
  Integers left_padding;                // optional: the first so many of those hold no key
  const int32_t* page_table = nullptr;  // null: sequence b has page b
  int64_t table_stride = 0;
  int64_t pages = 0;
  Divisor page_size{kMaxTokens};

  // Optional, and laid out as q is. A ragged batch has one for each query.
  View new_k;
  View new_v;
  int32_t new_keys = 0;  // of each sequence in a dense batch

  WARPMAX_INLINE constexpr explicit operator bool() const { return lengths.data != nullptr; }

  WARPMAX_INLINE CachedKeys keys_of(const Params& params, int64_t batch) const {
    const int32_t added = new_k && params.ragged() ? params.queries_of(batch).length : new_keys;
    const int64_t used = lengths.at(batch);
    const int64_t padding = left_padding.data != nullptr ? left_padding.at(batch) : 0;
    if (padding < 0 || used < padding || used > params.size[kKey] - added) return {};
    return {
        {static_cast<int32_t>(padding), static_cast<int32_t>(used - padding) + added}, added, true};
  }

  WARPMAX_INLINE int32_t page(int32_t batch, uint32_t entry) const {
    return page_table != nullptr ? page_table[batch * table_stride + entry] : batch;
  }

  // From a slot of a sequence to its row in k and v.
  WARPMAX_INLINE RowIndex<int> locate(RowIndex<int> slot) const {
    auto entry = static_cast<uint32_t>(slot.query);
    const auto in_page = static_cast<int>(page_size.take_digit(entry));
    return {page(slot.batch, entry), slot.head, in_page};
  }
};

}  // namespace warpmax::attention
