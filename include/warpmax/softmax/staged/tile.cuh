// A block's tile of rows: moving it between global and shared memory, and reading rows from it.
#pragma once

#include "warpmax/ptx/barrier.cuh"
#include "warpmax/ptx/cluster.cuh"
#include "warpmax/ptx/mma.cuh"
#include "warpmax/softmax/plan/staged_plan.h"
#include "warpmax/softmax/rows/chunk.cuh"

namespace warpmax::softmax {

WARPMAX_DEVICE char* staging_memory() {
  extern __shared__ uint4 staged_vectors[];
  return reinterpret_cast<char*>(staged_vectors);
}

// Some keys of one row of a tile, in elements from the tile's first.
struct StagedKeys {
  int first;
  int stride;
  int count;
};

// One tensor's part of a tile, in shared memory.
template <class T>
class Staged {
  using Acc = Accumulator<T>;
  static constexpr int kWidth = 16 / sizeof(T);

 public:
  explicit WARPMAX_DEVICE Staged(int place) : place_(place) {}

  // kIsHeld: the keys are a whole row. Those that are whole vectors would meet in a few banks if
  // read a key at a time.
  template <bool kIsHeld, Fill kFill = Fill::kZero, int N>
  WARPMAX_DEVICE void read(StagedKeys keys, Acc (&values)[N]) const {
    constexpr Acc kAbsent = kFill == Fill::kZero ? 0 : -INFINITY;
    const T* row = data() + keys.first;
    if (kIsHeld && N % kWidth == 0 && are_vectors(keys)) {
      WARPMAX_UNROLL
      for (int v = 0; v < N / kWidth; ++v) {
        detail::Words<4> words;
        for_each_key(words.word, [&](int w) { words.word[w] = detail::fill_word<T, kFill>(w); });
        if (v * kWidth < keys.count) words = reinterpret_cast<const detail::Words<4>*>(row)[v];
        WARPMAX_UNROLL
        for (int k = 0; k < kWidth; ++k) values[v * kWidth + k] = detail::element<T>(words.word, k);
      }
      return;
    }
    walk<kIsHeld, N>(keys, [&](int k, const T* key) {
      values[k] = k < keys.count ? static_cast<Acc>(*key) : kAbsent;
    });
  }

  template <bool kIsHeld, int N>
  WARPMAX_DEVICE void write(StagedKeys keys, const Acc (&values)[N]) const {
    T* row = data() + keys.first;
    if (kIsHeld && N % kWidth == 0 && are_vectors(keys)) {
      WARPMAX_UNROLL
      for (int v = 0; v < N / kWidth; ++v) {
        Acc vector[kWidth];
        for_each_key(vector, [&](int k) { vector[k] = values[v * kWidth + k]; });
        store(row, Span<kWidth, true, int>{0, v * kWidth, {0, keys.count}}, vector);
      }
      return;
    }
    walk<kIsHeld, N>(keys, [&](int k, T* key) {
      if (k < keys.count) *key = rounded(values, k);
    });
  }

 private:
  WARPMAX_DEVICE T* data() const { return reinterpret_cast<T*>(staging_memory() + place_); }

  // In pairs, as converting one number takes the unit that the exponentials need.
  template <int N>
  static WARPMAX_DEVICE T rounded(const Acc (&values)[N], int k) {
    if constexpr (sizeof(T) == 2) {
      const uint32_t pair = ptx::pack<T>(values[k & ~1], values[smaller(k | 1, N - 1)]);
      return __builtin_bit_cast(T, static_cast<uint16_t>(pair >> (k % 2 * 16)));
    } else {
      return values[k];
    }
  }

  // For held rows each address follows from the last, or the loop over rows would keep all N
  // offsets in registers.
  template <bool kIsHeld, int N, class Step>
  WARPMAX_DEVICE void walk(StagedKeys keys, Step step) const {
    int address = ptx::shared_address(data() + keys.first);
    WARPMAX_UNROLL
    for (int k = 0; k < N; ++k) {
      step(k, static_cast<T*>(__cvta_shared_to_generic(static_cast<uint32_t>(address))));
      address += keys.stride * static_cast<int>(sizeof(T));
      if (kIsHeld) ptx::opaque(address);
    }
  }

  WARPMAX_DEVICE bool are_vectors(StagedKeys keys) const {
    return keys.stride == 1 && (place_ | keys.count * sizeof(T)) % 16 == 0;
  }

  int place_;
};

class Tile {
 public:
  // With a cluster's first keys, or all.
  explicit WARPMAX_DEVICE Tile(const StagedArgs& args) : args_(args) {
    const StagedPlan& plan = args.plan;
    uint32_t number = blockIdx.x / ptx::cluster_blocks();  // too many for cluster_index()
    const int64_t column =
        int64_t{plan.tiles_per_plane.take_digit(number)} * plan.tile_columns.value();
    const int64_t plane = int64_t{number} * plan.tile_planes;
    first_row_ = plane * plan.columns + column;
    origin_ = plane * plan.columns * args.params.size[kKey] + column;
    planes_ = static_cast<int>(smaller<int64_t>(plan.tile_planes, plan.planes - plane));
    columns_ = static_cast<int>(smaller<int64_t>(plan.tile_columns.value(), plan.columns - column));
    keys_ = plan.tile_keys;
  }

