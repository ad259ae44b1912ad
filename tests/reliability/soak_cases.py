"""The soak's calls: every kernel and loop, at sizes that give each block of a GPU many items.

An item of attention is a tile of queries, or in the backward pass of keys, and its steps are the
tiles of the other kind that it sees. Races hide where short items follow each other, so the
layouts mix items of one, two, three and many steps.

Each function takes `check(function, reference, grad, arguments, unordered)`.
"""

import functools
import random

import accuracy
import attention_accuracy
import cache_family
import every_kernel
import softmax_family
import tangent_family
import torch
from accuracy import HALF_TYPES
from every_kernel import (
    BACKWARD_SIZES,
    DECODE_SIZES,
    SHORT_SIZES,
    WIDE_TYPES,
    loop_options,
    on_sm80,
    sizes_of,
)
from merge_calls import merge_calls
from random_cases import random_ranges

import warpmax
from warpmax import _reference

SHORT = 184  # causal, its two key tiles have three steps and one
LONG = 648


def _blocks(device):
    return torch.cuda.get_device_properties().multi_processor_count if device == "cuda" else 1


def _randn(*shape, device, dtype):
    return torch.randn(shape, device=device, dtype=dtype)


def _plain_softmax(x, dropout_p=0.0, dtype=None, **options):
    factor = accuracy.dropout_factor(x.shape, dropout_p, x.device)
    return accuracy.plain_softmax(x, factor, **options)


