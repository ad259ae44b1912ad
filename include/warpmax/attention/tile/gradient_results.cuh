// Where a warp's gradients go. Every key tile adds to dQ, so that is accumulated in fp32, and
// converted at the end.
#pragma once

#include "warpmax/attention/schedule/query_steps.cuh"
#include "warpmax/attention/tile/results.cuh"
#include "warpmax/ptx/atomic.cuh"

namespace warpmax::attention {

// A lane's share of 16 rows of dQ's accumulator, from some column on, in the order that the lanes
// hold them.
class DqRows {
 public:
  // `tile` has rows of `size`.
  WARPMAX_DEVICE DqRows(float* tile, int size, int first_row, int column,
                        int lane = fresh_lane_index())
      : sums_(tile + (first_row * size + column * kWarpRows + lane * (ptx::kAddsVectors ? 4 : 1))) {
  }

  template <int kColumns>
  WARPMAX_DEVICE void write(const Fragment<float, kColumns>& values) const {
    WARPMAX_UNROLL
    for (int e = 0; e < values.kSize; e += 4)
      *reinterpret_cast<float4*>(at(e)) = {values[e], values[e + 1], values[e + 2], values[e + 3]};
  }

  template <int kColumns>
  WARPMAX_DEVICE void add(const Fragment<float, kColumns>& values) const {
    WARPMAX_UNROLL
    for (int e = 0; e < values.kSize; e += 4) {
      if constexpr (ptx::kAddsVectors) {
        ptx::add_to(at(e), values[e], values[e + 1], values[e + 2], values[e + 3]);
      } else {
        WARPMAX_UNROLL
        for (int i = 0; i < 4; ++i) ptx::add_to(at(e + i), values[e + i]);
      }
    }
  }

  // kInShared is for sm_90 on.
  template <int kColumns, bool kInShared = false>
  WARPMAX_DEVICE Fragment<float, kColumns> read() const {
    Fragment<float, kColumns> values;
    WARPMAX_UNROLL
    for (int e = 0; e < values.kSize; e += 4) {
      if constexpr (ptx::kAddsVectors) {
        const auto* source = reinterpret_cast<const float4*>(at(e));
        const float4 four = kInShared ? *source : __ldcg(source);
        memcpy(&values[e], &four, sizeof(four));
      } else {
        WARPMAX_UNROLL
        for (int i = 0; i < 4; ++i) values[e + i] = __ldcg(at(e + i));
      }
    }
    return values;
  }

 private:
  WARPMAX_DEVICE float* at(int element) const {
    if (!ptx::kAddsVectors) return sums_ + element * kLanes;
    return static_cast<float*>(__builtin_assume_aligned(sums_, 16)) + element / 4 * 4 * kLanes +
           element % 4;
  }

  float* sums_;
};

// The same for the rows, fewer than 16, with which a sequence ends. They lie row by row, so that a
// short sequence takes no more memory than its own rows. So do all rows of an accumulator in fp64.
template <class Sum>
class PlainDqRows {
 public:
  // `tile` has `rows`.
  WARPMAX_DEVICE PlainDqRows(Sum* tile, int size, int first_row, int column, int rows,
                             int lane = fresh_lane_index())
      : sums_(tile + ((first_row + lane_row(lane, 0)) * size + column + lane_column(lane))),
        size_(size),
        rows_(rows - first_row - lane_row(lane, 0)) {}

  template <int kColumns>
  WARPMAX_DEVICE void write(const Fragment<float, kColumns>& values) const {
    for_each_pair<kColumns>([&](int e, Pair* pair) { *pair = {values[e], values[e + 1]}; });
  }

  template <int kColumns>
  WARPMAX_DEVICE void add(const Fragment<float, kColumns>& values) const {
    for_each_pair<kColumns>(
        [&](int e, Pair* pair) { ptx::add_to(&pair->x, values[e], values[e + 1]); });
  }

  template <int kColumns>
  WARPMAX_DEVICE Fragment<float, kColumns> read() const {
    Fragment<float, kColumns> values{};
    for_each_pair<kColumns>([&](int e, Pair* pair) {
      const Pair two = __ldcg(pair);
      values[e] = static_cast<float>(two.x);
      values[e + 1] = static_cast<float>(two.y);
    });
    return values;
  }

 private:
  using Pair = std::conditional_t<sizeof(Sum) == 4, float2, double2>;

