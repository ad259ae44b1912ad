"""Launches every compiled kernel, and each loop in it, on small inputs: work for compute-sanitizer.

Usage: every_kernel.py DEVICE GROUP...

Inputs are made and results are read on the CPU, so that the tool sees few of PyTorch's kernels.
"""

import functools
import os
import random
import sys
from unittest import mock

import cache_family
import softmax_family
import tangent_family
import torch
from accuracy import HALF_TYPES
from guard_bands import differentiate
from merge_calls import merge_calls
from random_cases import LARGEST_SIZES, TUNED_SIZES, random_ranges

import warpmax
from warpmax import _reference

# In vectors: each shape of softmax/plan/plan.h in one warp, then in a block, and a cluster.
ROW_VECTORS = [8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 288, 2048]
LARGEST_CLUSTER_KEYS = 131_072  # longer rows are streamed
BACKWARD_SIZES = (32, 64, 96, 128, 192, 256)
SHORT_SIZES = (32, 64, 128)
DECODE_SIZES = (32, 64, 128, 256)
FP32_SIZES = [(24, 32), (64, 64), (80, 72), (256, 256), (264, 8)]  # the last is not tuned


def sizes_of(dtype):
    """Head and value sizes that reach each of the type's tiled kernels."""
    if dtype in HALF_TYPES:
        return [*TUNED_SIZES, LARGEST_SIZES]
    return FP32_SIZES if dtype == torch.float32 else [(80, 72)]


@functools.cache
def _pool(dtype):
    return torch.randn(2**16).to(dtype)


