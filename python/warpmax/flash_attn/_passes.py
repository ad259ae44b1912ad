"""flash-attn's forward and backward pass, for callers that join several into one attention.

ring-flash-attn reads these signatures with `inspect`, so they are plain functions, and no argument
is keyword-only. Like flash-attn's, they ignore autocast, under which no backward pass runs.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _arguments
from .._ops.attention import ATTENTION, BACKWARD
from .._ops.options import Arguments, read_options
from . import _signed_probs
from ._cache import attend_to_pages
from ._options import (
    check_per_sequence,
    dropout_rate,
    dropout_scaling,
    integer,
    ragged_arguments,
    score_options,
)

_Results = tuple[Tensor, Tensor, Tensor, Tensor]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> _Results:
    """The `out`, `lse` and `probs` of `flash_attn_func`, and dropout's `rng_state`."""
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes)
    probabilities = _signed_probs.dense if return_softmax else None
    return _forward(_tensors(q=q, k=k, v=v), options, dropout_p, probabilities)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> _Results:
    """`_flash_attn_forward` over sequences packed end to end.

    A sequence's keys are those of its slot from `leftpad_k` up to `seqused_k`. Tokens in no
    sequence get the zeros that `zero_tensors` asks for, with or without it. With a `block_table`,
    `num_splits` is 0 or 1, which mean what they do to `flash_attn_with_kvcache`.
    """
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes)
    sides = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    packing = ragged_arguments(q, *sides, seqused_k)
    fixes_splits = integer(num_splits, "num_splits") > 0
    if block_table is not None:
        if num_splits > 1:  # flash-attn's own error
            raise RuntimeError("num_splits > 1 is not supported with a block_table; pass 0 or 1")
        out, lse = attend_to_pages(
            q, k, v, packing, block_table, options, dropout_p, leftpad_k, fixes_splits
        )
        return out, lse, q.new_empty(0), q.new_zeros(2, dtype=torch.int64)
    if leftpad_k is not None:
        packing.update(_past_padding(leftpad_k, cu_seqlens_k, seqused_k))
    probabilities = functools.partial(_signed_probs.ragged, **packing) if return_softmax else None
    return _forward({**_tensors(q=q, k=k, v=v), **packing}, options, dropout_p, probabilities)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes the gradients into `dq`, `dk` and `dv`, and returns each row's `sum(dout * out)`.

    `out` and `softmax_lse` may be those of attention over more keys than `k`. The gradients are
    then these keys' share.
    """
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes)
    given = _tensors(q=q, k=k, v=v, dout=dout, out=out, softmax_lse=softmax_lse)
    return _backward(given, options, dropout_p, rng_state, deterministic, (dq, dk, dv))


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """`_flash_attn_backward` over sequences packed end to end.

    Tokens in no sequence get the zeros that `zero_tensors` asks for, with or without it.
    """
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes)
    given = _tensors(q=q, k=k, v=v, dout=dout, out=out, softmax_lse=softmax_lse)
    given.update(ragged_arguments(q, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))
    return _backward(given, options, dropout_p, rng_state, deterministic, (dq, dk, dv))


def _tensors(**named: Tensor) -> Arguments:
    for name, tensor in named.items():
        _arguments.check_tensor(tensor, name)
    return named


def _past_padding(leftpad_k: Tensor, offsets: Tensor, used: Tensor | None) -> Arguments:
    check_per_sequence(leftpad_k, "leftpad_k", len(offsets) - 1)
    if used is not None:
        check_per_sequence(used, "seqused_k", len(leftpad_k))
    return {
        "cu_seqlens_k": offsets + torch.nn.functional.pad(leftpad_k, (0, 1)),
        "seqused_k": (offsets.diff() if used is None else used) - leftpad_k,
    }


def _forward(
    arguments: Arguments,
    options: Arguments,
    dropout_p: float,
    probabilities: Callable[..., Tensor] | None,
) -> _Results:
    q, k = arguments["q"], arguments["k"]
    dropout_p = dropout_rate(dropout_p)
    arguments.update(dropout_scaling(dropout_p), wants_lse=True)

    def attend() -> tuple[Tensor, Tensor]:
        results = ATTENTION(read_options(q, {**options, "dropout_p": dropout_p}, arguments))
        return results["out"], results["lse"]

    if probabilities is None:
        out, lse, probs = *attend(), q.new_empty(0)
    else:
        find_probs = functools.partial(probabilities, q, k, options=options)
        out, lse, probs = _signed_probs.beside(attend, find_probs, q, dropout_p)
    # flash-attn's state is a seed and an offset. Ours is a seed alone, which `read_options` drew.
    seed = arguments.get("seed")
    rng_state = q.new_zeros(2, dtype=torch.int64) if seed is None else seed.repeat(2)
    return out, lse, probs, rng_state


def _backward(
    arguments: Arguments,
    options: Arguments,
    dropout_p: float,
    rng_state: Tensor | None,
    deterministic: bool,
    buffers: tuple[Tensor | None, ...],
) -> Tensor:
    q, lse = arguments["q"], arguments.pop("softmax_lse")
    wanted = {name: t for name, t in zip("qkv", buffers, strict=True) if t is not None}
    for name, buffer in wanted.items():
        _check_buffer(buffer, name, arguments[name])
    read_options(q, options, arguments)  # before it can see a dropout_p, and draw another seed
    dropout_p = dropout_rate(dropout_p)
    if dropout_p > 0:
        arguments.update(dropout_scaling(dropout_p), seed=_seed_in(rng_state))
    if not lse.is_floating_point():
        raise TypeError(f"softmax_lse got {lse.dtype}; it takes the forward pass's, in fp32")
    if q.dtype == torch.float64:
        lse = lse.double()  # callers merge theirs in fp32
    arguments.update(
        grad_out=arguments.pop("dout"),
        lse=lse,
        lse_residual=torch.zeros_like(lse),  # what rounding `lse` lost, which no caller keeps
        dropout_p=dropout_p,
        deterministic=bool(deterministic),
        wants_bias=False,
        # Given `lse`, a sink changes no other gradient. One this large has the probability 1, so
        # its rows' gradients are -sum(dout * out), with no further pass over those two.
        sink=lse.new_full(q.shape[-2:-1], torch.finfo(lse.dtype).max),
    )
    results = {name: _Final.apply(result) for name, result in BACKWARD(arguments).items()}
    for name, buffer in wanted.items():
        buffer.copy_(results[f"grad_{name}"])
    return -results["sink_rows"]


class _Final(torch.autograd.Function):
    """The backward op's own derivative holds only where `out` and `lse` are of just these keys."""

    @staticmethod
    def forward(ctx: Any, result: Tensor) -> Tensor:
        return result.view_as(result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        raise NotImplementedError(
            "the low-level backward pass has no derivative; flash_attn_func has a second one"
        )


def _check_buffer(buffer: Tensor, of: str, like: Tensor) -> None:
    """`copy_` would broadcast, cast and move without a word."""
    _arguments.check_tensor(buffer, f"d{of}")
    if (buffer.shape, buffer.dtype, buffer.device) != (like.shape, like.dtype, like.device):
        raise ValueError(
            f"d{of} got shape {list(buffer.shape)} and {buffer.dtype} on {buffer.device}; "
            f"it takes {of}'s {list(like.shape)} and {like.dtype} on {like.device}"
        )


def _seed_in(rng_state: Tensor | None) -> Tensor:
    if rng_state is None:
        raise ValueError(
            "rng_state got None; with dropout it takes the one that the forward pass returned, "
            "or the gradients would be those of another dropout mask"
        )
    _arguments.check_tensor(rng_state, "rng_state")
    if rng_state.shape != (2,) or rng_state.dtype != torch.int64:
        raise ValueError(
            f"rng_state got shape {list(rng_state.shape)} and {rng_state.dtype}; "
            "it takes the two int64 that the forward pass returned"
        )
    return rng_state[0]
