"""What warpmax computes, in plain PyTorch around `torch.softmax`: slow, and easy to read.

It works in its input's own type, so float64 input gives the reference and other input the baseline.
The derivatives that have no kernel run it on tiles.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._arguments import Align, Window, working_type
from ._compact_masks import in_hidden_blocks, outside_ranges
from ._window import key_offsets, outside


def scores(
    x: Tensor,
    *,
    scale: float = 1.0,
    hide: Tensor | None = None,
    ranges: Tensor | None = None,
    hide_blocks: Tensor | None = None,
    block_size: tuple[int, int] | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: Align | int = "bottom_right",
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    """The scores that enter the softmax, with -inf where hidden."""
    left, right = window or (None, None)
    band = (left, 0 if causal else right)

    def offsets() -> Tensor:
        queries, keys = (1, 1, *x.shape)[-2:]
        return key_offsets(queries, keys, align, x.device).reshape(x.shape[-2:])

    hidden = x == -torch.inf
    if bias is not None:
        hidden = hidden | (bias == -torch.inf)
    if hide is not None:
        hidden = hidden | hide.bool()
    if ranges is not None:
        hidden = hidden | outside_ranges(ranges, 0, x.shape[-1])
    if hide_blocks is not None and block_size is not None:
        hidden = hidden | in_hidden_blocks(hide_blocks, block_size, *map(range, x.shape[-2:]))
    if any(bound is not None for bound in band):
        hidden = hidden | outside(band, 0, offsets())

    score = x.masked_fill(hidden, 0) * scale
    if softcap is not None:
        score = softcap * torch.tanh(score / softcap)
    if bias is not None:
        score = score + bias.to(x.dtype)
    if alibi_slopes is not None:
        score = score - (_per_head(alibi_slopes, x) * offsets().abs()).to(x.dtype)
    return score.masked_fill(hidden, -torch.inf)


def transform_derivatives(x: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """The first and the second derivative of `transform_score` at the scaled `x`, if there is one.

    Each transform, in the order in which they apply, takes the last one's score and chains both.
    """
    if "softcap" not in options:
        return None
    unit = torch.tanh(x * (options["scale"] / options["softcap"]))
    first = 1 - unit * unit
    return first, first * unit * (-2 / options["softcap"])


def score_derivative(x: Tensor, shows: Tensor, options: dict[str, Any]) -> Tensor | float:
    """By `x`, in the working precision. It is finite where `shows` is False."""
    if "softcap" not in options:
        return options["scale"]
    found = transform_derivatives(x.to(working_type(x)).where(shows, 0), options)
    assert found is not None
    return found[0] * options["scale"]


def probabilities(score: Tensor, sink: Tensor | None = None) -> Tensor:
    """Softmax over the last dimension, with zeros where `score` is -inf."""
    rows = _with_sink(torch.atleast_1d(score), sink)
    hidden = rows == -torch.inf
    rows = rows.masked_fill(hidden.all(-1, keepdim=True), 0)
    y = torch._softmax(rows, -1, False).masked_fill(hidden, 0)  # the switch takes torch.softmax
    return (y if sink is None else y[..., :-1]).reshape(score.shape)


def products(q: Tensor, k: Tensor) -> Tensor:
    """`[B, H, Sq, Sk]`, where each key head serves a group of query heads."""
    groups = q.unflatten(2, (k.shape[2], q.shape[2] // k.shape[2]))
    return torch.einsum("bqhgd,bkhd->bhgqk", groups, k).flatten(1, 2)


def weighted_values(probs: Tensor, v: Tensor) -> Tensor:
    groups = probs.unflatten(1, (v.shape[2], probs.shape[1] // v.shape[2]))
    return torch.einsum("bhgqk,bkhd->bqhgd", groups, v).flatten(2, 3)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    sink: Tensor | None = None,
    dropout_factor: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """`out`, `lse` and `probs`. `dropout_factor` multiplies the probabilities."""
    x = products(q, k)
    score = scores(x, scale=q.shape[-1] ** -0.5 if scale is None else scale, **options)
    probs = probabilities(score, sink)
    if dropout_factor is not None:
        probs = probs * dropout_factor.to(probs.dtype)
    return weighted_values(probs, v), log_sum_exp(score, sink), probs


def log_sum_exp(score: Tensor, sink: Tensor | None = None) -> Tensor:
    score = _with_sink(score, sink)
    empty = (score == -torch.inf).all(-1)
    return score.masked_fill(empty[..., None], 0).logsumexp(-1).masked_fill(empty, -torch.inf)


def per_head_shape(shape: Sequence[int], x: Tensor) -> tuple[int, ...]:
    """`[H]` or `[B, H]`, as it broadcasts against the scores `x`."""
    return (*shape, 1, 1)[max(len(shape) + 2 - x.dim(), 0) :]


def _with_sink(score: Tensor, sink: Tensor | None) -> Tensor:
    """The sink is `[H]`, or has one number for each row."""
    if sink is None:
        return score
    column = _per_head(sink, score) if sink.dim() == 1 else sink[..., None]
    return torch.cat([score, column.to(score.dtype).expand(*score.shape[:-1], 1)], -1)


def _per_head(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(per_head_shape(values.shape, x))
