"""Proof, from the profiler, that warpmax's kernels ran."""

import contextlib

import torch
from torch.profiler import ProfilerActivity, profile


@contextlib.contextmanager
def count_kernels(device):
    """Yields a dict that then holds the forward and backward launches; on the CPU, op calls."""
    counts = {}
    activity = ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU
    with profile(activities=[activity]) as profiler:
        yield counts
        if device == "cuda":
            torch.cuda.synchronize()
    names = [event.name for event in profiler.events() if "warpmax::softmax" in event.name]
    if device == "cuda":
        counts.update(
            {way: sum(f"{way}_kernel" in n for n in names) for way in ("forward", "backward")}
        )
    else:
        counts.update(
            forward=names.count("warpmax::softmax"),
            backward=names.count("warpmax::softmax_backward"),
        )
