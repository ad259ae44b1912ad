"""`torch.nn.functional.scaled_dot_product_attention`, over `attention`."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from . import _arguments, _jagged
from ._attention import attend
from ._context_parallel import attend_across_ranks, in_context_parallel


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention with PyTorch's signature and conventions.

    `query`, `key` and `value` may all be jagged nested tensors, and then there is no `attn_mask`.

    Args:
        query: `[..., H, Sq, D]`. The dimensions before the last two broadcast.
        key: `[..., Hk, Sk, D]`.
        value: `[..., Hk, Sk, Dv]`.
        attn_mask: Broadcasts to `[..., H, Sq, Sk]`: bool with True = keep, or floats to add. Or
            `causal_upper_left` or `causal_lower_right` of `torch.nn.attention.bias`.
        is_causal: Hides the keys `j > i` from query `i`, besides what `attn_mask` hides.
        enable_gqa: Lets `Hk` be any divisor of `H`.

    Example:
        >>> query = key = torch.zeros(1, 1, 2, 4)
        >>> value = torch.tensor([2.0, 4.0]).view(1, 1, 2, 1)
        >>> warpmax.scaled_dot_product_attention(query, key, value, is_causal=True).flatten()
        tensor([2., 3.])
    """
    _check_tokens(query, "query")
    _check_tokens(key, "key")
    _check_tokens(value, "value")
    nested = query if query.is_nested or key.is_nested or value.is_nested else None
    ragged: dict[str, Any] = {}
    if nested is not None:
        query, key, value, ragged = _jagged.unpacked(query, key, value, attn_mask)
    is_causal = _arguments.flag(is_causal, "is_causal")
    enable_gqa = _arguments.flag(enable_gqa, "enable_gqa")
    scale, dropout_p = _arguments.unwrapped(scale), _arguments.unwrapped(dropout_p)
    options: dict[str, Any] = {"causal": is_causal, "align": "top_left"}
    if attn_mask is not None and _is_causal_bias(attn_mask):
        options = _causal_bias_options(attn_mask, is_causal, query, key)
        attn_mask = None

    options["scale"], options["dropout_p"] = scale, dropout_p
    if in_context_parallel(query):
        if (
            attn_mask is not None
            or nested is not None
            or not _is_plain(query, key, value, enable_gqa)
        ):
            raise NotImplementedError(
                "inside PyTorch's context_parallel, warpmax takes dense [B, H, S, D] tensors that "
                "need no broadcasting, and no tensor as attn_mask"
            )
        return _no_view_if_compiled(attend_across_ranks(query, key, value, options))

    leading = None
    if not _is_plain(query, key, value, enable_gqa):
        leading, query, key, value = _in_four_dimensions(query, key, value, enable_gqa)
    if attn_mask is not None:
        options.update(_mask_options(attn_mask, query, key, leading))
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if ragged:
        out = attend(q.squeeze(0), k.squeeze(0), v.squeeze(0), options, ragged).transpose(0, 1)
    else:
        out = attend(q, k, v, options, {}).transpose(1, 2)
        out = out if leading is None else out.reshape(*leading, *out.shape[2:])
    return _no_view_if_compiled(out) if nested is None else _jagged.nested_like(nested, out)


def _no_view_if_compiled(out: Tensor) -> Tensor:
    """A compiled function that returns a view and its `detach()` gets the second wrong.

    Inductor drops the copy again.
    """
    return out.clone() if _arguments.is_compiled() else out


def hidden_by(keep: Tensor) -> Tensor:
    """`~keep`, without writing out what was broadcast."""
    return ~_unexpanded(keep)


def _unexpanded(tensor: Tensor) -> Tensor:
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _check_tokens(tensor: Tensor, name: str) -> None:
    _arguments.check_tensor(tensor, name)
    if tensor.dim() < 2:
        raise ValueError(f"{name} got shape {list(tensor.shape)}; it takes [..., tokens, size]")


def _is_causal_bias(mask: Tensor) -> bool:
    if type(mask) is Tensor:
        return False
    module = sys.modules.get("torch.nn.attention.bias")  # slow to import, and its users have
    return module is not None and isinstance(mask, module.CausalBias)


def _causal_bias_options(bias: Any, is_causal: bool, query: Tensor, key: Tensor) -> dict[str, Any]:
    if is_causal:
        raise ValueError("is_causal got True; with a CausalBias as attn_mask it takes False")
    lengths = (query.shape[-2], key.shape[-2])
    if (bias.seq_len_q, bias.seq_len_kv) != lengths:
        raise ValueError(
            f"attn_mask got a CausalBias for the lengths {(bias.seq_len_q, bias.seq_len_kv)}; "
            f"it takes one for {lengths}"
        )
    upper_left = bias.variant.name == "UPPER_LEFT"
    return {"causal": True, "align": "top_left" if upper_left else "bottom_right"}


def _is_plain(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    q, k, v = query.shape, key.shape, value.shape
    return (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (enable_gqa or q[1] == k[1])
    )


def _in_four_dimensions(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor]:
    """The result's dimensions before the last two, and the inputs with one batch dimension."""
    shapes = [t.shape[:-2] for t in (query, key, value)]
    got = f"query, key and value got the shapes {[list(t.shape) for t in (query, key, value)]}"
    heads, key_heads, value_heads = (shape[-1] if shape else 1 for shape in shapes)
    if enable_gqa:
        if not key_heads or not value_heads or heads % key_heads or heads % value_heads:
            raise ValueError(f"{got}; the heads of key and value must divide those of query")
        shapes = [torch.Size((*shape[:-1], heads)) if shape else shape for shape in shapes]
    try:
        leading = tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        hint = "" if enable_gqa else ". Grouped heads need enable_gqa=True"
        raise ValueError(f"{got}; all but their last two dimensions must broadcast{hint}") from None

    *batch, heads = leading or (1,)
    shared = key_heads if key_heads == value_heads else heads
    key, value = (
        t if count in (1, shared) else t.repeat_interleave(shared // count, -3)
        for t, count in ((key, key_heads), (value, value_heads))
    )
    query, key, value = (
        t.expand(*batch, count, -1, -1).reshape(math.prod(batch), count, *t.shape[-2:])
        for t, count in ((query, heads), (key, shared), (value, shared))
    )
    return leading, query, key, value


def _mask_options(
    mask: Tensor, query: Tensor, key: Tensor, leading: tuple[int, ...] | None
) -> dict[str, Tensor]:
    _arguments.check_tensor(mask, "attn_mask")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(
            f"attn_mask got {mask.dtype}; it takes torch.bool with True = keep, or floats to add"
        )
    scores = (*(query.shape[:2] if leading is None else leading), query.shape[2], key.shape[2])
    _arguments.check_broadcasts(mask, "attn_mask", scores)
    name, mask = ("hide", hidden_by(mask)) if mask.dtype == torch.bool else ("bias", mask)
    if len(scores) > 4 and mask.dim() > 3:
        mask = mask.expand(*scores[:-3], -1, -1, -1).flatten(0, -4)
    return {name: mask}
