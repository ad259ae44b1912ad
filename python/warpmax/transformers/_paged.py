"""The attention function of continuous batching, whose requests lie end to end in one row.

A batch in which every request decodes comes with a block table, and we append to the cache and
read it in place. For any other, transformers gathers the requests' keys.
"""

from typing import Any

from torch import Tensor, nn

from .._attention import attention_varlen
from .._cache import attention_cached
from ._forward import is_batch_invariant, layer_inputs


def paged_attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    cache: Any = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From `[1, H, T, D]` to `[1, T, H, D]`. The model is in eval mode, and its requests causal."""
    if others.get("cu_seq_lens_q") is None or "write_index" not in others:
        raise ValueError(
            f"{type(module).__name__} was called without the inputs of continuous batching, which "
            "is running on this model. Stop its manager before you call the model"
        )
    unserved = {name: value for name, value in others.items() if name != "block_table"}
    scaling, sinks = layer_inputs(module, scaling, s_aux if sinks is None else sinks, unserved)
    if cache is not None:
        key, value, sliding_window = _update(cache, module.layer_idx, key, value, others)

    q, k, v = (tokens[0].transpose(0, 1) for tokens in (query, key, value))
    options: dict[str, Any] = {
        "scale": scaling,
        "causal": True,
        "window": None if sliding_window is None else (sliding_window - 1, 0),
        "softcap": softcap or None,
        "sink": sinks,
        "batch_invariant": is_batch_invariant(module),
    }
    offsets = others["cu_seq_lens_q"], others["cu_seq_lens_k"]
    longest = others["max_length_q"], others["max_length_k"]
    if others.get("block_table") is None:
        return attention_varlen(q, k, v, *offsets, *longest, **options)[None], None
    # The requests that pad a batch have no query, and so touch no page.
    out = attention_cached(
        q,
        others["k_cache"],
        others["v_cache"],
        (offsets[1] - offsets[0]).diff(),
        page_table=others["block_table"],
        k=k,
        v=v,
        cu_seqlens_q=offsets[0],
        max_seqlen_q=longest[0],
        **options,
    )
    return out[None], None


def _update(
    cache: Any, layer: Any, key: Tensor, value: Tensor, others: dict[str, Any]
) -> tuple[Tensor, Tensor, int | None]:
    """transformers 5.17 leaves to attention what later releases do in the layer.

    Returns the keys, the values and the layer's window, and makes `others` as those releases do.
    """
    window = None if cache.sliding_windows[layer] == 1 else cache.sliding_windows[layer]
    kind = "full_attention" if window is None else "sliding_attention"
    offsets, longest = others["cu_seq_lens_k"], others["max_seqlen_k"]
    if isinstance(offsets, dict):
        offsets, longest = offsets[kind], longest[kind]
    others.update(cu_seq_lens_k=offsets, max_length_q=others["max_seqlen_q"], max_length_k=longest)
    if others.get("block_table") is None:
        gathered = cache.update(key, value, layer, others["read_index"], others["write_index"])
        key, value = (tokens.transpose(0, 1)[None] for tokens in gathered)
    else:
        group, place = cache.layer_index_to_group_indices[layer]
        others["block_table"] = others["block_table"][group]
        others["k_cache"] = cache.key_cache[place].unflatten(0, (-1, cache.block_size))
        others["v_cache"] = cache.value_cache[place].unflatten(0, (-1, cache.block_size))
    return key, value, window
