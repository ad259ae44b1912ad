// What the masks show a tile on the CPU.
#pragma once

#include <algorithm>
#include <span>

#include "cpu/attention/kernels.h"

namespace warpmax::attention::cpu_backend {
inline namespace CPU_CAPABILITY {

class TileMasks {
 public:
  TileMasks(const KernelArgs& args, const Work& work, int rows)
      : args_(args), work_(work), rows_(rows) {}

  // From the first key that the band and the ranges show some row to the last.
  KeyRange<int> span() const {
    const KeyRange<int> keys = work_.seen_by_any();
    if (!args_.ranges) return keys;
    Hull hull;
    for (int row = 0; row < rows_; ++row) {
      for (const KeyRange<int> run : runs_of(row)) hull.add(within(run, keys));
    }
    return hull.keys;
  }

  // Whether one of the masks hides these keys from every row.
  bool hide_all(KeyRange<int> keys) const {
    const auto blocks_hide = [&](int row) {
      for (int key = keys.begin; key < keys.end; key += kBlockUnit) {
        if (!args_.hide_blocks.hides(index(row), key)) return false;
      }
      return true;
    };
    const auto ranges_hide = [&](int row) {
      return std::ranges::none_of(runs_of(row), [&](KeyRange<int> run) {
        const auto [begin, end] = within(run, keys);
        return begin < end;
      });
    };
    const auto matrix_hides = [&](int row) {
      const char* hide = args_.hide.row(index(row));
      for (int key = keys.begin; key < keys.end; ++key) {
        if (hide[key * args_.hide.strides.along[kKey]] == 0) return false;
      }
      return true;
    };
    return (args_.ranges && in_every_row(args_.ranges.view, ranges_hide)) ||
           (args_.hide_blocks && in_every_row(args_.hide_blocks.view, blocks_hide)) ||
           (args_.hide && in_every_row(args_.hide, matrix_hides));
  }

  // Writes -inf where a compact mask hides a product, and every rule keeps that. `products` are a
  // row's with `keys`, which start at a multiple of kBlockUnit.
  template <class Acc>
  void hide_products(int row, KeyRange<int> keys, Acc* products) const {
    const auto hide = [&](int begin, int end) {
      std::fill(products + (begin - keys.begin), products + (end - keys.begin), Acc(-INFINITY));
    };
    for (int key = keys.begin; args_.hide_blocks && key < keys.end; key += kBlockUnit) {
      if (args_.hide_blocks.hides(index(row), key)) hide(key, smaller(key + kBlockUnit, keys.end));
    }
    // Each round passes the run that starts first among those that reach beyond `key`.
    for (int key = keys.begin; args_.ranges && key < keys.end;) {
      KeyRange<int> next{keys.end, keys.end};
      for (const KeyRange<int> run : runs_of(row)) {
        const KeyRange<int> rest = within(run, {key, keys.end});
        if (rest.begin < rest.end && rest.begin < next.begin) next = rest;
      }
      hide(key, next.begin);
      key = next.end;
    }
  }

 private:
  RowIndex<int> index(int row) const { return work_.row(args_, row).index; }

  std::span<const KeyRange<int>> runs_of(int row) const {
    return {args_.ranges.of(work_.token(index(row))), static_cast<size_t>(args_.ranges.runs)};
  }

  // Heads are packed only where they share the masks.
  template <class Holds>
  bool in_every_row(const View& mask, Holds holds) const {
    for (int row = 0; row < (mask.strides.along[kQuery] == 0 ? 1 : rows_); ++row) {
      if (!holds(row)) return false;
    }
    return true;
  }

  const KernelArgs& args_;
  const Work& work_;
  int rows_;
};

}  // namespace CPU_CAPABILITY
}  // namespace warpmax::attention::cpu_backend
