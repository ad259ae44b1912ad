// The plan for rows that vectors do not suit: very short ones, and those along another dimension
// than the last. A block stages a tile of them in shared memory, where any layout can be read.
//
// Such tensors are contiguous as [planes, keys, columns]. A row is one column of one plane, so
// short rows have one column. A tile is some columns and keys of one plane, or several whole
// planes.
#pragma once

#include <bit>

#include "warpmax/softmax/plan/plan.h"

namespace warpmax::softmax {

// 0 if the view is not laid out that way.
constexpr int64_t columns_of(const Params& params, const View& view, DType type) {
  const int64_t columns = view.strides.along[kKey] / size_of(type);
  int64_t rows = 1;
  for (const Axis axis : {kQuery, kHead, kBatch}) {
    if (params.size[axis] == 1) continue;
    const bool in_plane = rows < columns;
    if (view.strides.along[axis] != rows * (in_plane ? 1 : params.size[kKey]) * size_of(type))
      return 0;
    rows *= params.size[axis];
    if (in_plane && columns % rows != 0) return 0;
  }
  return rows >= columns ? columns : 0;
}

struct Operand {
  View view;  // absent: there is none
  DType type;

  uintptr_t phase() const { return reinterpret_cast<uintptr_t>(view.data) % 16; }
};

// What a tile holds: x or y, then grad_y going backward, then the result.
enum Region : uint8_t { kSaved, kGrad, kResult };
using Operands = std::array<Operand, 3>;

constexpr Operands operands_of(const Params& params, Pass pass) {
  const Operand y{params.y, params.y_type};
  if (pass == Pass::kForward) return {{{params.x, params.x_type}, {}, y}};
  return {{y, {params.grad_y, params.y_type}, {params.grad_x, params.x_type}}};
}

// A thread holds a whole row of up to one of these lengths in registers.
inline constexpr std::array kHeldKeys{1, 2, 4, 8, 12, 16, 20, 24, 32};

// Going backward a key takes two registers, and the longest rows are faster read twice.
constexpr int most_held_keys(Pass pass) { return pass == Pass::kForward ? kHeldKeys.back() : 24; }

// ptxas takes what it is given, and would keep every key's address.
WARPMAX_INLINE constexpr int held_registers(Pass pass, int keys) {
  return (pass == Pass::kForward ? keys : 2 * keys) / 8 * 8 + 40;
}

constexpr bool is_short_and_plain(const Params& params, Pass pass) {
  return params.size[kKey] <= kHeldKeys.back() && params.x_type != DType::kFloat64 &&
         (params.has_plain_scores() || pass != Pass::kForward);
}

// The columns of a call that the staged kernels serve, and 0 for any other.
inline int64_t staged_columns(const Params& params, Pass pass) {
  if (pass == Pass::kBackwardFromX || params.band.bounded || params.dropout.seed != nullptr ||
      params.sink || params.stats || params.row_dot || params.active().position_term) {
    return 0;
  }
  const Operands operands = operands_of(params, pass);
  const int64_t columns = columns_of(params, operands[kResult].view, operands[kResult].type);
  for (const auto& [view, type] : operands) {
    if (view && columns_of(params, view, type) != columns) return 0;
  }
  if (columns != 1) return columns;
  // The row kernels give a row four lanes at least, and in fp64 a block.
  constexpr int kMostKeysWithOptions = 8;
  const bool is_fp64 = params.x_type == DType::kFloat64;
  if (params.size[kKey] <= (is_fp64 ? kHeldKeys.back() : kMostKeysWithOptions)) return 1;
  // From four whole vectors on, the row kernels are as fast.
  const int64_t row_bytes = params.size[kKey] * size_of(params.y_type);
  const bool suits_vectors =
      row_bytes >= 64 && row_bytes % 16 == 0 && params.x_type == params.y_type;
  return is_short_and_plain(params, pass) && !suits_vectors ? 1 : 0;
}

inline constexpr int kSharedRowThreads = 128;

struct TileShape {
  int64_t planes;
  int64_t keys;
  int64_t columns;
};

struct StagedPlan {
  int64_t planes = 0;
  int64_t columns = 0;

  int tile_planes = 0;
  int tile_keys = 0;
  Divisor tile_columns;
  Divisor tiles_per_plane;  // side by side; with one, a tile is a single run of memory
  int pitch = 0;            // elements from one key to the next in shared memory
  Divisor line_vectors[3];  // by region: the 16-byte vectors that one key's columns may touch

  int held_keys = 0;    // 0: a row is shared by threads, or too long for registers
  int row_threads = 0;  // if so, thread t works on row t % row_threads of the tile
  int block_threads = 0;
  int cluster_blocks = 1;  // each takes every so-manyth run of tile_keys

  int region[3] = {};  // places in shared memory
  int partials = 0;
  int shared_bytes = 0;

  constexpr int64_t blocks() const {
    return ceil_div(planes, tile_planes) * tiles_per_plane.value() * cluster_blocks;
  }
};

struct StagedArgs {
  Params params;
  StagedPlan plan;
};

class StagedPlanner {
 public:
  StagedPlanner(const Params& params, Pass pass, int64_t columns)
      : params_(params), pass_(pass), operands_(operands_of(params, pass)), columns_(columns) {}

  StagedPlan plan(int max_cluster_blocks) const {
    StagedPlan plan{.planes = params_.rows() / columns_, .columns = columns_};
    const TileShape tile =
        is_short_and_plain(params_, pass_) && params_.size[kKey] <= most_held_keys(pass_)
            ? for_held_rows(plan)
            : for_shared_rows(plan, max_cluster_blocks);
    plan.tile_planes = static_cast<int>(tile.planes);
    plan.tile_keys = static_cast<int>(tile.keys);
    plan.tile_columns = Divisor(tile.columns);
    plan.tiles_per_plane = Divisor(ceil_div(columns_, tile.columns));
    plan.pitch = static_cast<int>(pitch(tile.columns));
    lay_out_shared_memory(plan);
    return plan;
  }

