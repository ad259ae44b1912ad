"""The merge of a split sequence's pieces, its reference, and calls that reach all its loops."""

import torch

from warpmax.distributed._layout import Run
from warpmax.distributed._merge import Merge


def merged(outs, lses, residuals, runs):
    """Each piece is cut from tensors that hold all tokens."""
    merge = Merge(outs[0], outs[0])
    for out, lse, residual, (start, end) in zip(outs, lses, residuals, runs, strict=True):
        merge.make_room()
        rows = lse[..., start:end], residual[..., start:end]
        merge.add(Run(start, end - start, 0), out[..., start:end, :, :], *rows)
    return merge.results()


def merged_plainly(outs, lses, runs):
    """Gives out and lse in fp64."""
    lses = lses.to(torch.float64, copy=True)
    for lse, (start, end) in zip(lses, runs, strict=True):
        lse[..., :start] = lse[..., end:] = -torch.inf
    return (lses.softmax(0).nan_to_num().mT[..., None] * outs).sum(0), lses.logsumexp(0)


def merge_calls(device, dtype, check, numbers, tokens):
    """`check` is as in `soak_cases.py`. It wants a gradient, so `x` is added to the result."""
    for size in (72, 35):
        _merge_call(device, dtype, check, numbers, tokens, size)


def _merge_call(device, dtype, check, numbers, tokens, size):
    working = torch.promote_types(dtype, torch.float32)
    runs = [(0, tokens), (tokens // 2, tokens), (0, tokens // 3)] * 2
    outs = numbers(len(runs), 2, tokens, 3, size, device=device, dtype=dtype)
    lses = numbers(len(runs), 2, 3, tokens, device=device, dtype=working)
    residuals = torch.zeros(lses.shape, dtype=working).to(device)
    zeros = torch.zeros(outs.shape[1:], dtype=dtype).to(device)
    check(
        lambda x: merged(outs, lses, residuals, runs)["out"] + x,
        lambda x: merged_plainly(outs, lses, runs)[0] + x,
        zeros,
        {"x": zeros},
    )
