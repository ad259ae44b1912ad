// Tensors as the torch-free layers see them: a pointer and four strides.
#pragma once

#include <cstdint>

#include "warpmax/core/portability.h"

namespace warpmax {

enum Axis : uint8_t { kBatch, kHead, kQuery, kKey };
inline constexpr int kAxes = 4;

template <class Index>
struct RowIndex {
  Index batch;
  Index head;
  Index query;
};

struct Strides {
  int64_t along[kAxes] = {};

  template <class Index>
  WARPMAX_INLINE constexpr int64_t offset(RowIndex<Index> row) const {
    return row.batch * along[kBatch] + row.head * along[kHead] + row.query * along[kQuery];
  }
};

// A tensor seen as [batch, head, query, key]. Strides are in bytes, and 0 where it is broadcast.
struct View {
  char* data = nullptr;  // null: absent
  Strides strides;

  WARPMAX_INLINE constexpr explicit operator bool() const { return data != nullptr; }

  template <class T = char, class Index>
  WARPMAX_INLINE T* row(RowIndex<Index> index) const {
    return reinterpret_cast<T*>(data + strides.offset(index));
  }

  // Whether each row is a run of adjacent elements that starts on a 16-byte boundary.
  bool has_vector_rows(int element_bytes) const {
    const int64_t* along = strides.along;
    const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(data));
    return along[kKey] == element_bytes &&
           (address | along[kBatch] | along[kHead] | along[kQuery]) % 16 == 0;
  }
};

}  // namespace warpmax
