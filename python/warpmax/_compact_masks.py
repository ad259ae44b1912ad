"""From `ranges` and `hide_blocks` to parts of a matrix, and from those to `ranges`."""

from collections.abc import Callable

import torch
from torch import Tensor

MOST_RUNS = 8
# That are looked at together. Each takes some bytes, and a mask function's own temporaries.
_MOST_POSITIONS = 2**24


def find_runs(
    shown: Callable[[range], Tensor], shape: tuple[int, int, int, int]
) -> tuple[Tensor, int]:
    """The ranges of a mask of that shape, and the most runs in a row; they hold only 8 of those.

    `shown(queries)` gives some of its rows, with True = visible. It waits for the device once.
    """
    batch, heads, queries, keys = shape
    step = max(_MOST_POSITIONS // (batch * heads * keys), 1)
    for first in range(0, queries, step):
        rows = shown(range(first, min(first + step, queries)))
        if first == 0:
            # Made in advance, since small tensors between the large ones would pin their memory.
            ends = rows.new_empty((batch, heads, queries, 2 * MOST_RUNS), dtype=torch.int32)
            most = ends.new_zeros(())
            numbers = torch.arange(1, 2 * MOST_RUNS + 1, dtype=torch.int32, device=rows.device)
        padded = torch.nn.functional.pad(rows.bool(), (1, 1))
        changes = (padded[..., 1:] != padded[..., :-1]).cumsum(-1, dtype=torch.int32).contiguous()
        wanted = numbers.expand(*changes.shape[:-1], -1).contiguous()
        ends[:, :, first : first + step] = torch.searchsorted(changes, wanted).clamp(max=keys)
        torch.maximum(most, changes[..., -1].max(), out=most)
    runs = int(most) // 2
    return ends.unflatten(-1, (-1, 2))[..., : max(runs, 1), :].contiguous(), runs


def within(ranges: Tensor | None, run: Tensor) -> Tensor:
    """What `ranges` have in common with `run`, which has one for each query."""
    return run if ranges is None else ranges.maximum(run[..., :1]).minimum(run[..., 1:])


def outside_ranges(ranges: Tensor, first_key: int, end_key: int) -> Tensor:
    """From `[..., n, 2]` to `[..., end_key - first_key]`."""
    keys = torch.arange(first_key, end_key, device=ranges.device)
    return ((keys < ranges[..., :1]) | (keys >= ranges[..., 1:])).all(-2)


def in_hidden_blocks(
    hide_blocks: Tensor, block_size: tuple[int, int], queries: range, keys: range
) -> Tensor:
    """A dimension that is broadcast stays so."""
    hidden = torch.atleast_2d(hide_blocks)
    for dim, side, tokens in zip((-2, -1), block_size, (queries, keys), strict=True):
        if hidden.shape[dim] != 1:
            blocks = torch.arange(tokens.start, tokens.stop, device=hidden.device) // side
            hidden = hidden.index_select(dim, blocks)
    return hidden.bool()
