"""The ops' sharding rules. Imported at the first DTensor, because DTensor is slow to load.

Each rank runs the ordinary call on its part, between `to_local` and `from_local`, which also carry
the gradients. DTensor's `register_sharding` would not do: it chooses placements only, and a part
also needs its own dropout seed, key heads and bias shape.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _attention_autograd, _autograd, _ops
from ._ops import Options
from ._split import BATCH, HEADS, QUERIES, Axes, Split

# Odd, so that no two parts share a seed, and not the step that the kernels take between heads.
_SEED_STEP = 0x5851F42D4C957F2D


def softmax(x: Tensor, options: tuple[Any, ...], dtype: torch.dtype | None) -> Tensor:
    whole = _shapes(_ops.softmax, x, *options, dtype)[0]
    given = Options(*options)
    axes = _row_axes(x)
    if given.left is not None or given.right is not None or given.alibi_slopes is not None:
        axes.pop(QUERIES, None)  # a part would number its queries from 0
    split = Split([x], axes)
    y = _autograd.softmax(split.local(x, axes), _local_options(split, given, x.shape), dtype)
    return split.join(y, whole, axes)


def softmax_backward(grad: Tensor, y: Tensor, options: Options) -> Tensor:
    whole = _shapes(_ops.softmax_backward, grad, y, None, *options, None, True, None)[0]
    axes = _row_axes(y)
    split = Split([y, grad], axes)
    grad, y = split.local(grad, axes), split.local(y, axes)
    return split.join(_autograd.softmax_backward(grad, y, None, options)[0], whole, axes)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: tuple[Any, ...],
    options: tuple[Any, ...],
    deterministic: bool,
    wants_lse: bool,
    wants_probs: bool,
) -> tuple[Tensor, Any, Any]:
    flags = (deterministic, wants_lse, wants_probs)
    whole_out, whole_lse, _, whole_probs = _shapes(
        _ops.attention, q, k, v, *packing, *options, *flags
    )
    ragged = packing[0] is not None
    token_axes = {HEADS: 1} if ragged else {BATCH: 0, HEADS: 2}
    row_axes = {HEADS: 0} if ragged else {BATCH: 0, HEADS: 1}
    split = Split([q, k, v], token_axes)
    scores = (q.shape[0], q.shape[-2], q.shape[-3], k.shape[-3])  # if ragged, only its heads count
    out, lse, probs = _attention_autograd.attention(
        split.local(q, token_axes),
        _local_keys(split, k, token_axes, q.shape[-2]),
        _local_keys(split, v, token_axes, q.shape[-2]),
        tuple(split.local(p, {}) if isinstance(p, Tensor) else p for p in packing),
        _local_options(split, Options(*options), scores),
        *flags,
    )
    return (
        split.join(out, whole_out, token_axes),
        split.join(lse, whole_lse, row_axes) if wants_lse else None,
        split.join(probs, whole_probs, row_axes) if wants_probs else None,
    )


def _shapes(op: Callable[..., Any], *arguments: Any) -> Sequence[Tensor]:
    """The results on the meta device. It checks whole shapes, so all ranks raise, or none does."""
    return op(
        *(
            torch.empty(a.shape, dtype=a.dtype, device="meta") if isinstance(a, Tensor) else a
            for a in arguments
        )
    )


def _row_axes(tensor: Tensor) -> Axes:
    return {dim - tensor.dim(): dim for dim in range(tensor.dim() - 1)}


def _local_keys(split: Split, tensor: Tensor, axes: Axes, heads: int) -> Tensor:
    """The key or value heads that this rank's query heads read."""
    key_heads = tensor.shape[-2]
    if key_heads == heads or key_heads % split.parts(HEADS) == 0:
        return split.local(tensor, axes)
    every_head = split.local(tensor, {axis: dim for axis, dim in axes.items() if axis != HEADS})
    if key_heads == 1:
        return every_head
    mine = split.local(torch.arange(heads, device=tensor.device), {HEADS: 0})
    return every_head.index_select(-2, mine // (heads // key_heads))


def _local_options(split: Split, options: Options, scores: Sequence[int]) -> Options:
    slopes, sink, seed = options.alibi_slopes, options.sink, options.seed
    if slopes is not None:
        axes = {HEADS: slopes.dim() - 1}
        if slopes.dim() == 2 and slopes.shape[0] != 1:
            axes[BATCH] = 0
        slopes = split.local(slopes, axes)
    return options._replace(
        hide=_local_broadcast(split, options.hide, scores),
        bias=_local_broadcast(split, options.bias, scores),
        alibi_slopes=slopes,
        sink=None if sink is None else split.local(sink, {HEADS: 0}),
        # Ranks seeded alike draw one seed, and each numbers its elements from 0.
        seed=None if seed is None else seed ^ (split.index() * _SEED_STEP % 2**63),
    )


def _local_broadcast(split: Split, tensor: Tensor | None, scores: Sequence[int]) -> Tensor | None:
    if tensor is None:
        return None
    axes = _row_axes(tensor)
    return split.local(tensor, {a: dim for a, dim in axes.items() if tensor.shape[a] == scores[a]})
