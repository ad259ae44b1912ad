"""Times attention's forward mode and second derivative against PyTorch's math back end."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import warpmax
from benchmarks import timing
from benchmarks.results import Record, argument_parser, parse_for_gpu, save, table

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Tokens = tuple[Tensor, ...]

HEADS, SIZES = 16, (64, 128)
BATCH, LENGTH = 2, 4096
LONG_LENGTHS = (16_384, 65_536)


def math_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    heads_first = [t.transpose(1, 2) for t in (q, k, v)]
    with sdpa_kernel(SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(
            heads_first[0], heads_first[1], heads_first[2], is_causal=causal
        )
    return out.transpose(1, 2)


def jvp(attend: Attend, qkv: Tokens, steps: Tokens) -> Sequence[Tensor]:
    return torch.func.jvp(attend, qkv, steps)[:2]


def gradient_penalty(attend: Attend, qkv: Tokens, steps: Tokens) -> Sequence[Tensor]:
    """Forward, backward with a graph, and backward from the gradients' squared norm."""
    leaves = [t.detach().requires_grad_() for t in qkv]
    first = torch.autograd.grad(attend(*leaves), leaves, steps[0], create_graph=True)
    return torch.autograd.grad([grad.square().sum() for grad in first], leaves)


def through_a_jvp(attend: Attend, qkv: Tokens, steps: Tokens) -> Sequence[Tensor]:
    """A jvp, and backward from its tangent."""
    leaves = tuple(t.detach().requires_grad_() for t in qkv)
    return torch.autograd.grad(jvp(attend, leaves, steps)[1], leaves, steps[0])


WORKS = {"jvp": jvp, "Gradient penalty": gradient_penalty, "Backward through a jvp": through_a_jvp}


def _inputs(batch: int, length: int, size: int) -> tuple[Tokens, Tokens]:
    tokens = torch.randn(6, batch, length, HEADS, size, device="cuda", dtype=torch.bfloat16)
    qkv, steps = (tuple(t.clone() for t in three) for three in tokens.split(3))
    return qkv, steps


def _check(found: Sequence[Tensor], name: str, plain: Attend, inputs: Sequence[Tokens]) -> None:
    """One head of one sequence, against float64."""
    qkv, steps = (tuple(t[-1:, :, -1:].double() for t in three) for three in inputs)
    for got, want in zip(found, WORKS[name](plain, qkv, steps), strict=True):
        assert (got[-1:, :, -1:] - want).norm() < 2**-6 * want.norm(), "warpmax is wrong"


def measure(size: int, causal: bool) -> Record:
    inputs = _inputs(BATCH, LENGTH, size)
    ours, plain = (partial(f, causal=causal) for f in (warpmax.attention, math_attention))
    seconds = {}
    for name, work in WORKS.items():
        _check(work(ours, *inputs), name, plain, inputs)
        seconds[name] = [
            timing.device_seconds(partial(work, ours, *inputs)),
            timing.device_seconds(partial(work, plain, *inputs), calls=1, rounds=3),
        ]
    forward = timing.device_seconds(partial(ours, *inputs[0]))
    return {"cell": f"{size}{', causal' * causal}", "forward": forward, "seconds": seconds}


def measure_long(length: int) -> Record:
    inputs, costs = _inputs(1, length, SIZES[-1]), {}
    for name, work in WORKS.items():
        call = partial(work, warpmax.attention, *inputs)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        assert all(result.sum().isfinite() for result in call()), "warpmax is wrong"
        costs[name] = timing.round_seconds(call, 1), torch.cuda.max_memory_allocated() - before
    return {"length": length, "costs": costs}


def report(results: Record) -> str:
    cells = table(
        ["Head size", "Work", "warpmax", "In forward passes", "Math back end", "Speed-up"],
        (
            [
                r["cell"],
                name,
                f"{ours * 1e3:.2f}",
                f"{ours / r['forward']:.1f}",
                f"{math * 1e3:.1f}",
                f"{math / ours:.1f}",
            ]
            for r in results["cells"]
            for name, (ours, math) in r["seconds"].items()
        ),
    )
    long = table(
        ["Tokens", *WORKS],
        (
            [f"{r['length']:,}", *(f"{s * 1e3:.0f} ({b >> 20})" for s, b in r["costs"].values())]
            for r in results["long"]
        ),
    )
    return (
        f"{results['machine']}.\n"
        f"Milliseconds for {BATCH} sequences of {LENGTH} tokens.\n\n{cells}\n"
        f"Milliseconds for one sequence at head size {SIZES[-1]}, and the most MiB in use beside "
        f"the inputs.\n\n{long}"
    )


def main() -> None:
    arguments = parse_for_gpu(argument_parser(__doc__))
    torch.manual_seed(0)
    results: Record = {
        "machine": timing.machine("cuda"),
        "cells": [measure(size, causal) for causal in (False, True) for size in SIZES],
        "long": [measure_long(length) for length in LONG_LENGTHS],
    }
    save(arguments, "attention_derivatives_cuda", results, report(results))
    print(report(results))


if __name__ == "__main__":
    main()
