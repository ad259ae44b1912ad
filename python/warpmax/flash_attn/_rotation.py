"""Rotary position embedding in PyTorch's ops, by the rules of flash-attn's kernel."""

import torch
from torch import Tensor

from .. import _arguments
from .._derivatives import autograd
from ._options import check_per_sequence, integer


def pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    """The first and the second feature of each pair that turns together."""
    return (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)


def joined(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    """Undoes `pairs`."""
    return torch.stack((first, second), -1 if interleaved else -2).flatten(-2)


def turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, dtype: torch.dtype) -> Tensor:
    """Turns as many leading pairs as there are angles. It computes in `cos`'s type or wider."""
    size = 2 * cos.shape[-1]
    if size > x.shape[-1]:
        raise ValueError(
            f"cos got {cos.shape[-1]} angles for each position; "
            f"it takes at most half of the head size {x.shape[-1]}"
        )
    if size == 0:
        return x.to(dtype, copy=True)
    # Widened first, so that the gradient too is rounded only once.
    a, b = pairs(x[..., :size].to(torch.promote_types(x.dtype, cos.dtype)), interleaved)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)  # all heads turn alike
    first, second = torch.addcmul(a * cos, b, -sin), torch.addcmul(b * cos, a, sin)
    result = joined(first.to(dtype), second.to(dtype), interleaved)
    return result if size == x.shape[-1] else torch.cat((result, x[..., size:]), -1)


def rotated(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    seqlen_offsets: int | Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    conjugate: bool = False,
) -> Tensor:
    """`x`, turned by the tables' rows at its tokens' positions. The tables get no gradient."""
    batch, longest = _checked_sizes(x, cos, sin, cu_seqlens, max_seqlen)
    offsets = _checked_offsets(seqlen_offsets, batch, longest, len(cos))
    cos, sin = cos.detach(), sin.detach()
    if cu_seqlens is not None:
        cos, sin = _rows(cos, sin, _packed_positions(len(x), cu_seqlens, longest, offsets))
    elif isinstance(offsets, Tensor):
        cos, sin = _rows(cos, sin, offsets[:, None] + torch.arange(longest, device=x.device))
    else:
        cos, sin = cos[offsets : offsets + longest], sin[offsets : offsets + longest]
    working = _arguments.working_type(x)
    cos, sin = cos.to(working), sin.to(working)
    return turned(x, cos, -sin if conjugate else sin, bool(interleaved), x.dtype)


def written_over(x: Tensor, result: Tensor) -> Tensor:
    """Writes `result` into `x`, and returns the one of the two that has the right derivatives.

    As in flash-attn, autograd is not told of the write. It would refuse one into a leaf or into a
    part from `unbind`, and the usual `x` is such a part.
    """
    x.data.copy_(result.detach())
    return result if result.requires_grad or autograd.is_transformed() else x


def _rows(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Positions on the device cannot be checked, and those outside the table do not turn."""
    rows = positions.clamp(0, len(cos) - 1)
    outside = (rows != positions).unsqueeze(-1)
    return cos[rows].masked_fill(outside, 1), sin[rows].masked_fill(outside, 0)


def _packed_positions(tokens: int, starts: Tensor, longest: int, offsets: int | Tensor) -> Tensor:
    """-1 for the tokens that are in no sequence."""
    numbers = torch.arange(tokens, device=starts.device)
    sequences = torch.bucketize(numbers, starts[1:-1].contiguous(), right=True)
    places = numbers - starts[sequences]
    unused = (places < 0) | (places >= longest) | (numbers >= starts[-1])
    shifts = offsets[sequences] if isinstance(offsets, Tensor) else offsets
    return (places + shifts).masked_fill(unused, -1)


def _checked_sizes(
    x: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor | None, max_seqlen: int | None
) -> tuple[int, int]:
    """The number of sequences, and the most tokens in one."""
    for name, tensor in (("x", x), ("cos", cos), ("sin", sin)):
        _arguments.check_tensor(tensor, name)
        if not tensor.is_floating_point():
            raise TypeError(f"{name} got {tensor.dtype}; it takes a floating type")
    if cos.dim() != 2 or sin.shape != cos.shape:
        raise ValueError(
            f"cos and sin got the shapes {list(cos.shape)} and {list(sin.shape)}; "
            "both take [positions, angles]"
        )
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x got shape {list(x.shape)}; it takes [batch, tokens, heads, size], "
            "or with cu_seqlens [tokens, heads, size]"
        )
    if cu_seqlens is None:
        return x.shape[0], x.shape[1]
    _arguments.check_tensor(cu_seqlens, "cu_seqlens")
    if cu_seqlens.dim() != 1 or len(cu_seqlens) == 0 or cu_seqlens.is_floating_point():
        raise ValueError(
            f"cu_seqlens got shape {list(cu_seqlens.shape)} and {cu_seqlens.dtype}; "
            "it takes one more integer than there are sequences"
        )
    if max_seqlen is None:
        raise ValueError("max_seqlen got None; with cu_seqlens it takes the longest length")
    return len(cu_seqlens) - 1, integer(max_seqlen, "max_seqlen")


def _checked_offsets(offsets: int | Tensor, batch: int, longest: int, rows: int) -> int | Tensor:
    first = 0
    if isinstance(offsets, Tensor):
        check_per_sequence(offsets, "seqlen_offsets", batch)
    elif (first := integer(offsets, "seqlen_offsets")) < 0:
        raise ValueError(f"seqlen_offsets got {first}; it takes at least 0")
    if first + longest > rows:
        raise ValueError(
            f"cos got {rows} positions; for {longest} tokens from position {first} "
            f"it takes at least {first + longest}"
        )
    return offsets if isinstance(offsets, Tensor) else first
