"""A call that reaches the kernel that merges a split sequence's pieces.

`check` is as in `soak_cases.py`. The merge has no derivative, so `x` stands in for its tokens.
"""

import torch

from warpmax.distributed._layout import Run
from warpmax.distributed._merge import Merge


def merge_calls(device, dtype, check, numbers, tokens):
    working = torch.promote_types(dtype, torch.float32)
    outs = numbers(2, 2, tokens, 3, 72, device=device, dtype=dtype)
    lses = numbers(2, 2, 3, tokens, device=device, dtype=torch.float64)
    residual = torch.zeros(lses.shape[1:], dtype=working).to(device)

    def ours(x):
        merge = Merge(outs[0], outs[0])
        for out, lse in zip(outs, lses, strict=True):
            merge.add(Run(0, tokens, 0), out, lse, residual)
        return merge.out + x

    def plain(x):
        return (lses.softmax(0).mT[..., None] * outs).sum(0) + x

    zeros = torch.zeros(outs.shape[1:], dtype=working).to(device)
    check(ours, plain, zeros, {"x": zeros})
