"""Attention over Megatron's two layouts: sequence first, and packed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arguments import check_optional_tensors, check_tensor, is_dtensor
from .._attention import packing

# Takes what `_attention.attend` does, up to `deterministic`.
Attend = Callable[..., Tensor]


def sequence_first(
    attend: Attend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    hide: Tensor | None,
    bias: Tensor | None,
    deterministic: bool,
    **options: Any,
) -> Tensor:
    """From `[S, B, H, D]` to a contiguous `[S, B, H * Dv]`."""
    _check_rank(4, "[sequence, batch, heads, size]", query=q, key=k, value=v)
    check_optional_tensors(attention_mask=hide, attention_bias=bias)
    options["hide"], options["bias"] = hide, bias
    # One sequence with B * H heads has its results in Megatron's order, so nothing is copied.
    if _same_for_all_heads_and_sequences(hide, bias) and _batch_joins_heads(q, k, v):
        queries, batch, heads, _ = q.shape
        if options["sink"] is not None:
            options["sink"] = options["sink"].repeat(batch)
        out = attend(
            _one_sequence(q), _one_sequence(k), _one_sequence(v), options, {}, deterministic
        )
        return out.view(queries, batch, heads * v.shape[3])
    q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
    out = attend(q, k, v, options, {}, deterministic)
    return out.transpose(0, 1).contiguous().flatten(2)


def _one_sequence(tokens: Tensor) -> Tensor:
    length, batch, heads, size = tokens.shape
    return tokens.view(1, length, batch * heads, size)


def _same_for_all_heads_and_sequences(hide: Tensor | None, bias: Tensor | None) -> bool:
    if hide is None and bias is None:
        return True
    return all(t is None or all(size == 1 for size in t.shape[:-2]) for t in (hide, bias))


def _batch_joins_heads(*tensors: Tensor) -> bool:
    """Whether each `[S, B, H, D]` has a view as `[1, S, B * H, D]`."""
    batch = tensors[0].shape[1]
    for tensor in tensors:
        _, own_batch, heads, _ = tensor.shape
        _, batch_stride, head_stride, _ = tensor.stride()
        if own_batch != batch or is_dtensor(tensor):
            return False
        if batch != 1 and heads != 1 and batch_stride != heads * head_stride:
            return False
    return batch > 0


def check_padding(padding: Tensor, tokens: Tensor) -> None:
    check_tensor(padding, "attention_mask[0]")
    shape = [tokens.shape[1], 1, 1, tokens.shape[0]]
    if list(padding.shape) != shape or padding.dtype not in (torch.bool, torch.uint8):
        raise ValueError(
            f"attention_mask[0] got shape {list(padding.shape)} and {padding.dtype}; "
            f"it takes the queries' padding, {shape} and torch.bool"
        )


def zero_padding(out: Tensor, padding: Tensor) -> Tensor:
    """`out` is `[S, B, H * Dv]`, and `padding` is `[B, 1, 1, S]`."""
    check_padding(padding, out)
    return out.masked_fill(padding.bool().flatten(1).T.unsqueeze(-1), 0)


def packed(
    attend: Attend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    params: Any,
    ranks: int,
    deterministic: bool,
    **options: Any,
) -> Tensor:
    """From `[T, H, D]` to `[T, H * Dv]`. `params` describes the tokens of all `ranks`."""
    _check_rank(3, "[tokens, heads, size] when packed", query=q, key=k, value=v)
    starts_q, used_q, longest_q = _slots(params, "q", ranks * q.shape[0])
    starts_k, used_k, longest_k = _slots(params, "kv", ranks * k.shape[0])
    ragged = packing(q, starts_q, starts_k, longest_q, longest_k, used_q, used_k)
    return attend(q, k, v, options, ragged, deterministic).flatten(1)


def _slots(params: Any, side: str, tokens: int) -> tuple[Tensor, Tensor | None, int]:
    """Where sequences start, how long they are if padding follows them, and a bound on that."""
    offsets = getattr(params, f"cu_seqlens_{side}")
    check_tensor(offsets, f"packed_seq_params.cu_seqlens_{side}")
    longest = getattr(params, f"max_seqlen_{side}")
    if isinstance(longest, Tensor):
        longest = int(longest) if longest.is_cpu else None  # reading a GPU's would synchronise
    longest = tokens if longest is None else longest
    padded = getattr(params, f"cu_seqlens_{side}_padded")
    if padded is None or padded is offsets:
        return offsets, None, longest
    return padded, offsets.diff(), longest


def _check_rank(rank: int, layout: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        check_tensor(tensor, name)
        if tensor.dim() != rank:
            raise ValueError(f"{name} got shape {list(tensor.shape)}; it takes {layout}")
