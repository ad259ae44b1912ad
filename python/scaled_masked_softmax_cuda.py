"""Apex's module of this name, on warpmax's kernels. An installed Apex wins until `patch()`."""

from warpmax import raw as _raw

forward = _raw.scaled_masked_softmax_forward
backward = _raw.scaled_masked_softmax_backward


def get_batch_per_block(sq: int, sk: int, b: int, np: int) -> int:
    """Megatron fuses only sizes that this divides. The kernels take every size."""
    return 1