  template <int kColumns, class Visit>
  WARPMAX_DEVICE void for_each_pair(Visit visit) const {
    WARPMAX_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (lane_row(0, r) >= rows_) continue;
      WARPMAX_UNROLL
      for (int e = 2 * r; e < kColumns / 2; e += 4)
        visit(e, reinterpret_cast<Pair*>(sums_ + lane_row(0, r) * size_ + column_of(e)));
    }
  }

  Sum* sums_;
  int size_;
  int rows_;
};

// Calls use(rows) with whichever of the two has a tile's 16 rows from `first_row` on.
template <class T, class Use>
WARPMAX_DEVICE auto with_dq_rows(const BackwardArgs& args, TileRows rows, int size, int first_row,
                                 int column, Use use) {
  const TileRows own{rows.first + first_row, rows.count - first_row};
  if constexpr (sizeof(T) == 4) {
    if (args.has_fp64_dq)
      return use(PlainDqRows(reinterpret_cast<double*>(args.dq_of(own, 2 * size)), size, 0, column,
                             own.count));
  }
  float* sums = args.dq_of(own, size);
  if (own.count >= kWarpRows) return use(DqRows(sums, size, 0, column));
  return use(PlainDqRows(sums, size, 0, column, own.count));
}

// In deterministic mode, the warps that share a part of dQ add to it in the order of their keys.
class DqOrder {
 public:
  WARPMAX_DEVICE DqOrder(const BackwardArgs& args, const QueryStep& step, uint32_t tile_keys)
      : slot_(args.orders_dq || args.first_stores_dq ? args.slot(step.work) : 0),
        after_(step.predecessor),
        own_(step.tile.key / tile_keys + 1) {}

  WARPMAX_DEVICE uint32_t slot() const { return slot_; }
  WARPMAX_DEVICE bool is_first() const { return after_ == 0; }

  // `part` is the part of the tile that the calling warp adds to. The wait ends: it is for an
  // item with a lower number, and running blocks take the numbers from a counter.
  WARPMAX_DEVICE void await(const BackwardArgs& args, int part) const {
    if (args.orders_dq && after_ != 0) ptx::await_value(args.dq_flags_of(slot_) + part, after_);
  }

  WARPMAX_DEVICE void pass(const BackwardArgs& args, int part) const {
    if (!args.orders_dq) return;
    __syncwarp();  // every lane has added
    if (fresh_lane_index() == 0) ptx::publish_value(args.dq_flags_of(slot_) + part, own_);
  }

 private:
  uint32_t slot_;
  int after_;
  int own_;
};

// Where an item's dK and dV go: to the results, or if it is a split to its partial sums.
struct DkvRows {
  RowIndex<int> first;
  int count;  // may be more than a tile
  bool is_partial;

  static WARPMAX_DEVICE DkvRows of(const BackwardArgs& args, const Work& work, int key) {
    DkvRows rows{work.key_token(key), work.keys.length - key, work.split != kNotSplit};
    if (rows.is_partial) rows.first.batch = args.partial_batch(work.split, work.batch);
    return rows;
  }

  WARPMAX_DEVICE DkvRows from(int key) const {
    return {{first.batch, first.head, first.query + key}, count - key, is_partial};
  }

  WARPMAX_DEVICE char* row(const BackwardArgs& args, bool of_keys, int key) const {
    const View& whole = of_keys ? args.grad.k : args.grad.v;
    const View& partial = of_keys ? args.partial_dk : args.partial_dv;
    return (is_partial ? partial : whole).row(from(key).first);
  }
};

// dK or dV of 16 keys, from `column` on.
template <class T, int kColumns>
WARPMAX_DEVICE void store_dkv(const BackwardArgs& args, bool of_keys, const DkvRows& rows,
                              int column, const Fragment<float, kColumns>& sums) {
  const int columns = (of_keys ? args.head_size : args.value_size) - column;
  const auto target = [&]<class Element>(const View& view, int key) {
    return key < rows.count ? view.row<Element>(rows.from(key).first) + column : nullptr;
  };
  if (rows.is_partial) {
    const View& view = of_keys ? args.partial_dk : args.partial_dv;
    return store_unrounded(sums, columns,
                           [&](int key) { return target.template operator()<float>(view, key); });
  }
  const View& view = of_keys ? args.grad.k : args.grad.v;
  const float factor = args.dkv_scale(of_keys);
  store_fragment<T>(sums, {{factor, factor}}, columns,
                    [&](int key) { return target.template operator()<T>(view, key); });
}

}  // namespace warpmax::attention
