"""What `warpmax.softmax` computes, in plain PyTorch around `torch.softmax`: slow, and easy to read.

It works in `x`'s own type, so float64 input gives the reference and other input the baseline.
"""

import torch
from torch import Tensor

from ._arguments import Align, Window


def scores(
    x: Tensor,
    *,
    scale: float = 1.0,
    hide: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: Align = "bottom_right",
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    """The scores that enter the softmax, with -inf where hidden."""
    queries, keys = (1, 1, *x.shape)[-2:]
    diagonal = torch.arange(queries, device=x.device) + (
        0 if align == "top_left" else keys - queries
    )
    offset = (torch.arange(keys, device=x.device) - diagonal[:, None]).reshape(x.shape[-2:])

    hidden = x == -torch.inf
    if bias is not None:
        hidden = hidden | (bias == -torch.inf)
    if hide is not None:
        hidden = hidden | hide.bool()
    if causal:
        hidden = hidden | (offset > 0)
    left, right = window or (None, None)
    if left is not None:
        hidden = hidden | (offset < -left)
    if right is not None:
        hidden = hidden | (offset > right)

    score = x.masked_fill(hidden, 0) * scale
    if softcap is not None:
        score = softcap * torch.tanh(score / softcap)
    if bias is not None:
        score = score + bias.to(x.dtype)
    if alibi_slopes is not None:
        score = score - (_per_head(alibi_slopes, x) * offset.abs()).to(x.dtype)
    return score.masked_fill(hidden, -torch.inf)


def probabilities(score: Tensor, sink: Tensor | None = None) -> Tensor:
    """Softmax over the last dimension, with zeros where `score` is -inf."""
    rows = torch.atleast_1d(score)
    if sink is not None:
        column = _per_head(sink, rows).to(score.dtype).expand(*rows.shape[:-1], 1)
        rows = torch.cat([rows, column], -1)
    hidden = rows == -torch.inf
    y = torch.softmax(rows.masked_fill(hidden.all(-1, keepdim=True), 0), -1).masked_fill(hidden, 0)
    return (y if sink is None else y[..., :-1]).reshape(score.shape)


def _per_head(values: Tensor, x: Tensor) -> Tensor:
    shape = (*values.shape, 1, 1)
    return values.reshape(shape[max(len(shape) - x.dim(), 0) :])
