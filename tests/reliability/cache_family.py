"""Calls that reach the kernels for caches and for batch invariance.

`every_kernel.py` makes them small, and the soak large. `check` is as in `soak_cases.py`. A cache
has no derivative, so its tokens are bound to the function, and `x` only stands in for them.
"""

import functools
import os
from unittest import mock

import torch
from accuracy import HALF_TYPES
from cache_cases import Sequence, cached_call

import warpmax
from warpmax import _reference

SIZES = ((64, 64), (128, 128), (192, 128), (256, 256))


def _sequences(numbers, dtype, queries, keys, size, value_size):
    make = functools.partial(numbers, device="cpu", dtype=dtype)
    return [
        Sequence(make(rows, 4, size), make(length, 2, size), make(length, 2, value_size).flip(0))
        for rows, length in zip(queries, keys, strict=True)
    ]


def _on(device, arguments):
    return {name: t.to(device) if torch.is_tensor(t) else t for name, t in arguments.items()}


def _check_cached(device, check, sequences, page_size, **options):
    left = options.get("window", [None])[0]
    arguments = _on(device, cached_call(sequences, page_size, left=left)[0])

    def ours(x):
        return warpmax.attention_cached(**arguments, **options) + x

    def plain(x):
        rules = {name: value for name, value in options.items() if name != "batch_invariant"}
        wide = ([t[None].to(device).double() for t in sequence] for sequence in sequences)
        return torch.cat([_reference.attention(*t, causal=True, **rules)[0][0] for t in wide]) + x

    shape = *arguments["q"].shape[:-1], arguments["v_cache"].shape[-1]
    zeros = torch.zeros(shape, dtype=arguments["q"].dtype).to(device)
    check(ours, plain, zeros, {"x": zeros})


def _one_multiprocessor(device):
    """As far as the plans know."""
    count = torch.cuda.get_device_properties().multi_processor_count if device == "cuda" else 1
    return mock.patch.dict(os.environ, WARPMAX_FREE_MULTIPROCESSORS=str(count - 1))


def _plain_attention(q, k, v, **options):
    return _reference.attention(q, k, v, causal=True, **options)[0]


def all_calls(device, dtype, check, numbers, copies):
    """`copies` says how often each batch repeats its sequences."""
    decoding = [1, 1, 2, 1] * copies, [2100, 30, 700, 1025] * copies
    mixed = [1, 150, 0, 70] * copies, [2100, 1100, 9, 70] * copies
    for size, value_size in SIZES if dtype in HALF_TYPES else [(80, 80)]:
        for lengths in (decoding, mixed):
            sequences = _sequences(numbers, dtype, *lengths, size, value_size)
            _check_cached(device, check, sequences, 16)
            _check_cached(device, check, sequences, 256, batch_invariant=True)
        _check_cached(device, check, sequences, None, softcap=6.0, window=(1000, None))

        with _one_multiprocessor(device):  # so that blocks fold their own chunks
            _check_cached(device, check, sequences, 16, batch_invariant=True)

        make = functools.partial(numbers, copies, device=device, dtype=dtype)
        tokens = {"q": make(260, 4, size), "k": make(1100, 2, size), "v": make(1100, 2, value_size)}
        options = {"causal": True, "batch_invariant": True, "deterministic": True}
        ours = functools.partial(warpmax.attention, **options)
        check(ours, _plain_attention, make(260, 4, value_size), tokens)


def corrupt_calls(device, dtype, numbers):
    """Returns each call's results, which mean nothing and may be unwritten."""
    wrong = torch.tensor([0, 50, 2**31 - 1, -7, 320, 1, -(2**31), 2099, 2112, 3], dtype=torch.int32)
    results = []
    for page_size, size, options in ((16, 64, {}), (None, 64, {}), (16, 256, {"window": (99, 0)})):
        sequences = _sequences(numbers, dtype, [1, 150, 0, 70], [2100, 1100, 9, 70], size, size)
        intact = cached_call(sequences, page_size)[0]
        for name in sorted({"lengths", "page_table", "cu_seqlens_q"} & intact.keys()):
            for invariant in (False, True) * 2:
                shape = intact[name].shape
                spoiled = torch.where(
                    torch.rand(shape) < 3 / shape[-1],
                    wrong[torch.randint(len(wrong), shape)],
                    intact[name],
                )
                arguments = _on(device, intact | options | {name: spoiled})
                results.append(warpmax.attention_cached(**arguments, batch_invariant=invariant))
    return results
