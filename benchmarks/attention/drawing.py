"""Draws a shape, and options that `scaled_dot_product_attention` takes, from a seed."""

import math
import random
from dataclasses import replace

import torch

from benchmarks.attention.cells import Cell

MOST_BYTES = 9e9
MOST_BATCH = 32768  # PyTorch's kernels put the batch on a short axis of their grids
FORWARD_SECONDS = (25e-6, 700e-6)  # the backward pass takes about three times as long
MASKS = ("key padding", "bool mask", "documents", "float mask", "bias")


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _length(rng: random.Random, low: int, high: int) -> int:
    """Half are powers of two, as in models."""
    length = _log_uniform(rng, low, high)
    return 2 ** round(math.log2(length)) if rng.random() < 0.5 else round(length)


def _lengths(rng: random.Random) -> tuple[int, int]:
    kind = rng.choices(["self", "window", "cross", "decode"], [9, 4, 5, 3])[0]
    if kind == "cross":
        return _length(rng, 8, 40000), _length(rng, 1, 40000)
    if kind == "decode":
        return rng.choice([1, 1, 1, 1, 2, 4, 5, 8]), _length(rng, 64, 65536)
    length = _length(rng, 128, 32768) if kind == "self" else _length(rng, 2, 128)
    return length, length


def _mode(rng: random.Random, queries: int, keys: int) -> str:
    masks = {"": 10, "key padding": 3, "bool mask": 1, "bias": 2, "bias, key padding": 1}
    if queries <= keys:
        masks["float mask"] = 1
    if queries == keys > 512:
        masks["documents"] = 1
    mask = rng.choices(list(masks), list(masks.values()))[0]
    may_be_causal = 1 < queries <= keys and mask not in ("float mask", "documents")
    causal = may_be_causal and rng.random() < (0.45 if queries == keys else 0.25)
    dropout = queries > 8 and rng.random() < 0.15
    return ", ".join(filter(None, ["causal" * causal, mask, "dropout" * dropout])) or "full"


def _one_sequence(rng: random.Random) -> Cell:
    queries, keys = _lengths(rng)
    heads = rng.choice([1, 2, 3, 4, 6, 8, 8, 12, 12, 16, 16, 20, 24, 28, 32, 32, 40, 64])
    divisors = [n for n in range(1, 9) if heads % n == 0]
    key_heads = rng.choice(divisors) if rng.random() < (0.6 if queries <= 8 else 0.25) else heads
    usual = rng.choices([16, 32, 64, 80, 96, 128, 256], [1, 3, 8, 1, 1, 8, 2])[0]
    size = usual if rng.random() < 0.8 else rng.randrange(16, 257, 8)
    sizes = (192, 128) if rng.random() < 0.03 else (size, 0)
    dtype = rng.choice([torch.bfloat16, torch.float16])
    return Cell(_mode(rng, queries, keys), 1, queries, keys, heads, key_heads, *sizes, dtype)


def forward_seconds(cell: Cell) -> float:
    """A guess for an H100. Below size 64 the exponentials set the time."""
    flops = 4 * cell.queries * cell.keys * cell.heads * max(cell.size, 64)
    moved = 4 * cell.size * (cell.queries * cell.heads + cell.keys * cell.key_heads)
    return cell.batch * max(flops / (900e12 if "causal" in cell.mode else 500e12), moved / 2.5e12)


def peak_bytes(cell: Cell) -> float:
    """A generous guess at PyTorch's memory in the backward pass."""
    masked = any(mask in cell.mode for mask in MASKS)
    plane = cell.queries * cell.keys
    # Its fused kernels keep fp32 sums for whole tiles, and gradients of k and v for every head.
    tokens = 20 * (cell.queries + cell.keys) + 4 * 128
    per_head = tokens * max(cell.size, 32)
    if cell.heads != cell.key_heads and (masked or cell.value_size):  # no fused one may serve it
        per_head += 28 * plane + 16 * cell.keys * cell.size
    elif "bias" in cell.mode:
        per_head += 12 * cell.queries * (cell.keys + 16)
    return cell.batch * cell.heads * per_head + masked * plane * (8 * cell.batch + 24)


def draw(seed: int) -> Cell:
    rng = random.Random(seed)
    while True:
        one = _one_sequence(rng)
        wanted = round(_log_uniform(rng, *FORWARD_SECONDS) / forward_seconds(one))
        cell = replace(one, batch=max(1, min(wanted, MOST_BATCH)))
        while cell.batch > 1 and peak_bytes(cell) > MOST_BYTES:
            cell = replace(cell, batch=cell.batch // 2)
        in_range = FORWARD_SECONDS[0] / 2 < forward_seconds(cell) < FORWARD_SECONDS[1] * 1.5
        if in_range and peak_bytes(cell) <= MOST_BYTES:
            return cell