def softmax_calls(device, dtype, check):
    def launch(function, grad, **arguments):
        check(function, _plain_softmax, grad, arguments)

    scores = _blocks(device) * 2**15
    every_kernel.softmax_calls(device, dtype, launch, _randn, lambda keys: scores // keys + 1)


def softmax_family_calls(device, dtype, check):
    scores = _blocks(device) * 2**15
    softmax_family.all_calls(device, dtype, check, _randn, lambda keys: scores // keys + 1)


def _plain_attention(q, k, v, dropout_p=0.0, deterministic=False, **options):
    shape = (len(q), q.shape[2], q.shape[1], k.shape[1])
    factor = attention_accuracy.dropout_factor(shape, dropout_p, q.device)
    return _reference.attention(q, k, v, dropout_factor=factor, **options)[0]


def _tokens(device, dtype, batch, queries, keys, heads, key_heads, sizes):
    make = functools.partial(_randn, batch, device=device, dtype=dtype)
    return make(queries, heads, sizes[1]), {
        "q": make(queries, heads, sizes[0]),
        "k": make(keys, key_heads, sizes[0]),
        "v": make(keys, key_heads, sizes[1]),
    }


def _unordered(options):
    return () if options.get("deterministic") else ("grad_q", "grad_bias")


def _dense(check, tokens, options, function=warpmax.attention):
    grad, qkv = tokens
    check(function, _plain_attention, grad, qkv | options, _unordered(options))


def _ragged(check, tokens, options):
    """The sequences are cut to random lengths, many of them short, and packed end to end."""
    grad, qkv = tokens
    batch, longest = grad.shape[:2]
    lengths = (torch.rand(batch, device=grad.device) ** 1.5 * (longest + 1)).long()
    lengths[0] = longest
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    used = torch.arange(longest, device=grad.device) < lengths[:, None]

    def ours(q, k, v, ranges=None, **options):
        if ranges is not None:
            options["ranges"] = ranges.transpose(0, 1)[:, used]
        return warpmax.attention_varlen(q, k, v, offsets, offsets, longest, longest, **options)

    def plain(q, k, v, **options):
        padded = (t.new_zeros(*used.shape, *t.shape[1:]).index_put((used,), t) for t in (q, k, v))
        return _plain_attention(*padded, hide=~used[:, None, None, :], **options)[used]

    packed = {name: tensor[used] for name, tensor in qkv.items()}
    check(ours, plain, grad[used], packed | options, _unordered(options))


def _mixed(check, device, dtype, sizes, options, planes, group=1):
    """A ragged batch if the options allow one, and else a mask that hides random tiles."""
    if not {"hide", "bias"} & options.keys():
        batch = max(planes // 2, 2)
        return _ragged(
            check, _tokens(device, dtype, batch, LONG, LONG, 4, 4 // group, sizes), options
        )
    batch = max(planes // 4, 1)
    shown = torch.rand(batch, 1, 1, 1, device=device)
    hide = torch.rand(batch, 1, LONG // 64 + 1, LONG // 128 + 1, device=device) > shown
    hide = hide.repeat_interleave(64, 2).repeat_interleave(128, 3)[..., :LONG, :LONG]
    hide = hide | options["hide"] if "hide" in options else hide
    tokens = _tokens(device, dtype, batch, LONG, LONG, 4, 4 // group, sizes)
    return _dense(check, tokens, options | {"hide": hide})


def attention_calls(device, dtype, check, all_loops=True):
    """`all_loops` is for Hopper's kernels. The others have a plain loop and a general one."""
    tuned = dtype in HALF_TYPES
    planes = _blocks(device) if tuned else _blocks(device) // 4

    def options_for(tokens):
        every = loop_options(device, dtype, tokens, tokens, 4)
        return every if all_loops else [every[1], every[-1]]

    for sizes in sizes_of(dtype):
        if sizes[0] > 256:  # one loop, whose steps are many and slow
            plain, general = options_for(LONG)[1], options_for(LONG)[-1]
            for options in (plain, general, general | {"deterministic": True}):
                _mixed(check, device, dtype, sizes, options, planes // 4)
            continue
        for options in options_for(LONG):
            _mixed(check, device, dtype, sizes, options, planes)
            if sizes[0] in BACKWARD_SIZES or not tuned:
                _mixed(check, device, dtype, sizes, options | {"deterministic": True}, planes)
        if sizes[0] in BACKWARD_SIZES and dtype == torch.bfloat16:
            tokens = _tokens(device, dtype, planes, SHORT, SHORT, 4, 4, sizes)
            for options in options_for(SHORT):
                _dense(check, tokens, options | {"causal": True})
            _mixed(check, device, dtype, sizes, {"causal": True}, 2 * planes, group=2)

    for size in (16, 32, 64) if tuned else []:  # their shorter tile, and heads packed in the taller
        _dense(check, _tokens(device, dtype, planes, 100, 1300, 3, 3, (size, size)), {})
        _dense(check, _tokens(device, dtype, planes, 27, 1300, 14, 2, (size, size)), {})
    for queries, size in [(9, 64), *((2, size) for size in DECODE_SIZES)]:  # split keys
        for batch, keys in ((1, 9000), (max(planes // 16, 1), 2504), (2 * planes, 300)):
            _dense(check, _tokens(device, dtype, batch, queries, keys, 8, 2, (size, size)), {})
    for size in (64, 128, 256, 512) if tuned else [64]:  # a key tile's steps are split
        few_keys = _tokens(device, dtype, max(planes // 44, 1), LONG, LONG, 8, 1, (size, size))
        for options in ({}, {"causal": True, "deterministic": True}):
            _dense(check, few_keys, options)
        _ragged(check, few_keys, {"causal": True})
        hide = torch.rand(LONG // 64 + 1, LONG // 128 + 1, device=device) > 0.5
        hide = hide.repeat_interleave(64, 0).repeat_interleave(128, 1)[:LONG, :LONG]
        _dense(check, few_keys, {"hide": hide, "deterministic": True})
    odd_sizes = _tokens(device, dtype, max(planes, 1), 70, 75, 2, 2, (13, 50))
    _dense(check, odd_sizes, {}, lambda **given: warpmax.attention(**given, return_probs=True)[0])
    if not tuned:
        long_rows = _tokens(device, dtype, 1, 40, 9000, 2, 2, (136, 136))  # fp32 sums dQ in fp64
        _dense(check, long_rows, {"deterministic": True})
        smaller_tile = _tokens(device, dtype, max(planes, 1), 150, LONG, 4, 2, (128, 128))
        _dense(check, smaller_tile, {"causal": True})
        _dense(check, odd_sizes, {"dropout_p": 0.1}, every_kernel.through_probs)


def short_calls(device, dtype, check):
    batch = 16 * _blocks(device)
    for size in SHORT_SIZES:
        for length, group in ((13, 1), (32, 2), (49, 1)):
            tokens = _tokens(device, dtype, batch, length, length, 4, 4 // group, (size, size))
            every = loop_options(device, dtype, length, length, 4)
            bias = _randn(4, length, length, device=device, dtype=dtype)
            for options in (every[1], every[-1], {"bias": bias}):
                _dense(check, tokens, options)
            _ragged(check, tokens, {"causal": True})
        few_keys = _tokens(device, dtype, batch // 8, 300, 9, 4, 2, (size, size))
        _dense(check, few_keys, {"bias": _randn(4, 300, 9, device=device, dtype=dtype)})


def side_by_side_calls(device, dtype, check):
    """Hopper's forward kernels for few keys, whose blocks share a multiprocessor."""
    for size in (32, 64):
        for queries, keys in ((128, 128), (30, 120), (300, 40)):  # the second has one consumer
            tokens = _tokens(device, dtype, 4 * _blocks(device), queries, keys, 4, 2, (size, size))
            every = loop_options(device, dtype, queries, keys, 4)
            for options in every if size == 32 and keys > 64 else every[:3]:
                _dense(check, tokens, options)
            if queries == keys:
                _ragged(check, tokens, {"causal": True})
        most_keys = _tokens(device, dtype, _blocks(device), 120, 1270, 4, 4, (size, size))
        used = torch.randint(1, 1271, (_blocks(device), 1, 1, 1), device=device)
        for options in ({}, {"hide": torch.arange(1270, device=device) >= used}):
            _dense(check, most_keys, options)


def additive_mask_calls(device, dtype, check):
    tokens = _tokens(device, dtype, 16 if device == "cuda" else 1, 1030, 1030, 4, 2, (64, 64))
    bias = every_kernel.additive_mask(device, dtype, 1030, 1030)
    for deterministic in (False, True):
        _dense(check, tokens, {"bias": bias, "deterministic": deterministic})


def compact_mask_calls(device, dtype, check):
    rng, batch = random.Random(0), max(_blocks(device) // 4, 2)
    for size, group in ((64, 1), (128, 2), (256, 1)):
        tokens = _tokens(device, dtype, batch, LONG, LONG, 4, 4 // group, (size, size))
        ranges = random_ranges(rng, (batch, 4 if group > 1 else 1, LONG), LONG, 2).to(device)
        hidden = torch.rand(batch, 4, LONG // 64 + 1, LONG // 128 + 1, device=device) > 0.4
        blocks = {"hide_blocks": hidden, "block_size": (64, 128)}
        for order in ({}, {"deterministic": True}):
            _dense(check, tokens, order | {"ranges": ranges})
            _dense(check, tokens, order | blocks)
            _dense(check, tokens, order | blocks | {"ranges": ranges, "causal": True})
            _ragged(check, tokens, order | {"ranges": ranges})


def cache_calls(device, dtype, check):
    copies = _blocks(device) // (4 if dtype in HALF_TYPES else 32)
    cache_family.all_calls(device, dtype, check, _randn, max(copies, 1))


def split_sequence_calls(device, dtype, check):
    merge_calls(device, dtype, check, _randn, 50 * _blocks(device) + 1)


def tangent_calls(device, dtype, check):
    """A block has one item here, so they need only fill the GPU."""

    def tangents(function, reference, grad, arguments, _):
        constants = {name: t for name, t in arguments.items() if name == "bias"}
        ours, plain = (
            tangent_family.with_tangent(functools.partial(f, **constants))
            for f in (function, reference)
        )
        rest = {name: value for name, value in arguments.items() if name not in constants}
        check(ours, plain, grad, rest)

    every = tangent_family.served(loop_options(device, dtype, LONG, LONG, 4))
    for sizes in tangent_family.SIZES:
        for options in (every[1], every[-1]):
            _mixed(tangents, device, dtype, sizes, options, _blocks(device) // 4, group=2)


def race_calls(device, dtype, check):
    """Where version 0.1.0's backward pass had races."""
    # The first: a bias, and key tiles of one step.
    for batch, queries, keys, heads, size, causal in (
        (32, 32, 512, 12, 64, False),
        (128, 192, 192, 12, 64, True),
        (256, 64, 72, 6, 32, False),
    ):
        batch = batch if device == "cuda" else 1
        tokens = _tokens(device, dtype, batch, queries, keys, heads, heads, (size, size))
        bias = _randn(1, heads, queries, keys, device=device, dtype=dtype)
        _dense(check, tokens, {"bias": bias, "causal": causal})

    # The second: partner blocks, whose reads of each other queue behind a bias's gradient.
    batch = 32 if device == "cuda" else 1
    tokens = _tokens(device, dtype, batch, SHORT, SHORT, 4, 4, (256, 256))
    bias = _randn(SHORT, device=device, dtype=dtype)
    _dense(check, tokens, {"bias": bias, "causal": True, "dropout_p": 0.1})


_few_loops = functools.partial(attention_calls, all_loops=False)

# Each is worth a process of its own.
GROUPS = {
    "race": [(race_calls, torch.bfloat16)],
    "attention-bf16": [(attention_calls, torch.bfloat16)],
    "attention-fp16": [(attention_calls, torch.float16)],
    "attention-sm80": [(on_sm80(_few_loops), dtype) for dtype in HALF_TYPES],
    "attention-short": [
        *((calls, dtype) for calls in (short_calls, additive_mask_calls) for dtype in HALF_TYPES),
        (short_calls, torch.float32),
    ],
    "attention-side-by-side": [(side_by_side_calls, dtype) for dtype in HALF_TYPES],
    "attention-masks": [
        (compact_mask_calls, torch.bfloat16),
        (on_sm80(compact_mask_calls), torch.float16),
        (compact_mask_calls, torch.float32),
    ],
    "attention-wide": [(_few_loops, dtype) for dtype in WIDE_TYPES],
    "attention-merge": [(split_sequence_calls, dtype) for dtype in (*HALF_TYPES, *WIDE_TYPES)],
    "attention-cache": [(cache_calls, dtype) for dtype in HALF_TYPES],
    "attention-cache-others": [
        *((on_sm80(cache_calls), dtype) for dtype in HALF_TYPES),
        *((cache_calls, dtype) for dtype in WIDE_TYPES),
    ],
    "attention-tangents": [
        (calls, dtype) for calls in (tangent_calls, on_sm80(tangent_calls)) for dtype in HALF_TYPES
    ],
    "softmax-bf16": [(softmax_calls, torch.bfloat16)],
    "softmax-fp16": [(softmax_calls, torch.float16)],
    "softmax-wide": [(softmax_calls, dtype) for dtype in WIDE_TYPES],
    "softmax-family-half": [(softmax_family_calls, dtype) for dtype in HALF_TYPES],
    "softmax-family-wide": [(softmax_family_calls, dtype) for dtype in WIDE_TYPES],
}
