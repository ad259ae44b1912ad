"""What flash-attn's `return_attn_probs` returns: probabilities that are negated where dropped."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _arguments
from .._attention import attention


def beside(
    attend: Callable[[], tuple[Tensor, Tensor]],
    probabilities: Callable[[], Tensor],
    q: Tensor,
    dropout_p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The results of `attend`, then `probabilities` with the signs of that call's dropout."""
    _arguments.check_tensor(q, "q")
    if dropout_p == 0:
        out, lse = attend()
        return out, lse, out.new_empty(0)
    with torch.random.fork_rng([q.device] if q.is_cuda else []):
        out, lse = attend()
    with torch.no_grad():
        probs = probabilities().to(out.dtype)
        # This draws the same seed again, and dropout depends on nothing else but the position.
        batch, heads, queries, keys = probs.shape
        rows, columns = (out.new_zeros(batch, length, heads, 8) for length in (queries, keys))
        _, kept = attention(rows, columns, columns, dropout_p=dropout_p, return_probs=True)
        return out, lse, torch.where(kept > 0, probs, -probs)


def dense(q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    return attention(q, k, k, return_probs=True, **options)[1]


def ragged(
    q: Tensor,
    k: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    options: dict[str, Any],
    seqused_k: Tensor | None = None,
) -> Tensor:
    """Each sequence's probabilities, in the top left corner of its own matrix."""
    batch = len(cu_seqlens_q) - 1
    probs = q.new_zeros(batch, q.shape[1], max_seqlen_q, max_seqlen_k)
    slopes = options["alibi_slopes"]
    spans = (itertools.pairwise(offsets.tolist()) for offsets in (cu_seqlens_q, cu_seqlens_k))
    for index, (rows, columns) in enumerate(zip(*spans, strict=True)):
        queries, keys = q[slice(*rows)][:max_seqlen_q], k[slice(*columns)][:max_seqlen_k]
        if seqused_k is not None:
            keys = keys[: int(seqused_k[index].clamp_min(0))]
        own = {} if slopes is None else {"alibi_slopes": slopes.expand(batch, -1)[index]}
        own_probs = dense(queries[None], keys[None], options | own)[0]
        probs[index, :, : len(queries), : len(keys)] = own_probs
    return probs
