"""flash-attn's arguments as ours. Its extension takes whatever converts to a flag or a number."""

import torch
from torch import Tensor

from .. import _arguments, _attention
from .._ops.options import Arguments


def score_options(
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> Arguments:
    is_sequence = hasattr(window_size, "__len__") and getattr(window_size, "ndim", 1) == 1
    if not is_sequence or len(window_size) != 2:
        raise TypeError(f"window_size got {window_size!r}; it takes a pair (left, right)")
    left, right = (integer(window_size[side], "window_size") for side in (0, 1))
    softcap = _arguments.number(_arguments.unwrapped(softcap), "softcap")
    return {
        "scale": _arguments.unwrapped(scale),
        "causal": bool(causal),
        "window": (None if left < 0 else left, None if right < 0 else right),
        "softcap": None if softcap <= 0 else softcap,
        # flash-attn takes slopes that require a gradient, and gives them none.
        "alibi_slopes": alibi_slopes.detach() if isinstance(alibi_slopes, Tensor) else alibi_slopes,
    }


def integer(value: int, name: str) -> int:
    return _arguments.integer(_arguments.unwrapped(value), name)


def check_per_sequence(values: Tensor, name: str, batch: int) -> None:
    _arguments.check_tensor(values, name)
    if values.shape != (batch,) or values.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{name} got shape {list(values.shape)} and {values.dtype}; "
            f"it takes an int32 or int64 for each of {batch} sequences"
        )


def dropout_rate(dropout_p: float) -> float:
    return _arguments.number(_arguments.unwrapped(dropout_p), "dropout_p")


def dropout_scaling(dropout_p: float) -> Arguments:
    """flash-attn divides by the keep rate that was asked for, though it drops at a rounded one."""
    return {"dropout_scale": 1 / (1 - dropout_p)} if 0 < dropout_p < 1 else {}


def ragged_arguments(
    q: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_k: Tensor | None = None,
) -> Arguments:
    longest = _arguments.unwrapped(max_seqlen_q), _arguments.unwrapped(max_seqlen_k)
    return _attention.packing(q, cu_seqlens_q, cu_seqlens_k, *longest, seqused_k=seqused_k)


def unstacked(stacked: Tensor, name: str, *leading: str) -> tuple[Tensor, ...]:
    """One tensor for each letter of `name`."""
    _arguments.check_tensor(stacked, name)
    if stacked.dim() != len(leading) + 3 or stacked.shape[-3] != len(name):
        raise ValueError(
            f"{name} got shape {list(stacked.shape)}; "
            f"it takes [{', '.join(leading)}, {len(name)}, heads, size]"
        )
    return stacked.unbind(-3)
