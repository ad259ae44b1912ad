"""The ops of attention over a cache, with their rules for vmap and counting FLOPs."""

import functools
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from . import vmap
from .attention import sequence_lengths
from .op import Op, Results
from .options import Arguments

CACHED = Op("attention_cached")
APPENDING = Op("attention_appending")


def _mapped_appending(samples: int, arguments: Arguments, dims: vmap.Dims) -> Results:
    for name in ("k_cache", "v_cache"):
        if name not in dims:
            raise ValueError(
                f"{name} is written in place, so vmap must map it if it maps any input"
            )
    return vmap.by_loop(APPENDING, samples, arguments, dims)


def _flops(op: Op, *values: Any, **_: Any) -> int:
    """Every score of each sequence, hidden or not. Lengths that are not known fill their slots."""
    arguments = op.named(values)
    q, v_cache, lengths = arguments["q"], arguments["v_cache"], arguments["lengths"]
    ragged = "cu_seqlens_q" in arguments
    queries = sequence_lengths(arguments, "q") if ragged else [q.shape[1]] * len(q)
    if lengths.is_meta or is_fake(lengths):
        pages = arguments["page_table"].shape[1] if "page_table" in arguments else 1
        keys = [pages * v_cache.shape[1]] * len(queries)
    else:
        keys = (lengths - arguments.get("cache_leftpad", 0)).clamp_min(0).tolist()
        if op is APPENDING:
            added = queries if ragged else [arguments["k"].shape[1]] * len(q)
            keys = [old + new for old, new in zip(keys, added, strict=True)]
    scores = sum(rows * columns for rows, columns in zip(queries, keys, strict=True))
    return 2 * scores * q.shape[-2] * (q.shape[-1] + v_cache.shape[-1])


vmap.register(CACHED, functools.partial(vmap.by_loop, CACHED))
vmap.register(APPENDING, _mapped_appending)
for _op in (CACHED, APPENDING):
    register_flop_formula(getattr(torch.ops.warpmax, _op.name), get_raw=True)(
        functools.partial(_flops, _op)
    )
