"""The public attention functions."""

from typing import Any

import torch
from torch import Tensor

from . import _arguments
from ._arguments import Align, Window
from ._ops.attention import forward
from ._ops.op import Results
from ._ops.options import Arguments, read_options


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    hide: Tensor | None = None,
    ranges: Tensor | None = None,
    hide_blocks: Tensor | None = None,
    block_size: tuple[int, int] | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: Align = "bottom_right",
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sink: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    batch_invariant: bool = False,
    return_lse: bool = False,
    return_probs: bool = False,
    return_max_logit: bool = False,
) -> Any:
    """`softmax(q @ k.T, **options) @ v`, without the scores in memory.

    The score options are those of `softmax`, over scores of shape `[B, H, Sq, Sk]`.

    Args:
        q: `[B, Sq, H, D]`, with `D` from 1 to 512.
        k: `[B, Sk, Hk, D]`. Query head `h` reads key head `h // (H // Hk)`.
        v: `[B, Sk, Hk, Dv]`, with `Dv` from 1 to 512.
        scale: `D ** -0.5` if None.
        ranges: `[B, H, Sq, n, 2]`, int32 or int64, with `n` from 1 to 8. The first three sizes may
            be 1. A query sees the union of its `n` runs of keys `[begin, end)`, which may be empty,
            overlap or pass the ends. `warpmax.masks` makes the usual ones.
        hide_blocks: Bool, broadcast to `[B, H, ceil(Sq / rows), ceil(Sk / keys)]`. It hides whole
            blocks where it is True.
        block_size: `(rows, keys)` of those blocks, each a multiple of 64.
        deterministic: Makes the backward pass bitwise repeatable, as the forward pass always is.
        batch_invariant: Makes the bits of a row's `out` and `lse` depend only on its query, the
            keys and values that it sees with their positions, and the options. Takes no dropout.
        return_lse: Also return each row's log-sum-exp `[B, H, Sq]`, from before dropout.
        return_probs: Also return the probabilities `[B, H, Sq, Sk]`, from after dropout.
        return_max_logit: Also return each head's largest visible score `[H]`, with no gradient.

    Returns:
        `out` of shape `[B, Sq, H, Dv]`, or the tuple `(out[, lse][, probs][, max_logit])`.

    Example:
        >>> q = k = torch.zeros(1, 2, 1, 4)
        >>> v = torch.tensor([2.0, 4.0]).view(1, 2, 1, 1)
        >>> warpmax.attention(q, k, v, causal=True).flatten()
        tensor([2., 3.])
    """
    options = {
        "scale": scale,
        "hide": hide,
        "ranges": ranges,
        "hide_blocks": hide_blocks,
        "bias": bias,
        "causal": causal,
        "window": window,
        "align": align,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sink": sink,
        "dropout_p": dropout_p,
    }
    arguments = flags(batch_invariant, return_max_logit)
    if block_size is not None:
        arguments |= _block_sides(block_size)
    return attend(q, k, v, options, arguments, deterministic, return_lse, return_probs)


def _block_sides(block_size: tuple[int, int]) -> Arguments:
    if not isinstance(block_size, tuple | list) or len(block_size) != 2:
        raise TypeError(f"block_size got {block_size!r}; it takes a pair (rows, keys)")
    rows, keys = (_arguments.integer(side, "block_size") for side in block_size)
    return {"block_rows": rows, "block_keys": keys}


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    scale: float | None = None,
    ranges: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: Align = "bottom_right",
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sink: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    batch_invariant: bool = False,
    return_lse: bool = False,
    return_max_logit: bool = False,
) -> Any:
    """`attention` over sequences of different lengths, packed end to end.

    Each sequence has its own diagonal. Tokens that are in no sequence get zeros, and an `lse` of
    -inf.

    Args:
        q: `[total_q, H, D]`.
        k: `[total_k, Hk, D]`.
        v: `[total_k, Hk, Dv]`.
        cu_seqlens_q: `[B + 1]`, int32 or int64: where each sequence starts, and the last ends.
        cu_seqlens_k: The same for keys and values.
        max_seqlen_q: Sequences are cut to this many queries.
        max_seqlen_k: The same for keys.
        seqused_q: `[B]`; shortens the sequences within their slots.
        seqused_k: The same for keys.
        ranges: `[H, total_q, n, 2]`, where the first two sizes may be 1. Runs count from the first
            key of their query's sequence.

    Returns:
        `out` of shape `[total_q, H, Dv]`, or `(out[, lse][, max_logit])`. `lse` is `[H, total_q]`.

    Example:
        >>> q = k = torch.zeros(3, 1, 4)
        >>> v = torch.tensor([2.0, 4.0, 7.0]).view(3, 1, 1)
        >>> offsets = torch.tensor([0, 2, 3])
        >>> warpmax.attention_varlen(q, k, v, offsets, offsets, 2, 2).flatten()
        tensor([3., 3., 7.])
    """
    options = {
        "scale": scale,
        "ranges": ranges,
        "causal": causal,
        "window": window,
        "align": align,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sink": sink,
        "dropout_p": dropout_p,
    }
    ragged = packing(
        q, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k
    )
    return attend(
        q,
        k,
        v,
        options,
        ragged | flags(batch_invariant, return_max_logit),
        deterministic,
        return_lse,
    )


