"""Attention in continuous batching, whose requests lie end to end in one row.

A batch in which every request decodes comes with a block table, and we append to the cache and
read it in place. For any other, transformers gathers the requests' keys.
"""

from typing import Any

from torch import Tensor

from .._attention import attention_varlen
from .._cache import attention_cached


def is_continuous_batch(keywords: dict[str, Any]) -> bool:
    return "write_index" in keywords


def attend_to_requests(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: Any,
    inputs: dict[str, Any],
    **options: Any,
) -> Tensor:
    """From `[1, H, T, D]` to `[1, T, H, D]`. `inputs` has the keywords that describe the batch."""
    window = _window_of(layer) if window is None else window
    if inputs.get("cache") is not None:
        key, value = _update_cache(inputs["cache"], layer.layer_idx, key, value, inputs)
    q, k, v = (tokens[0].transpose(0, 1) for tokens in (query, key, value))
    options |= {"causal": True, "window": None if window is None else (window - 1, 0)}
    offsets = inputs["cu_seq_lens_q"], inputs["cu_seq_lens_k"]
    longest = inputs["max_length_q"], inputs["max_length_k"]
    if inputs.get("block_table") is None:
        return attention_varlen(q, k, v, *offsets, *longest, **options)[None]
    # The requests that pad a batch have no query, and so touch no page.
    return attention_cached(
        q,
        inputs["k_cache"],
        inputs["v_cache"],
        (offsets[1] - offsets[0]).diff(),
        page_table=inputs["block_table"],
        k=k,
        v=v,
        cu_seqlens_q=offsets[0],
        max_seqlen_q=longest[0],
        **options,
    )[None]


def _window_of(layer: Any) -> int | None:
    """As the cache reads it from the config. Some layers leave theirs to the mask."""
    kinds = getattr(layer.config, "layer_types", None)
    if kinds is not None and kinds[layer.layer_idx] != "sliding_attention":
        return None
    return getattr(layer.config, "sliding_window", None)


def _update_cache(
    cache: Any, layer: int, key: Tensor, value: Tensor, inputs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """transformers 5.17 leaves to attention what later releases do in the layer.

    Returns the keys and values to attend with, and makes `inputs` as those releases do.
    """
    kind = "full_attention" if cache.sliding_windows[layer] == 1 else "sliding_attention"
    offsets, longest = inputs["cu_seq_lens_k"], inputs["max_seqlen_k"]
    if isinstance(offsets, dict):
        offsets, longest = offsets[kind], longest[kind]
    inputs.update(cu_seq_lens_k=offsets, max_length_q=inputs["max_seqlen_q"], max_length_k=longest)
    if inputs.get("block_table") is None:
        gathered = cache.update(key, value, layer, inputs["read_index"], inputs["write_index"])
        key, value = (tokens.transpose(0, 1)[None] for tokens in gathered)
    else:
        group, place = cache.layer_index_to_group_indices[layer]
        inputs["block_table"] = inputs["block_table"][group]
        inputs["k_cache"] = cache.key_cache[place].unflatten(0, (-1, cache.block_size))
        inputs["v_cache"] = cache.value_cache[place].unflatten(0, (-1, cache.block_size))
    return key, value
