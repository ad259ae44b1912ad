"""flash-attn 2's attention functions, and the two passes that they are made of there."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import _attention
from . import _signed_probs
from ._cache import attend_to_pages, flash_attn_with_kvcache
from ._options import dropout_rate, dropout_scaling, ragged_arguments, score_options, unstacked
from ._passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
)

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

# flash-attn's names for the forms that can be compiled, as ours all can.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over `[B, S, H, D]`; k and v may have fewer heads.

    Returns:
        `out`, or with `return_attn_probs` the tuple `(out, lse, probs)`. `lse` is `[B, H, Sq]`.
        `probs` is `[B, H, Sq, Sk]`, from before dropout and negated where dropped. It is meant for
        tests, and as in flash-attn it is empty without dropout.

    Example:
        >>> q = k = torch.zeros(1, 2, 1, 4)
        >>> v = torch.tensor([2.0, 4.0]).view(1, 2, 1, 1)
        >>> flash_attn_func(q, k, v, causal=True).flatten()
        tensor([2., 3.])
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    flags = deterministic, return_attn_probs
    return _attend(q, k, v, {}, options, dropout_p, *flags, _signed_probs.dense)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with k and v stacked as `[B, Sk, 2, Hk, D]`.

    Example:
        >>> flash_attn_kvpacked_func(torch.randn(1, 3, 4, 8), torch.randn(1, 5, 2, 2, 8)).shape
        torch.Size([1, 3, 4, 8])
    """
    k, v = unstacked(kv, "kv", "batch", "tokens")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with q, k and v stacked as `[B, S, 3, H, D]`.

    Example:
        >>> flash_attn_qkvpacked_func(torch.randn(1, 5, 3, 4, 8), causal=True).shape
        torch.Size([1, 5, 4, 8])
    """
    q, k, v = unstacked(qkv, "qkv", "batch", "tokens")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` over sequences packed end to end as `[total, H, D]`.

    `lse` is `[H, total_q]` and `probs` is `[B, H, max_seqlen_q, max_seqlen_k]`. With a
    `block_table`, k and v are `[pages, page_size, Hk, D]`, and there is no dropout or derivative.

    Example:
        >>> q = k = torch.zeros(3, 1, 4)
        >>> v = torch.tensor([2.0, 4.0, 7.0]).view(3, 1, 1)
        >>> offsets = torch.tensor([0, 2, 3], dtype=torch.int32)
        >>> flash_attn_varlen_func(q, k, v, offsets, offsets, 2, 2).flatten()
        tensor([3., 3., 7.])
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    sides = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    packing = ragged_arguments(q, *sides)
    if block_table is not None:
        out, lse = attend_to_pages(q, k, v, packing, block_table, options, dropout_p)
        return (out, lse, out.new_empty(0)) if return_attn_probs else out
    probabilities = functools.partial(_signed_probs.ragged, **packing)
    flags = deterministic, return_attn_probs
    return _attend(q, k, v, packing, options, dropout_p, *flags, probabilities)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with k and v stacked as `[total_k, 2, Hk, D]`.

    Example:
        >>> q, kv = torch.randn(5, 4, 8), torch.randn(5, 2, 2, 8)
        >>> offsets = torch.tensor([0, 2, 5], dtype=torch.int32)
        >>> flash_attn_varlen_kvpacked_func(q, kv, offsets, offsets, 3, 3).shape
        torch.Size([5, 4, 8])
    """
    k, v = unstacked(kv, "kv", "tokens")
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    arguments = *packing, *options, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *arguments)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with q, k and v stacked as `[total, 3, H, D]`.

    Example:
        >>> offsets = torch.tensor([0, 2, 5], dtype=torch.int32)
        >>> flash_attn_varlen_qkvpacked_func(torch.randn(5, 3, 4, 8), offsets, 3).shape
        torch.Size([5, 4, 8])
    """
    q, k, v = unstacked(qkv, "qkv", "tokens")
    packing = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    arguments = *packing, *options, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *arguments)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: dict[str, Any],
    options: dict[str, Any],
    dropout_p: float,
    deterministic: bool,
    return_attn_probs: bool,
    probabilities: Callable[..., Tensor],
) -> Any:
    dropout_p = dropout_rate(dropout_p)
    attend = functools.partial(
        _attention.attend,
        q,
        k,
        v,
        {**options, "dropout_p": dropout_p},
        {**packing, **dropout_scaling(dropout_p)},
        bool(deterministic),
    )
    if not return_attn_probs:
        return attend()
    return _signed_probs.beside(
        lambda: attend(return_lse=True), lambda: probabilities(q, k, options=options), q, dropout_p
    )
