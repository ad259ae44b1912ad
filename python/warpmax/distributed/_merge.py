"""Joins attention over several sets of keys into attention over all of them."""

import torch
from torch import Tensor

from .._arguments import working_type
from .._ops.attention import MERGE
from ._layout import Run
from ._piece_call import tokens_in


def rounded_lse(large: Tensor, small: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`large + small` as the kernels hold a log-sum-exp: rounded, and what the rounding lost."""
    lse = (large + small).to(dtype)
    return lse, ((large - lse) + small).to(dtype).masked_fill(lse.isneginf(), 0)


class Merge:
    """A row's log-sum-exp is `peak + log(total)`, so that huge scores lose nothing."""

    def __init__(self, q: Tensor, v: Tensor) -> None:
        rows = (*q.shape[:-3], q.shape[-2], q.shape[-3])
        self.out = q.new_zeros((*q.shape[:-1], v.shape[-1]), dtype=working_type(q))
        self.peak = q.new_full(rows, -torch.inf, dtype=torch.float64)
        self.total = torch.zeros_like(self.peak)

    def add(self, queries: Run, out: Tensor, lse: Tensor, residual: Tensor) -> None:
        peak, total = (tokens_in(queries, rows, -1) for rows in (self.peak, self.total))
        so_far = {"sums": tokens_in(queries, self.out), "peak": peak, "total": total}
        MERGE(so_far | {"out": out, "lse": lse, "residual": residual})

    def lse(self) -> tuple[Tensor, Tensor]:
        return rounded_lse(self.peak, self.total.log(), self.out.dtype)
