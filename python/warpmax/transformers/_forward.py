"""The attention function, which each layer of a model calls."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.output_capturing import _active_collector

from .._attention import attention, attention_varlen
from .._context_parallel import refuse_context_parallelism
from .._sdpa import hidden_by
from ._bias import kernel_bias
from ._causal_flag import flag_counts_in_layer
from ._mask import Documents, Mask
from ._packing import (
    attends_over_text,
    given_documents,
    in_every_row,
    marking_positions,
    packed_by,
    parted_by,
    shared_by_layers,
)
from ._paged import attend_to_requests, is_continuous_batch
from ._refusals import layer_uses, refuse_what_is_not_served
from ._sinks import split_sinks, with_row_sinks

_Results = tuple[Tensor, Tensor | None, Tensor | None]  # out, lse and the attention maps


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    sinks: Tensor | None = None,
    offsets_of_each_row: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """From `[B, H, S, D]` to `[B, S, H, D]`, and the attention maps if they are wanted.

    As for "eager", a mask says all that is hidden. Only without one do `is_causal` and
    `sliding_window` count. `offsets_of_each_row` comes from a tower's layer; see `_towers`.
    """
    refuse_context_parallelism(query)
    uses = layer_uses(module)
    refuse_what_is_not_served(module, uses, others)
    if scaling is None and "scaling" in uses.attributes:
        scaling = getattr(module, "scaling", None)
    if sinks is None:
        sinks = s_aux
    if sinks is None and "sinks" in uses.attributes:
        sinks = getattr(module, "sinks", None)
    # A setting of the config, since `generate_batch` passes on no keywords.
    invariant = bool(getattr(getattr(module, "config", None), "batch_invariant_attention", False))
    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap or None,
        "batch_invariant": invariant,
    }
    if is_continuous_batch(others):
        if position_bias is not None:
            raise ValueError("position_bias got a tensor; continuous batching takes None")
        options["sink"] = sinks
        return attend_to_requests(
            module, query, key, value, sliding_window, others, **options
        ), None

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    bias = None if position_bias is None else kernel_bias(position_bias, q)
    head_sinks, row_sinks = split_sinks(sinks, q)

    is_own = offsets_of_each_row or "cu_seq_lens_q" in uses.passed or attends_over_text(module)
    given = given_documents(others, q, k) if is_own else None
    if given is not None and offsets_of_each_row and batch > 1:
        given = in_every_row(given, batch, queries)
    documents = given
    shape = (batch, 1, queries, keys)
    has_no_mask = attention_mask is None
    if attention_mask is None:
        if is_causal is None:
            is_causal = getattr(module, "is_causal", False) and flag_counts_in_layer(type(module))
        attention_mask = _mask_from_flags(q, k, is_causal, sliding_window)
    elif isinstance(attention_mask, Mask):
        attention_mask = attention_mask.current()
    if isinstance(attention_mask, Mask):
        mask = attention_mask
        fits = _fits(mask, batch, queries, keys)
        positions = marking_positions(others, mask) if fits and documents is None else None
        if positions is not None:
            mask = shared_by_layers(mask, positions, module) if has_no_mask else mask
            mask = packed_by(positions, mask)
        documents = documents or mask.documents
    elif attention_mask.dtype == torch.bool:
        mask = Mask(shape, q.dtype, q.device, hide=hidden_by(attention_mask))
    elif attention_mask.is_floating_point():
        mask = Mask(shape, q.dtype, q.device)
        added = attention_mask if bias is None else attention_mask + bias
        bias = added if added.dtype in (q.dtype, torch.float32) else added.float()
    else:
        raise TypeError(
            f"attention_mask got {attention_mask.dtype}; "
            "it takes torch.bool with True = keep, or floats to add"
        )

    wants_maps = bool(output_attentions) or _maps_are_recorded()
    options |= {
        "sink": head_sinks,
        "dropout_p": dropout if dropout and module.training else 0.0,
        "deterministic": bool(deterministic),
        "return_lse": row_sinks is not None,
    }
    is_band = mask.hide is None and mask.ranges is None
    if documents is not None and is_band and bias is None and not wants_maps:
        out, lse, maps = _attend_within(documents, q, k, v, window=mask.window, **options)
    else:
        rules: dict[str, Any] = {"hide": mask.hide, "bias": bias}
        if documents is None:
            rules |= {"ranges": mask.ranges, "window": mask.window, "align": mask.align}
        else:
            rules["ranges"] = parted_by(documents, mask, (batch, queries, keys))
        out, lse, maps = _attend(q, k, v, return_probs=wants_maps, **rules, **options)
    if row_sinks is None or lse is None:
        return out, maps
    return with_row_sinks(row_sinks, lse, out, maps)


def _attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> _Results:
    results = attention(q, k, v, **options)
    if isinstance(results, Tensor):
        return results, None, None
    lse = results[1] if options["return_lse"] else None
    return results[0], lse, results[-1] if options["return_probs"] else None


def _attend_within(
    documents: Documents, q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> _Results:
    rows = q.shape[:2]
    q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    results = attention_varlen(q, k, v, *documents, **options)
    if isinstance(results, Tensor):
        return results.unflatten(0, rows), None, None
    out, lse = results
    return out.unflatten(0, rows), lse.unflatten(1, rows).transpose(0, 1), None


def _mask_from_flags(
    q: Tensor, k: Tensor, causal: bool, sliding_window: int | tuple[int, int] | None
) -> Mask:
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    if isinstance(sliding_window, tuple):  # flash-attn's bounds, with -1 for none
        left, right = (None if bound < 0 else bound for bound in sliding_window)
    else:
        left = right = None if sliding_window is None else sliding_window - 1
    mask = Mask((batch, 1, queries, keys), q.dtype, q.device, (left, 0 if causal else right))
    if causal and queries > 1:
        mask.align = "top_left"  # any further keys are a static cache's empty slots
    if batch == 1 and queries > 1 and (queries == keys or (causal and queries < keys)):
        mask.may_be_packed = True
    return mask


def _fits(mask: Mask, batch: int, queries: int, keys: int) -> bool:
    """Whether `mask` was made for these scores. Raises if not, unless it serves them as well."""
    mask_batch, _, mask_queries, mask_keys = mask.shape
    # A mask of padding alone has equal rows, and some models use it for other queries.
    any_queries = mask.window == (None, None) and mask.documents is None and mask.ranges is None
    any_keys = any_queries and mask.hide is None
    if (mask_keys != keys and not any_keys) or (mask_queries != queries and not any_queries):
        raise ValueError(
            f"attention_mask was made for {mask_queries} queries and {mask_keys} keys, and this "
            f"layer has {queries} and {keys}. Use another attn_implementation for this model"
        )
    return (mask_batch, mask_queries, mask_keys) == (batch, queries, keys)


def _maps_are_recorded() -> bool:
    """GPT-2 and others keep `output_attentions` from their layers, and record through hooks."""
    if torch.compiler.is_compiling() and not _active_collector.compiling:
        return False  # a layer that is compiled alone cannot read the context variable
    recorded = _active_collector.get()
    return bool(recorded) and any(name.endswith("attentions") for name in recorded)
