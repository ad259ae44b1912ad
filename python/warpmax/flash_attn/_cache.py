"""flash-attn's functions over a key-value cache."""

from typing import Any

import torch
from torch import Tensor

from .. import _arguments
from .._cache import attend_cached
from .._ops.op import Results
from .._ops.options import Arguments
from ._options import check_per_sequence, dropout_rate, integer, score_options
from ._rotation import rotated

_VECTOR_FEATURES = 8  # a GPU's kernels take a multiple of these, but in fp64


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` to the cache in place, and attends over it. No result has a gradient.

    Args:
        rotary_cos: `[positions, angles]`. It turns `k` from position `cache_seqlens` on, and `q`
            too. Without the causal rule or a window, all queries take that first position.
        cache_seqlens: The slots in use before the call, left padding included. None: all.
        cache_batch_idx: `[B]`, int32: the cache's row for each sequence.
        cache_leftpad: `[B]`: how many slots come before each sequence's first key.
        block_table: The `page_table` of `warpmax.attention_cached`.
        num_splits: 0 splits the keys by the call's lengths. A positive count fixes the splits, as
            `batch_invariant=True` does.

    Example:
        >>> k_cache, v_cache = torch.zeros(1, 8, 1, 4), torch.full((1, 8, 1, 1), 2.0)
        >>> q = k = torch.zeros(1, 1, 1, 4)
        >>> v = torch.full((1, 1, 1, 1), 4.0)
        >>> flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=1).flatten()
        tensor([3.])
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    _arguments.check_optional_tensors(block_table=block_table)
    arguments = _detached(
        {"q": q, "k_cache": k_cache, "v_cache": v_cache},
        k=k,
        v=v,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        page_table=block_table,
    )
    for name in ("q", "k_cache", "v_cache"):
        if arguments[name].dim() != 4:
            raise ValueError(f"{name} got shape {list(arguments[name].shape)}; it takes four sizes")
    if block_table is None and cache_batch_idx is None:  # a cache may have rows to spare
        arguments |= {name: arguments[name][: len(q)] for name in ("k_cache", "v_cache")}
    lengths = arguments["lengths"] = _lengths(cache_seqlens, arguments)
    arguments["batch_invariant"] = integer(num_splits, "num_splits") > 0
    if rotary_cos is not None or rotary_sin is not None:
        has_band = options["causal"] or options["window"] != (None, None)
        arguments |= _turned(arguments, (rotary_cos, rotary_sin, rotary_interleaved), has_band)

    results = _attend(arguments, options)
    out, lse = results["out"], results["lse"]
    if block_table is not None and k is not None:
        # transformers pads its batches with sequences whose new key brings their length to 0.
        is_empty = (lengths == -k.shape[1]).view(-1, 1, 1)
        out.masked_fill_(is_empty.unsqueeze(-1), 0)
        lse = lse.masked_fill(is_empty, -torch.inf) if return_softmax_lse else lse
    return (out, lse) if return_softmax_lse else out


def attend_to_pages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Arguments,
    block_table: Tensor,
    options: Arguments,
    dropout_p: float,
    leftpad_k: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """The `out` and `lse` of a ragged batch whose `k` and `v` are pages."""
    if dropout_rate(dropout_p) != 0:
        raise ValueError(f"dropout_p got {dropout_p}; with a block_table it takes 0")
    _arguments.check_tensor(block_table, "block_table")
    for name, tensor in (("k", k), ("v", v)):
        _arguments.check_tensor(tensor, name)
    offsets = packing["cu_seqlens_k"]
    if offsets.dim() != 1 or offsets.shape != packing["cu_seqlens_q"].shape:
        raise ValueError(
            f"cu_seqlens_k got shape {list(offsets.shape)}; it takes cu_seqlens_q's, "
            "with one more offset than there are sequences"
        )
    lengths = packing["seqused_k"] if "seqused_k" in packing else offsets.diff()
    arguments = _detached(
        {"q": q, "k_cache": k, "v_cache": v},
        lengths=lengths,
        page_table=block_table,
        cache_leftpad=leftpad_k,
        cu_seqlens_q=packing["cu_seqlens_q"],
    )
    arguments |= {"max_seqlen_q": packing["max_seqlen_q"], "batch_invariant": batch_invariant}
    results = _attend(arguments, options)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (q, k, v)):
        return _WithoutDerivative.apply(results["out"], q, k, v), results["lse"]
    return results["out"], results["lse"]


class _WithoutDerivative(torch.autograd.Function):
    """flash-attn takes inputs that require a gradient, so only a backward pass may raise."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        raise NotImplementedError("attention with a block_table has no derivative")


def _detached(required: dict[str, Tensor], **optional: Tensor | None) -> Arguments:
    tensors = required | {name: value for name, value in optional.items() if value is not None}
    for name, tensor in tensors.items():
        _arguments.check_tensor(tensor, name)
    return {name: t.detach() if t.requires_grad else t for name, t in tensors.items()}


def _lengths(cache_seqlens: int | Tensor | None, arguments: Arguments) -> Tensor:
    q, table = arguments["q"], arguments.get("page_table")
    if isinstance(cache_seqlens, Tensor):
        check_per_sequence(cache_seqlens, "cache_seqlens", len(q))
        return cache_seqlens
    if cache_seqlens is not None:
        length = integer(cache_seqlens, "cache_seqlens")
    elif "k" in arguments:
        raise ValueError("cache_seqlens got None; with k it takes where the new keys go")
    else:
        pages = 1 if table is None or table.dim() != 2 else table.shape[1]
        length = pages * arguments["k_cache"].shape[1]
    return q.new_full(q.shape[:1], length, dtype=torch.int64)


def _turned(arguments: Arguments, rotation: tuple[Any, Any, bool], has_band: bool) -> Arguments:
    if "k" not in arguments:
        raise ValueError("k got None; with rotary_cos it takes the new keys")
    _arguments.check_tensor(rotation[0], "rotary_cos")
    _arguments.check_tensor(rotation[1], "rotary_sin")
    q, lengths = arguments["q"], arguments["lengths"]
    queries = q if has_band else q.flatten(1, 2).unsqueeze(1)  # as the heads of one token
    return {
        "q": rotated(queries, *rotation, lengths).reshape(q.shape),
        "k": rotated(arguments["k"], *rotation, lengths),
    }


def _attend(arguments: Arguments, options: Arguments) -> Results:
    """As in flash-attn, a cache whose heads are no whole vectors is copied, and copied back."""
    q, caches = arguments["q"], {name: arguments[name] for name in ("k_cache", "v_cache")}
    if (table := arguments.get("page_table")) is not None and table.dtype != torch.int32:
        raise TypeError(f"block_table got {table.dtype}; it takes torch.int32")
    sizes = [cache.shape[-1] for cache in caches.values() if cache.dim() > 0]
    if not q.is_cuda or q.element_size() > 4 or all(s % _VECTOR_FEATURES == 0 for s in sizes):
        return attend_cached(arguments, options)
    padded = {
        name: torch.nn.functional.pad(tensor, (0, -tensor.shape[-1] % _VECTOR_FEATURES))
        for name, tensor in arguments.items()
        if name in ("q", "k", "v", *caches)
    }
    scale = q.shape[-1] ** -0.5 if options["scale"] is None else options["scale"]
    results = attend_cached(arguments | padded, options | {"scale": scale})
    if "k" in arguments:
        for name, cache in caches.items():
            cache.copy_(padded[name][..., : cache.shape[-1]])
    return results | {"out": results["out"][..., : sizes[-1]]}
