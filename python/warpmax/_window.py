"""The causal and window rule, for code that needs it as a tensor."""

import torch
from torch import Tensor

from ._arguments import Align, Window


def diagonal_keys(queries: int, keys: int, align: Align | int, device: torch.device) -> Tensor:
    """`[Sq, 1]`: the key on each query's diagonal. An int as `align` is the first query's."""
    first = (0 if align == "top_left" else keys - queries) if isinstance(align, str) else align
    return torch.arange(first, first + queries, device=device)[:, None]


def key_offsets(queries: int, keys: int, align: Align | int, device: torch.device) -> Tensor:
    """`[Sq, Sk]`: how far each key lies to the right of its query's diagonal."""
    return torch.arange(keys, device=device) - diagonal_keys(queries, keys, align, device)


def outside(window: Window, diagonal: Tensor | int, keys: Tensor) -> Tensor:
    """Which of `keys` the window hides. Causal is a right bound of 0."""
    left, right = window
    hidden = keys.new_zeros((), dtype=torch.bool)
    if left is not None:
        hidden = hidden | (keys < diagonal - left)
    if right is not None:
        hidden = hidden | (keys > diagonal + right)
    return hidden