def numbers(*shape, device, dtype):
    count = torch.Size(shape).numel()
    return _pool(dtype).repeat(count // 2**16 + 1)[:count].view(shape).to(device)


def mask(*shape, device):
    return (numbers(*shape, device="cpu", dtype=torch.float32) > 0.5).to(device)


def launch(function, grad, **arguments):
    results, gradients = differentiate(function, [grad], arguments)
    for tensor in (*results, *gradients.values()):
        assert not tensor.cpu().sum().isnan()  # the copy makes initcheck look at every result


def softmax_calls(device, dtype, launch=launch, numbers=numbers, rows=lambda keys: 5):
    def call(keys, *operands, **options):
        x = numbers(rows(keys), keys, device=device, dtype=dtype)
        grad = numbers(*x.shape, device=device, dtype=options.get("dtype", dtype))
        if "hide" in operands:
            options["hide"] = mask(keys, device=device).expand(x.shape).contiguous()
        if "bias" in operands:
            options["bias"] = numbers(keys, device=device, dtype=dtype)
        launch(warpmax.softmax, grad, x=x, **options)
        launch(warpmax.softmax, grad, x=x, dropout_p=0.1, causal=True, **options)  # from x, not y

    width = 8 if dtype in HALF_TYPES else 4
    for vectors in ROW_VECTORS if dtype != torch.float64 else []:
        for keys in (vectors * width, vectors * width + 1):
            for operands in ((), ("hide",), ("bias",), ("hide", "bias")):
                call(keys, *operands)

    # The general variant. It is also what a gradient that is aligned otherwise than y takes.
    for keys in (32, 101, 301, 1000, 9001, LARGEST_CLUSTER_KEYS, LARGEST_CLUSTER_KEYS + 9):
        call(keys)
        call(keys, "hide", "bias", scale=-0.5)
        if dtype in HALF_TYPES:
            call(keys, "hide", "bias", dtype=torch.float32)
        x = numbers(rows(keys) * keys + 1, device=device, dtype=dtype)[1:].view(-1, keys)
        per_head = numbers(1, device=device, dtype=torch.float32)
        launch(warpmax.softmax, x, x=x)
        slopes = per_head / max(
            x.shape
        )  # so that the scores stay small enough for the soak's check
        launch(warpmax.softmax, x, x=x, softcap=5.0, sink=per_head, alibi_slopes=slopes)


def softmax_family_calls(device, dtype):
    def check(function, _, grad, arguments):
        launch(function, grad, **arguments)

    softmax_family.all_calls(device, dtype, check, numbers, lambda keys: 5 if keys > 40 else 77)


def tokens(device, dtype, batch, queries, keys, heads, key_heads, sizes):
    """The incoming gradient, and q, k and v."""
    make = functools.partial(numbers, *batch, device=device, dtype=dtype)
    return make(queries, heads, sizes[1]), {
        "q": make(queries, heads, sizes[0]),
        "k": make(keys, key_heads, sizes[0]),
        "v": make(keys, key_heads, sizes[1]),
    }


def loop_options(device, dtype, queries, keys, heads):
    """Options for each loop that `options_of()` in attention/tile/rules.cuh can choose."""
    hide = torch.zeros(queries, keys, dtype=torch.bool)
    hide[::3, -40:] = hide[64:, :128] = True  # tiles that are cut, hidden and wholly visible
    staged = numbers(queries, keys, device=device, dtype=dtype)
    per_head = numbers(heads, device=device, dtype=torch.float32)
    return [
        {},
        {"causal": True, "sink": per_head},
        {"hide": hide.to(device)},
        {"dropout_p": 0.1},
        {"softcap": 6.0},  # some tiles take the short way
        {"alibi_slopes": per_head.abs() / keys},
        {"bias": staged},
        {"bias": staged[-1], "dropout_p": 0.1, "causal": True},
        {
            "bias": numbers(queries, keys + 1, device=device, dtype=torch.float32)[:, 1:],
            "hide": mask(queries, keys + 1, device=device)[:, 1:],
            "alibi_slopes": per_head,
            "softcap": 5.0,
            "window": (300, 7),
            "dropout_p": 0.37,
        },
    ]


def dense_calls(device, dtype, batch, queries, keys, heads, key_heads, sizes, modes=(False, True)):
    grad, qkv = tokens(device, dtype, [batch], queries, keys, heads, key_heads, sizes)
    for options in loop_options(device, dtype, queries, keys, heads):
        for deterministic in modes:
            launch(warpmax.attention, grad, **qkv, **options, deterministic=deterministic)


def ragged_calls(device, dtype, sizes, offsets_q, offsets_k, function=launch, longest=(150, 200)):
    grad, qkv = tokens(device, dtype, [], 340, 100 + max(longest[1], 200), 4, 2, sizes)
    packing = {"cu_seqlens_q": offsets_q.to(device), "cu_seqlens_k": offsets_k.to(device)}
    packing |= {"max_seqlen_q": longest[0], "max_seqlen_k": longest[1]}
    ranges = random_ranges(random.Random(0), (1, 340), longest[1]).int().to(device)
    for options in (
        {},
        {"causal": True, "dropout_p": 0.1, "deterministic": True},
        {"ranges": ranges, "deterministic": True},
    ):
        function(warpmax.attention_varlen, grad, **qkv, **packing, **options)


def on_sm80(calls):
    def run(*arguments):
        with mock.patch.dict(os.environ, WARPMAX_ATTENTION_KERNEL="sm80"):
            calls(*arguments)

    return run


def attention_calls(device, dtype):
    for sizes in sizes_of(dtype):
        dense_calls(device, dtype, 1, 150, 520, 2, 1, sizes)
        offsets = torch.tensor([2, 140, 140, 141, 338]), torch.tensor([0, 150, 159, 300, 300])
        ragged_calls(device, dtype, sizes, *offsets)
    for size in DECODE_SIZES:
        dense_calls(device, dtype, 1, 2, 1000, 8, 2, (size, size), [False])
    dense_calls(device, dtype, 1, 9, 2504, 8, 2, (64, 64), [False])  # packed heads, split keys
    dense_calls(device, dtype, 1, 20, 900, 1, 1, (136, 136), [False])  # two warps combine a row
    for size in (64, 128, 256):  # split steps
        dense_calls(device, dtype, 1, 520, 136, 4, 1, (size, size), [True])
    offsets = torch.tensor([0, 2, 2, 3, 4]), torch.tensor([0, 2900, 2910, 2910, 3000])
    ragged_calls(device, dtype, (64, 64), *offsets, longest=(2, 2900))  # chunks of a ragged batch
    grad, qkv = tokens(device, dtype, [1], 20, 9000, 1, 1, (136, 136))  # fp32 sums dQ in fp64
    launch(warpmax.attention, grad, **qkv)
    if dtype == torch.float32:  # its larger tile
        dense_calls(device, dtype, 1, 200, 264, 2, 1, (128, 104))


def short_calls(device, dtype):
    blocks = torch.cuda.get_device_properties().multi_processor_count if device == "cuda" else 1
    for size in SHORT_SIZES:
        for queries, keys in ((7, 16), (30, 21), (49, 49), (150, 9)):
            dense_calls(device, dtype, 3, queries, keys, 2, 1, (size, size))
        offsets = torch.tensor([2, 40, 40, 41, 338]), torch.tensor([0, 15, 59, 300, 300])
        ragged_calls(device, dtype, (size, size), *offsets, longest=(60, 50))
    # Runs of sequences that share a bias's gradient, and the splits of a repeatable one.
    grad, qkv = tokens(device, dtype, [40 * blocks + 1], 5, 5, 1, 1, (32, 32))
    for deterministic in (False, True):
        bias = numbers(5, 5, device=device, dtype=dtype)
        launch(warpmax.attention, grad, **qkv, bias=bias, deterministic=deterministic)


def additive_mask(device, dtype, queries, keys):
    """It has tiles that are hidden, faint and shown."""
    bias = torch.full((queries, keys), torch.finfo(dtype).min, dtype=dtype).triu(1)
    bias[:200, -300:] = -torch.inf
    return bias.to(device)


def additive_mask_calls(device, dtype):
    batch = 16 if device == "cuda" else 1
    grad, qkv = tokens(device, dtype, [batch], 1030, 1030, 4, 2, (16, 16))
    attend = functools.partial(warpmax.attention, bias=additive_mask(device, dtype, 1030, 1030))
    launch(attend, grad, **qkv, deterministic=True)


def compact_mask_calls(device, dtype):
    rng = random.Random(0)
    for queries, keys, size in (
        (150, 520, 64),
        (150, 520, 128),
        (70, 200, 256),
        (49, 49, 32),
        (2, 1000, 64),
    ):
        grad, qkv = tokens(device, dtype, [2], queries, keys, 4, 2, (size, size))
        ranges = {"ranges": random_ranges(rng, (2, 4, queries), keys).int().to(device)}
        hidden = mask(-(-queries // 64), -(-keys // 128), device=device)
        blocks = {"hide_blocks": hidden, "block_size": (64, 128)}
        for options in (ranges, blocks, ranges | blocks | {"hide": mask(keys, device=device)}):
            for deterministic in (False, True):
                launch(warpmax.attention, grad, **qkv, **options, deterministic=deterministic)


def through_probs(q, k, v, **options):
    """Attention's result, by a way whose gradient writes out dropout's mask."""
    probs = warpmax.attention(q, k, v, **options, return_probs=True)[1]
    return _reference.weighted_values(probs, v)


def odd_size_calls(device, dtype):
    grad, qkv = tokens(device, dtype, [2], 70, 75, 2, 2, (13, 50))
    launch(warpmax.attention, grad, **qkv, return_lse=True, return_probs=True)
    launch(through_probs, grad, **qkv, dropout_p=0.1)


def crowded_calls(device, dtype):
    """Three or more items for each persistent block of Hopper's kernels, forward and backward."""
    blocks = torch.cuda.get_device_properties().multi_processor_count if device == "cuda" else 2
    for sizes in sizes_of(dtype):
        grad, qkv = tokens(device, dtype, [2 * blocks // 3], 200, 520, 3, 1, sizes)
        for options in loop_options(device, dtype, 200, 520, 3):
            # Bound here, the bias gets no gradient, which the tools would take long over.
            attend = functools.partial(warpmax.attention, **options)
            launch(attend, grad, **qkv)
            if sizes[0] in BACKWARD_SIZES:
                launch(attend, grad, **qkv, deterministic=True)
    for size in (16, 32, 64):  # their taller tile
        grad, qkv = tokens(device, dtype, [2 * blocks // 3], 190, 520, 3, 1, (size, size))
        launch(warpmax.attention, grad, **qkv)
        launch(warpmax.attention, grad, **qkv, causal=True)
    for size in (32, 64):  # blocks side by side
        grad, qkv = tokens(device, dtype, [2 * blocks], 100, 264, 3, 3, (size, size))
        for options in loop_options(device, dtype, 100, 264, 3):
            launch(functools.partial(warpmax.attention, **options), grad, **qkv)


def tangent_calls(device, dtype):
    def tangents(function, grad, **arguments):
        launch(tangent_family.with_tangent(function), grad, **arguments)

    for sizes in tangent_family.SIZES:
        grad, qkv = tokens(device, dtype, [1], 150, 200, 2, 1, sizes)
        for options in tangent_family.served(loop_options(device, dtype, 150, 200, 2)):
            tangents(functools.partial(warpmax.attention, **options), grad, **qkv)
        offsets = torch.tensor([2, 140, 140, 141, 338]), torch.tensor([0, 150, 159, 300, 300])
        ragged_calls(device, dtype, sizes, *offsets, tangents)


def corrupt_offset_calls(device, dtype):
    """The results mean nothing and may be unwritten, so this is for memcheck alone."""

    def unchecked(function, grad, **arguments):
        differentiate(function, [grad], arguments)
        if (grad.shape[-1],) * 2 in tangent_family.SIZES and dtype in HALF_TYPES:
            differentiate(tangent_family.with_tangent(function), [grad], arguments)

    for size in (*BACKWARD_SIZES, 512):
        for wrong in ([0, 50, 2**40, -7, 320, 60, 2**31], [300, 0, 300, 0, 339, -(2**63), 999]):
            offsets = torch.tensor(wrong)
            for longest in ((150, 200), (60, 30), (2, 2900)):
                ragged_calls(device, dtype, (size, size), offsets, offsets, unchecked, longest)
            ragged_calls(
                device, dtype, (size, size), offsets.int(), offsets.flip(0).int(), unchecked
            )


def corrupt_cache_calls(device, dtype):
    cache_family.corrupt_calls(device, dtype, numbers)


def cache_calls(device, dtype):
    def check(function, _, grad, arguments):
        launch(function, grad, **arguments)

    cache_family.all_calls(device, dtype, check, numbers, 1)


def split_sequence_calls(device, dtype):
    merge_calls(
        device, dtype, lambda call, _, grad, given: launch(call, grad, **given), numbers, 37
    )


WIDE_TYPES = [torch.float32, torch.float64]

# Each is worth a process of its own.
GROUPS = {
    "softmax-fp16": [(softmax_calls, torch.float16)],
    "softmax-bf16": [(softmax_calls, torch.bfloat16)],
    "softmax-family": [(softmax_family_calls, dtype) for dtype in (*HALF_TYPES, *WIDE_TYPES)],
    "wide": [
        (calls, dtype)
        for calls in (softmax_calls, attention_calls, odd_size_calls, short_calls)
        for dtype in WIDE_TYPES
    ],
    "attention": [(attention_calls, dtype) for dtype in HALF_TYPES],
    "attention-sm80": [
        (on_sm80(calls), dtype)
        for calls in (attention_calls, odd_size_calls)
        for dtype in HALF_TYPES
    ],
    "short": [
        (calls, dtype) for calls in (short_calls, additive_mask_calls) for dtype in HALF_TYPES
    ],
    "masks": [
        (compact_mask_calls, torch.bfloat16),
        (on_sm80(compact_mask_calls), torch.float16),
        *((compact_mask_calls, dtype) for dtype in WIDE_TYPES),
    ],
    "cache": [
        *((cache_calls, dtype) for dtype in (*HALF_TYPES, *WIDE_TYPES)),
        *((on_sm80(cache_calls), dtype) for dtype in HALF_TYPES),
    ],
    "merge": [(split_sequence_calls, dtype) for dtype in (*HALF_TYPES, *WIDE_TYPES)],
    "tangents": [
        (calls, dtype) for calls in (tangent_calls, on_sm80(tangent_calls)) for dtype in HALF_TYPES
    ],
    "crowded": [(crowded_calls, dtype) for dtype in HALF_TYPES],
    "corrupt": [
        (corrupt_offset_calls, torch.bfloat16),
        (on_sm80(corrupt_offset_calls), torch.bfloat16),
        (corrupt_offset_calls, torch.float32),
    ],
    "corrupt-cache": [
        (corrupt_cache_calls, torch.bfloat16),
        (on_sm80(corrupt_cache_calls), torch.bfloat16),
        (corrupt_cache_calls, torch.float32),
    ],
}


def run_groups(device, names):
    for name in names:
        for calls, dtype in GROUPS[name]:
            calls(device, dtype)
            if device == "cuda":
                torch.cuda.synchronize()


if __name__ == "__main__":
    torch.manual_seed(0)
    # Autograd's own thread aborts the process if it is still at work when Python exits.
    torch.autograd.set_multithreading_enabled(False)
    run_groups(sys.argv[1], sys.argv[2:])
