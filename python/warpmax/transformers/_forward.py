"""The attention function, which each layer of a model calls."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.output_capturing import _active_collector

from .._arguments import Align, Window
from .._attention import attention, attention_varlen
from .._sdpa import hidden_by
from ._bias import kernel_bias
from ._make_mask import packed_by
from ._mask import Documents, Mask

# A layer passes on every keyword that its model was called with, and most mean nothing to
# attention. These would change its result.
_NOT_SERVED = {
    "block_indices": "sparse attention by index",
    "indices": "sparse attention by index",
    "block_table": "paged cache",
    "cache": "paged cache",
    "head_mask": "head mask",
}


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """From `[B, H, S, D]` to `[B, S, H, D]`, and the attention maps if they are wanted.

    As for "eager", a mask says all that is hidden. Only without one do `is_causal` and
    `sliding_window` count.
    """
    for name in others:
        if name in _NOT_SERVED and others[name] is not None:
            raise ValueError(
                f"{name} got a value; it takes None, as warpmax has no {_NOT_SERVED[name]}. "
                "Use another attn_implementation for this model"
            )
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    bias = None if position_bias is None else kernel_bias(position_bias, q)

    window: Window = (None, None)
    align: Align = "bottom_right"
    hide = None
    documents = _given_documents(others, q, k)
    if isinstance(attention_mask, Mask):
        attention_mask = attention_mask.current()
    if isinstance(attention_mask, Mask):
        mask = attention_mask
        _check_fits(mask, queries, keys)
        if mask.may_be_packed and documents is None and others.get("use_cache") is False:
            positions = others.get("position_ids")
            mask = mask if positions is None else packed_by(positions, mask)
        window, align, hide = mask.window, mask.align, mask.hide
        documents = documents or mask.documents
    elif attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        reach = None if sliding_window is None else sliding_window - 1
        window = (reach, 0 if causal else reach)
        if causal and queries > 1:
            align = "top_left"  # any further keys are a static cache's empty slots
    elif attention_mask.dtype == torch.bool:
        hide = hidden_by(attention_mask)
    elif attention_mask.is_floating_point():
        added = attention_mask if bias is None else attention_mask + bias
        bias = added if added.dtype in (q.dtype, torch.float32) else added.float()
    else:
        raise TypeError(
            f"attention_mask got {attention_mask.dtype}; "
            "it takes torch.bool with True = keep, or floats to add"
        )

    wants_maps = bool(output_attentions) or _maps_are_recorded()
    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap or None,
        "sink": s_aux,
        "dropout_p": dropout if dropout and module.training else 0.0,
        "deterministic": bool(deterministic),
    }
    if documents is not None:
        if hide is None and bias is None and not wants_maps:
            q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
            out = attention_varlen(q, k, v, *documents, window=window, **options)
            return out.unflatten(0, (batch, queries)), None
        apart = documents.hidden(batch, queries, keys, window)
        window, hide = (None, None), apart if hide is None else apart | hide

    results = attention(
        q,
        k,
        v,
        hide=hide,
        bias=bias,
        window=window,
        align=align,
        return_probs=wants_maps,
        **options,
    )
    return results if wants_maps else (results, None)


def _check_fits(mask: Mask, queries: int, keys: int) -> None:
    _, _, mask_queries, mask_keys = mask.shape
    # A mask of padding alone has equal rows, and some models use it for other queries.
    any_queries = mask.window == (None, None) and mask.documents is None
    if mask_keys != keys or (mask_queries != queries and not any_queries):
        raise ValueError(
            f"attention_mask was made for {mask_queries} queries and {mask_keys} keys, and this "
            f"layer has {queries} and {keys}. Use another attn_implementation for this model"
        )


def _maps_are_recorded() -> bool:
    """GPT-2 and others keep `output_attentions` from their layers, and record through hooks."""
    if torch.compiler.is_compiling() and not _active_collector.compiling:
        return False  # a layer that is compiled alone cannot read the context variable
    recorded = _active_collector.get()
    return bool(recorded) and any(name.endswith("attentions") for name in recorded)


def _given_documents(others: dict[str, Any], q: Tensor, k: Tensor) -> Documents | None:
    offsets_q, offsets_k = others.get("cu_seq_lens_q"), others.get("cu_seq_lens_k")
    if offsets_q is None and offsets_k is None:
        return None
    if not isinstance(offsets_q, Tensor) or not isinstance(offsets_k, Tensor):
        raise TypeError(
            f"cu_seq_lens_q and cu_seq_lens_k got {type(offsets_q).__name__} and "
            f"{type(offsets_k).__name__}; they take two tensors, or neither"
        )
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    if batch > 1 and queries != keys:
        raise ValueError(
            f"cu_seq_lens_q got a batch of {batch} rows with {queries} queries and {keys} keys; "
            "it takes one row, or as many keys as queries"
        )
    longest_q = _longest(others.get("max_length_q"), batch * queries)
    longest_k = _longest(others.get("max_length_k"), batch * keys)
    return Documents(offsets_q, offsets_k, longest_q, longest_k).to(q.device)


def _longest(given: int | Tensor | None, tokens: int) -> int:
    """Reading a tensor would wait for the device in every layer, and a loose bound is as right."""
    return tokens if given is None or isinstance(given, Tensor) else given