def flags(batch_invariant: bool, return_max_logit: bool = False) -> Arguments:
    """The op's arguments that most calls leave out."""
    arguments: Arguments = {}
    if batch_invariant is not False and _arguments.flag(batch_invariant, "batch_invariant"):
        arguments["batch_invariant"] = True
    if return_max_logit is not False and _arguments.flag(return_max_logit, "return_max_logit"):
        arguments["wants_maxima"] = True
    return arguments


def max_logit(row_maxima: Tensor) -> Tensor:
    """From `[..., H, Sq]` to `[H]`."""
    rows = row_maxima.detach().movedim(-2, 0)
    if rows.numel() == 0:
        return rows.new_full(rows.shape[:1], -torch.inf)
    if _arguments.is_dtensor(rows) and rows.dim() == 3:
        from ._dtensor.split import whole_along

        rows = whole_along(rows.amax(-1), 1)  # `amax` raises on a rank that has no sequence
    return rows.amax(list(range(1, rows.dim())))


def default_scale(q: Tensor) -> float:
    shape = q.shape
    return shape[-1] ** -0.5 if shape and shape[-1] else 1.0  # such a q is refused


def packing(
    q: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Arguments:
    """The op's arguments that make a call ragged."""
    arguments: Arguments = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    for name, used in (("seqused_q", seqused_q), ("seqused_k", seqused_k)):
        if used is not None:
            arguments[name] = used
    for name, tensor in arguments.items():
        _arguments.check_operand(tensor, name, q)
    arguments["max_seqlen_q"] = _arguments.integer(max_seqlen_q, "max_seqlen_q")
    arguments["max_seqlen_k"] = _arguments.integer(max_seqlen_k, "max_seqlen_k")
    return arguments


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Arguments,
    arguments: Arguments,
    deterministic: bool = False,
    return_lse: bool = False,
    return_probs: bool = False,
) -> Any:
    """Either function, with its score options, and what else the op is to get. It changes both."""
    results = forward(
        read_arguments(q, k, v, options, arguments, deterministic, return_lse, return_probs)
    )
    return returned(results, return_lse)


def returned(results: Results, return_lse: bool) -> Any:
    more = [results["lse"]] if return_lse else []
    if "probs" in results:
        more.append(results["probs"])
    if "row_maxima" in results:
        more.append(max_logit(results["row_maxima"]))
    return (results["out"], *more) if more else results["out"]


def read_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Arguments,
    arguments: Arguments,
    deterministic: bool,
    return_lse: bool,
    return_probs: bool = False,
) -> Arguments:
    """Checks the Python values, and adds them to the op's `arguments`."""
    bias = options.get("bias")
    arguments["q"], arguments["k"], arguments["v"], options["bias"] = _arguments.attention_inputs(
        q, k, v, bias
    )
    if options.get("scale") is None:
        options["scale"] = default_scale(q)
    if deterministic is not False:
        arguments["deterministic"] = _arguments.flag(deterministic, "deterministic")
    if return_lse is not False:
        arguments["wants_lse"] = _arguments.flag(return_lse, "return_lse")
    if return_probs is not False:
        arguments["wants_probs"] = _arguments.flag(return_probs, "return_probs")
    return read_options(q, options, arguments)
