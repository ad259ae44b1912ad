// What comes before attention over a cache: a sequence either fits and gets its new keys, or is
// refused and gets NaN results.
#pragma once

#include "warpmax/attention/schedule/chunks.h"

namespace warpmax::attention {

// One of `workers` that take a sequence's entries or rows in turn.
struct Share {
  int64_t worker = 0;
  int64_t workers = 1;
};

class CacheUpdate {
 public:
  static constexpr uint8_t kNanByte = 0xFF;  // a number made of these is NaN in all four types

  WARPMAX_INLINE CacheUpdate(const ChunkedArgs& args, int batch)
      : args_(args),
        batch_(batch),
        queries_(args.Params::queries_of(batch)),
        keys_(args.cache.keys_of(args, batch)) {}

  WARPMAX_INLINE int64_t new_rows() const { return keys_.added * args_.key_heads; }

  // Only pages that are read or written count. Those behind a window may have been given away.
  WARPMAX_INLINE bool fits(Share share) const {
    const Cache& cache = args_.cache;
    if (has_queries_past_the_bound()) return false;
    const int first = smaller(keys_in_use(args_, queries_, keys_).begin, first_new_key());
    if (first == keys_.length) return keys_.fits;
    const int64_t last_entry = cache.page_size.quotient(keys_.start + keys_.length - 1);
    bool in_range = true;
    for (int64_t entry = cache.page_size.quotient(keys_.start + first) + share.worker;
         entry <= last_entry; entry += share.workers) {
      const int32_t page = cache.page(batch_, entry);
      in_range &= page >= 0 && page < cache.pages;
    }
    return in_range;
  }

  // Calls copy(target, source, bytes) for the new keys and values.
  template <class Copy>
  WARPMAX_INLINE void append(Share share, Copy copy) const {
    const int bytes = size_of(args_.type);
    for (int64_t row = share.worker; row < new_rows(); row += share.workers) {
      const auto head = static_cast<int>(row % args_.key_heads);
      const auto token = static_cast<int>(row / args_.key_heads);
      const RowIndex<int> source{batch_, head, queries_.start + token};
      const RowIndex<int> target =
          args_.cache.locate({batch_, head, keys_.start + first_new_key() + token});
      copy(args_.k.row(target), args_.cache.new_k.row(source), args_.head_size * bytes);
      copy(args_.v.row(target), args_.cache.new_v.row(source), args_.value_size * bytes);
    }
  }

  // Calls fill(target, bytes) for the results.
  template <class Fill>
  WARPMAX_INLINE void refuse(Share share, Fill fill) const {
    const int bytes = size_of(args_.type);
    const int64_t heads = args_.size[kHead];
    for (int64_t row = share.worker; row < queries_.length * heads; row += share.workers) {
      const RowIndex<int64_t> token{batch_, row % heads, queries_.start + row / heads};
      fill(args_.out.row(token), args_.value_size * bytes);
      if (args_.lse) fill(args_.lse.row(token), larger(bytes, 4));
    }
  }

 private:
  // Leaving those out would move the diagonal, and leave slots unwritten that the caller counts.
  WARPMAX_INLINE bool has_queries_past_the_bound() const {
    return args_.ragged() &&
           args_.packed_queries.sequence(batch_, kMaxTokens).length > queries_.length;
  }

  WARPMAX_INLINE int first_new_key() const { return keys_.length - keys_.added; }

  const ChunkedArgs& args_;
  int batch_;
  Sequence queries_;
  CachedKeys keys_;
};

}  // namespace warpmax::attention
