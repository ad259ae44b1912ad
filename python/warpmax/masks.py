"""Makes `ranges` for `warpmax.attention`: int32 `[B, H, Sq, n, 2]`."""

from collections.abc import Callable

import torch
from torch import Tensor

from . import _arguments
from ._compact_masks import MOST_RUNS, find_runs

__all__ = ["documents", "from_function", "prefix"]


def documents(ids: Tensor) -> Tensor:
    """Each run of equal ids sees itself. Add `causal=True` to the call for causal documents.

    Args:
        ids: `[B, S]` integers. An id that comes again after another starts a new document.

    Returns:
        `[B, 1, S, 1, 2]`, on the device of `ids`.

    Example:
        >>> warpmax.masks.documents(torch.tensor([[7, 7, 3]]))[0, 0, :, 0].tolist()
        [[0, 2], [0, 2], [2, 3]]
    """
    _check_integers(ids, "ids", ["B", "S"])
    numbers = (ids != ids.roll(1, 1)).cumsum(1).contiguous()
    ends = [torch.searchsorted(numbers, numbers, right=right) for right in (False, True)]
    return torch.stack(ends, -1).int()[:, None, :, None]


def prefix(lengths: Tensor, tokens: int) -> Tensor:
    """Causal, with a prefix that every token sees. Leave `causal` False in the call.

    Args:
        lengths: `[B]` integers: how many tokens each sequence's prefix has.
        tokens: The length of the sequences.

    Returns:
        `[B, 1, tokens, 1, 2]`, on the device of `lengths`.

    Example:
        >>> warpmax.masks.prefix(torch.tensor([2]), 3)[0, 0, :, 0].tolist()
        [[0, 2], [0, 2], [0, 3]]
    """
    _check_integers(lengths, "lengths", ["B"])
    causal_ends = torch.arange(1, _size(tokens, "tokens") + 1, device=lengths.device)
    ends = causal_ends.maximum(lengths[:, None]).clamp(max=tokens).int()
    return torch.stack([torch.zeros_like(ends), ends], -1)[:, None, :, None]


def from_function(
    mask_mod: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    batch: int | None,
    heads: int | None,
    queries: int,
    keys: int,
    device: torch.device | str | int | None = None,
) -> Tensor:
    """The ranges of a FlexAttention mask function, with the arguments of `create_block_mask`.

    It compiles nothing. It calls the function on every position, some rows at a time, and then
    waits for the device once. So make the ranges once, and use them in every layer.

    Args:
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)` is True where the query **sees** the key.
        batch: None if the mask is the same for every sequence.
        heads: None if it is the same for every head.
        device: PyTorch's default device if None.

    Returns:
        `[batch or 1, heads or 1, queries, n, 2]`, where `n` is the most runs that a query needs.

    Raises:
        ValueError: If a query needs more than 8 runs.

    Example:
        >>> def first_and_own(b, h, q_idx, kv_idx):
        ...     return (kv_idx == 0) | (kv_idx == q_idx)
        >>> warpmax.masks.from_function(first_and_own, None, None, 4, 4, "cpu")[0, 0, 2].tolist()
        [[0, 1], [2, 3]]
    """
    from torch.nn.attention.flex_attention import create_mask  # which loads Dynamo

    if not callable(mask_mod):
        raise TypeError(f"mask_mod got {type(mask_mod).__name__}; it takes a function")
    batch = 1 if batch is None else _size(batch, "batch")
    heads = 1 if heads is None else _size(heads, "heads")
    shape = batch, heads, _size(queries, "queries"), _size(keys, "keys")
    device = torch.get_default_device() if device is None else torch.device(device)
    if 0 in shape:
        return torch.zeros(*shape[:3], 1, 2, dtype=torch.int32, device=device)

    def shown(rows: range) -> Tensor:
        def of_rows(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            return mask_mod(b, h, q_idx + rows.start, kv_idx)

        found = create_mask(of_rows, batch, heads, len(rows), keys, device)
        if found.dtype != torch.bool or found.dim() != 4:
            raise TypeError(
                f"mask_mod gave {found.dtype} of shape {list(found.shape[4:])}; "
                "it gives one torch.bool for a position"
            )
        return found

    ranges, most = find_runs(shown, shape)
    if most > MOST_RUNS:
        raise ValueError(
            f"mask_mod shows a query {most} separate runs of keys; ranges hold at most "
            f"{MOST_RUNS}. Pass such a mask as hide_blocks= or hide="
        )
    return ranges


def _check_integers(tensor: Tensor, name: str, dims: list[str]) -> None:
    _arguments.check_tensor(tensor, name)
    if tensor.is_floating_point() or tensor.is_complex():
        raise TypeError(f"{name} got {tensor.dtype}; it takes integers")
    if tensor.dim() != len(dims):
        raise ValueError(f"{name} got shape {list(tensor.shape)}; it takes [{', '.join(dims)}]")


def _size(value: int, name: str) -> int:
    value = _arguments.integer(value, name)
    if value < 0:
        raise ValueError(f"{name} got {value}; it takes at least 0")
    return value
