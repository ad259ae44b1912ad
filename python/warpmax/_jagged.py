"""Jagged nested tensors, as the packed tokens and offsets of a ragged batch."""

from typing import Any

import torch
from torch import Tensor

from ._attention import packing
from ._ops.options import Arguments

_TOKENS = 2  # the ragged dimension of `[B, H, tokens, D]`


def unpacked(
    query: Any, key: Any, value: Any, attn_mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Arguments]:
    """The three buffers as `[..., tokens, size]`, and the op's arguments that part their tokens.

    There are no such arguments if the ragged dimension is a second batch dimension.
    """
    _check(query, key, value, attn_mask)
    q, k, v = query.values(), key.values(), value.values()
    if query._ragged_idx != _TOKENS:
        return q, k, v, {}
    for nested, name in ((query, "query"), (key, "key")):
        if nested.lengths() is not None:
            _assert(
                nested.lengths() <= nested.offsets().diff(),
                f"{name} got sequences that overlap or are out of order; "
                "each must end by the next offset",
            )
    sides = query.offsets(), key.offsets(), _longest(query, q), _longest(key, k)
    ragged = packing(q, *sides, query.lengths(), key.lengths())
    return q, k, _beside_keys(value, v, key, k.shape[1]), ragged


def nested_like(query: Any, out: Tensor) -> Tensor:
    """It shares `query`'s ragged size, so that the two can be added."""
    over_tokens = query._ragged_idx == _TOKENS
    nested = torch.nested.nested_tensor_from_jagged(
        out.transpose(0, 1) if over_tokens else out,
        query.offsets(),
        query.lengths(),
        min_seqlen=query._maybe_min_seqlen,
        max_seqlen=query._maybe_max_seqlen,
    )
    return nested.transpose(1, 2) if over_tokens else nested


def _check(query: Any, key: Any, value: Any, attn_mask: Tensor | None) -> None:
    named = {"query": query, "key": key, "value": value}
    for name, tensor in named.items():
        if tensor.layout != torch.jagged:
            got = "a nested tensor of strided layout" if tensor.is_nested else "a dense tensor"
            raise TypeError(
                f"{name} got {got}; if one of query, key and value is nested, "
                "all take nested tensors of layout torch.jagged"
            )
    if attn_mask is not None:
        raise ValueError("attn_mask got a mask; with nested tensors it takes None")
    ragged, rank = query._ragged_idx, query.dim()
    if not ((ragged == _TOKENS and rank == 4) or (ragged == 1 and rank >= 4)):
        raise ValueError(
            f"query got shape {list(query.shape)}; a nested one takes "
            "[batch, heads, ragged tokens, size] or [batch, ragged, ..., tokens, size]"
        )
    for name, tensor in named.items():
        fits = (tensor._ragged_idx, tensor.dim(), tensor.size(0)) == (ragged, rank, query.size(0))
        if not fits or (ragged == 1 and tensor._values.shape[0] != query._values.shape[0]):
            raise ValueError(
                f"{name} got shape {list(tensor.shape)}; it takes the batch, the rank and the "
                f"ragged dimension of query, whose shape is {list(query.shape)}"
            )


def _longest(nested: Any, buffer: Tensor) -> int:
    """Finding it would wait for the device, and a loose bound is as right."""
    cached = nested._maybe_max_seqlen
    return buffer.shape[1] if cached is None else cached


def _beside_keys(value: Any, v: Tensor, key: Any, tokens: int) -> Tensor:
    """`v` with each token where its key lies, since the op has one set of offsets for both."""
    starts, own_starts = key.offsets(), value.offsets()
    if own_starts is starts and value.lengths() is key.lengths():
        return v
    message = "value got sequences of other lengths than key's"
    if key.lengths() is None and value.lengths() is None and v.shape[1] == tokens:
        _assert(own_starts == starts, message)  # packed alike, so nothing needs to move
        return v
    _assert(_lengths(value) == _lengths(key), message)
    if v.shape[1] == 0:
        return v.new_zeros(v.shape[0], tokens, v.shape[2])
    rows = torch.arange(tokens, device=v.device)
    shifts = (own_starts - starts)[torch.bucketize(rows, starts[1:].contiguous(), right=True)]
    return v.index_select(1, (rows + shifts).clamp(0, v.shape[1] - 1))


def _lengths(nested: Any) -> Tensor:
    return nested.offsets().diff() if nested.lengths() is None else nested.lengths()


def _assert(conditions: Tensor, message: str) -> None:
    """On a GPU it fails as a bad index does in PyTorch, since raising would take a wait."""
    torch._assert_async(conditions.all(), message)
