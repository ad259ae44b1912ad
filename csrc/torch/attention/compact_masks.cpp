#include "attention/compact_masks.h"

#include "checks.h"
#include "warpmax/attention/plan/compact_masks.h"

namespace warpmax::ops {
namespace {

void check_ranges(const Tensor& ranges, at::Device device, c10::SymIntArrayRef rows) {
  const at::ScalarType type = ranges.scalar_type();
  TORCH_CHECK_TYPE(type == at::kInt || type == at::kLong, "ranges got ", name_of(type),
                   "; it takes torch.int32 or torch.int64");
  check_device(ranges, "ranges", device);
  const c10::SymIntArrayRef shape = ranges.sym_sizes();
  TORCH_CHECK_VALUE(shape.size() == rows.size() + 2 && known_equal(shape.back(), 2) &&
                        broadcasts(shape.slice(0, rows.size()), rows),
                    "ranges got shape ", shape, "; it takes ",
                    rows.size() == 2 ? "[H, total_q, n, 2]" : "[B, H, Sq, n, 2]",
                    ", where each size before n is 1 or that of ", rows);
  const c10::SymInt& runs = shape[rows.size()];
  TORCH_CHECK_VALUE(TORCH_GUARD_OR_TRUE(runs.sym_ge(1).sym_and(runs.sym_le(attention::kMaxRuns))),
                    "ranges got ", runs, " runs for each query; it takes 1 to ",
                    attention::kMaxRuns);
}

// Of a side of the scores.
c10::SymInt count_blocks(const c10::SymInt& tokens, const c10::IValue& block_side) {
  const c10::SymInt side = block_side.toSymInt();
  TORCH_CHECK_VALUE(TORCH_GUARD_OR_TRUE(side.sym_gt(0)) &&
                        TORCH_GUARD_OR_TRUE((side % attention::kBlockUnit).sym_eq(0)),
                    "block_size got the side ", side, "; each is a positive multiple of ",
                    attention::kBlockUnit);
  const c10::SymInt bounded = side.min(attention::kLargestBlockSide);
  return (tokens + bounded - 1) / bounded;
}

void check_hide_blocks(const Values& arguments, const ScoresLike& scores) {
  const Tensor hide_blocks = arguments.tensor("hide_blocks");
  const at::ScalarType type = hide_blocks.scalar_type();
  TORCH_CHECK_TYPE(type == at::kBool || type == at::kByte, "hide_blocks got ", name_of(type),
                   "; it takes torch.bool or torch.uint8, with True = hidden");
  check_device(hide_blocks, "hide_blocks", scores.device);
  TORCH_CHECK_VALUE(arguments.has("block_rows") && arguments.has("block_keys"),
                    "hide_blocks got no block_size; it takes one, as (rows, keys)");
  const c10::SymDimVector blocks{scores.shape[kBatch], scores.shape[kHead],
                                 count_blocks(scores.shape[kQuery], arguments["block_rows"]),
                                 count_blocks(scores.shape[kKey], arguments["block_keys"])};
  TORCH_CHECK_VALUE(broadcasts(hide_blocks.sym_sizes(), blocks), "hide_blocks got shape ",
                    hide_blocks.sym_sizes(), "; it must broadcast to the blocks' shape ",
                    c10::SymIntArrayRef(blocks));
}

}  // namespace

void check_compact_masks(const Values& arguments, const ScoresLike& scores,
                         c10::SymIntArrayRef rows) {
  if (arguments.has("ranges")) check_ranges(arguments.tensor("ranges"), scores.device, rows);
  if (arguments.has("hide_blocks")) return check_hide_blocks(arguments, scores);
  TORCH_CHECK_VALUE(!arguments.has("block_rows") && !arguments.has("block_keys"),
                    "block_size is given without hide_blocks, whose blocks it measures");
}

}  // namespace warpmax::ops