 private:
  static constexpr int kHeldRowThreads = 64;
  static constexpr int64_t kHeldTileBytes = 8 << 10;
  static constexpr int64_t kTilesToFillGpu = 1024;
  static constexpr int64_t kSharedTileBytes = 36 << 10;  // with the partials, below 48 KB
  static constexpr int64_t kLineBytes = 128;

  static constexpr int64_t power_of_two_within(int64_t value) {
    return static_cast<int64_t>(std::bit_floor<uint64_t>(value));
  }

  // The result takes the first input's place, if it would lie there element for element.
  bool has_own_region(int region) const {
    const Operand &own = operands_[region], &first = operands_[kSaved];
    return own.view &&
           (region != kResult || own.type != first.type || own.phase() != first.phase());
  }

  int64_t bytes_per_score() const {
    int64_t bytes = 0;
    for (const int region : {kSaved, kGrad, kResult})
      bytes += has_own_region(region) ? size_of(operands_[region].type) : 0;
    return bytes;
  }

  bool has_aligned_lines() const {
    bool aligned = columns_ * size_of(params_.x_type) % 16 == 0;
    for (const Operand& operand : operands_) aligned &= operand.phase() == 0;
    return aligned;
  }

  // A line lies in shared memory as it does in its vectors. Unaligned ones need room at both ends.
  int64_t pitch(int64_t tile_columns) const {
    return tile_columns == columns_ || has_aligned_lines() ? tile_columns
                                                           : tile_columns + 16 + columns_ % 8;
  }

  TileShape for_held_rows(StagedPlan& plan) const {
    const int64_t keys = params_.size[kKey];
    for (const int held : kHeldKeys) {
      if (plan.held_keys < keys) plan.held_keys = held;
    }
    // Wide planes get larger tiles, for longer runs of memory. A second pair of warps pays there,
    // and where a tile has thousands of rows.
    const bool is_wide = columns_ >= 2 * kHeldRowThreads;
    const bool doubles = keys <= 2 || (is_wide && pass_ == Pass::kForward);
    plan.block_threads = doubles ? 2 * kHeldRowThreads : kHeldRowThreads;
    const int64_t bytes = is_wide ? 3 * kHeldTileBytes : kHeldTileBytes;
    const int64_t most =
        smaller(bytes / (keys * bytes_per_score()), params_.rows() / kTilesToFillGpu);
    const int64_t rows = larger<int64_t>(most / plan.block_threads, 1) * plan.block_threads;
    if (columns_ > rows) return {1, keys, power_of_two_within(rows)};
    return {rows / columns_, keys, columns_};
  }

  TileShape for_shared_rows(StagedPlan& plan, int max_cluster_blocks) const {
    const int64_t keys = params_.size[kKey];
    plan.block_threads = kSharedRowThreads;
    const int64_t scores = kSharedTileBytes / bytes_per_score();
    const int64_t whole_rows = smaller<int64_t>(scores / keys, plan.block_threads);
    // Narrow lines leave room for more keys, but would mostly be padding if they were unaligned.
    const int size = size_of(params_.x_type);
    const bool may_be_narrow = has_aligned_lines() && columns_ * size > kLineBytes;
    const int64_t fewest_rows = (may_be_narrow ? kLineBytes / 2 : kLineBytes) / size;
    int64_t rows = larger(power_of_two_within(whole_rows), fewest_rows);
    if (rows > fewest_rows && rows < columns_ && pitch(rows) * keys > scores) rows /= 2;

    TileShape tile{1, keys, smaller(rows, columns_)};
    if (rows >= columns_)
      tile.planes = clamped<int64_t>(smaller(rows, whole_rows) / columns_, 1, plan.planes);
    plan.row_threads = 1 << ceil_log2(tile.planes * tile.columns);
    const int64_t most_keys = scores / pitch(tile.columns);
    plan.cluster_blocks =
        static_cast<int>(smaller<int64_t>(ceil_div(keys, most_keys), max_cluster_blocks));
    const int64_t tiles = ceil_div(keys, most_keys * plan.cluster_blocks) * plan.cluster_blocks;
    tile.keys = ceil_div(keys, tiles);
    return tile;
  }

  void lay_out_shared_memory(StagedPlan& plan) const {
    const int64_t tile_columns = plan.tile_columns.value();
    int64_t bytes = 0;
    for (const int region : {kSaved, kGrad, kResult}) {
      const int size = size_of(operands_[region].type);
      const int64_t vectors =
          ceil_div(int64_t{plan.tile_planes} * plan.tile_keys * plan.pitch * size, 16) + 1;
      plan.line_vectors[region] =
          Divisor(tile_columns == columns_
                      ? vectors
                      : tile_columns * size / 16 + (plan.pitch != tile_columns ? 1 : 0));
      if (!has_own_region(region)) continue;
      plan.region[region] = static_cast<int>(bytes);
      bytes += vectors * 16;
    }
    plan.partials = static_cast<int>(bytes);
    if (plan.held_keys == 0) {
      const int partial_bytes =
          (pass_ == Pass::kForward ? 2 : 1) * larger(size_of(params_.x_type), 4);
      const int from_blocks = plan.cluster_blocks > 1 ? plan.cluster_blocks * plan.row_threads : 0;
      bytes += int64_t{plan.block_threads + from_blocks} * partial_bytes;
    }
    plan.shared_bytes = static_cast<int>(bytes);
  }

  const Params& params_;
  Pass pass_;
  Operands operands_;
  int64_t columns_;
};

}  // namespace warpmax::softmax