  WARPMAX_DEVICE void move_to(int64_t key) {
    origin_ += (key - first_key_) * args_.plan.columns;
    first_key_ = key;
    keys_ = static_cast<int>(smaller<int64_t>(args_.plan.tile_keys, args_.params.size[kKey] - key));
  }

  WARPMAX_DEVICE int rows() const { return planes_ * columns_; }
  WARPMAX_DEVICE int64_t first_row() const { return first_row_; }
  WARPMAX_DEVICE int64_t first_key() const { return first_key_; }

  WARPMAX_DEVICE StagedKeys keys_of(uint32_t row) const {
    const StagedPlan& plan = args_.plan;
    const uint32_t column = plan.tile_columns.take_digit(row);
    return {static_cast<int>(row * (plan.tile_keys * plan.pitch) + column), plan.pitch, keys_};
  }

  template <class T>
  WARPMAX_DEVICE Staged<T> staged(Region region, const View& view) const {
    return Staged<T>(place_of<T>(region, view));
  }

  // Starts the copies, for await_loads(). A vector is read whole if the tensor has all of it.
  template <class T>
  WARPMAX_DEVICE void load(Region region, const View& view) const {
    const char* last =
        view.data + args_.plan.planes * args_.plan.columns * args_.params.size[kKey] * sizeof(T) -
        16;
    for_each_vector<T>(region, view, [&](char* global, char* shared, KeyRange<int> bytes) {
      if (bytes.contains(0, 16) || (global >= view.data && global <= last)) {
        ptx::copy_or_zero(ptx::shared_address(shared), global, true);
      } else {
        copy_part<T>(global, shared, bytes);
      }
    });
  }

  static WARPMAX_DEVICE void await_loads() {
    ptx::await_copies();
    ptx::sync_threads();  // every thread's copies have landed
  }

  template <class T>
  WARPMAX_DEVICE void store_result(const View& view) const {
    ptx::sync_threads();  // every row's results are staged
    for_each_vector<T>(kResult, view, [&](char* global, char* shared, KeyRange<int> bytes) {
      if (bytes.contains(0, 16)) {
        *reinterpret_cast<uint4*>(global) = *reinterpret_cast<const uint4*>(shared);
      } else {
        copy_part<T>(shared, global, bytes);
      }
    });
  }

 private:
  // The first element is as far from a 16-byte boundary as it is in global memory.
  template <class T>
  WARPMAX_DEVICE int place_of(Region region, const View& view) const {
    return args_.plan.region[region] +
           reinterpret_cast<uintptr_t>(view.data + origin_ * sizeof(T)) % 16;
  }

  // Calls move() on this thread's aligned vectors, with those of their bytes that are the tile's.
  template <class T, class Move>
  WARPMAX_DEVICE void for_each_vector(Region region, const View& view, Move move) const {
    const StagedPlan& plan = args_.plan;
    constexpr int kSize = sizeof(T);
    const bool is_one_run = plan.tiles_per_plane.value() == 1;
    const int line_bytes = (is_one_run ? rows() * keys_ : columns_) * kSize;
    const int vectors = (is_one_run ? 1 : keys_) * plan.line_vectors[region].value();
    const int place = place_of<T>(region, view);
    char* origin = ptx::opaque(view.data + origin_ * kSize);

    // Where all are whole and a thread's lie evenly apart, each costs a few instructions.
    uint32_t lines_apart = blockDim.x;
    const bool keeps_column = plan.line_vectors[region].take_digit(lines_apart) == 0 &&
                              plan.pitch == plan.tile_columns.value();
    if ((place | line_bytes) % 16 == 0 && (is_one_run || keeps_column)) {
      uint32_t line = threadIdx.x;
      const int from_line = 16 * plan.line_vectors[region].take_digit(line);
      if (from_line >= line_bytes) return;
      char* global = origin + line * (plan.columns * kSize) + from_line;
      const int64_t step = is_one_run ? 16 * blockDim.x : lines_apart * (plan.columns * kSize);
      const int end = place + (is_one_run ? line_bytes : 16 * vectors);
      for (int at = place + 16 * threadIdx.x; at < end; at += 16 * blockDim.x, global += step)
        move(global, staging_memory() + at, KeyRange<int>{0, 16});
      return;
    }

    for (int number = threadIdx.x; number < vectors; number += blockDim.x) {
      uint32_t line = number;
      const int vector = plan.line_vectors[region].take_digit(line);
      const int line_place = place + line * plan.pitch * kSize;
      const int from_line = 16 * vector - (line_place & 15);
      if (from_line >= line_bytes) continue;
      move(origin + line * (plan.columns * kSize) + from_line,
           staging_memory() + line_place + from_line,
           KeyRange<int>{-from_line, line_bytes - from_line});
    }
  }

  template <class T>
  static WARPMAX_DEVICE void copy_part(const char* source, char* target, KeyRange<int> bytes) {
    WARPMAX_UNROLL
    for (int at = 0; at < 16; at += sizeof(T)) {
      if (bytes.contains(at))
        *reinterpret_cast<T*>(target + at) = *reinterpret_cast<const T*>(source + at);
    }
  }

  const StagedArgs& args_;
  int64_t first_row_;
  int64_t first_key_ = 0;
  int64_t origin_;  // of the tile's first element
  int planes_;
  int keys_;
  int columns_;
};

}  // namespace warpmax::softmax
