"""Attention sinks: one more logit in each row's denominator."""

import torch
from torch import Tensor


def split_sinks(sinks: Tensor | None, q: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """As `[H]`, which the kernels take, or else as `[B, H, Sq]`."""
    if sinks is None or sinks.dim() == 1:
        return sinks, None
    batch, queries, heads, _ = q.shape
    rows = (batch, heads, queries, 1)
    if sinks.dim() != 4 or any(n not in (1, m) for n, m in zip(sinks.shape, rows, strict=True)):
        raise ValueError(
            f"sinks got shape {list(sinks.shape)}; it takes [{heads}], or one that broadcasts to "
            f"{list(rows)}"
        )
    return None, sinks[..., 0]


def with_row_sinks(
    sinks: Tensor, lse: Tensor, out: Tensor, probs: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """A sink leaves the keys `exp(lse) / (exp(lse) + exp(sink))` of their weight."""
    # The bound keeps a row that sees nothing, and has a sink of -inf, from NaN.
    share = torch.sigmoid(lse.clamp_min(torch.finfo(lse.dtype).min) - sinks)[..., None]
    out = (out * share.transpose(1, 2)).to(out.dtype)
    return out, None if probs is None else (probs * share).to(probs.dtype)
