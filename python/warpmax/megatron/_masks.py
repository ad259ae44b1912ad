"""Megatron's mask types and windows, in warpmax's terms."""

import enum
from collections.abc import Sequence

from torch import Tensor

from .._arguments import Window

# By name, because each fork has its own enum and its own numbering.
_IS_CAUSAL = {
    "padding": False,
    "no_mask": False,
    "arbitrary": False,
    "causal": True,
    "padding_causal": True,
    "causal_bottom_right": True,
}


def mask_type_name(attn_mask_type: enum.Enum | str) -> str:
    name = getattr(attn_mask_type, "name", attn_mask_type)
    if not isinstance(name, str) or name not in _IS_CAUSAL:
        raise ValueError(
            f"attn_mask_type got {attn_mask_type!r}; it takes an enum member named one of: "
            + ", ".join(_IS_CAUSAL)
        )
    return name


def is_causal(attn_mask_type: enum.Enum | str) -> bool:
    return _IS_CAUSAL[mask_type_name(attn_mask_type)]


def split_mask(mask: Tensor | tuple[Tensor, Tensor] | None) -> tuple[Tensor | None, Tensor | None]:
    """The queries' padding, which only cross-attention's pair of masks gives, and what to hide."""
    if not isinstance(mask, tuple | list):
        return None, mask
    if len(mask) != 2:
        raise ValueError(
            f"attention_mask got {len(mask)} masks; it takes one, or the queries' and the keys'"
        )
    return mask[0], mask[1]


def window_of(window_size: Sequence[int] | None) -> Window | None:
    if window_size is None:
        return None
    left, right = (None if bound == -1 else bound for bound in window_size)
    return left, right
