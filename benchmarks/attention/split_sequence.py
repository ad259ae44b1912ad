"""Checks and times each rank's kernels and merges for a split sequence, beside one whole call.
It also times the largest logit, which QK-clip needs."""

from functools import partial

import torch
from torch import Tensor

import warpmax
from benchmarks import timing
from benchmarks.attention.cells import Cell
from benchmarks.attention.checks import check_output
from benchmarks.attention.ranks_in_turn import RanksInTurn
from benchmarks.results import Record, argument_parser, parse_for_gpu, save, table

# With their numbers of ranks.
CELLS = [
    (Cell("causal", 1, 2**17, 2**17, 16, 16, 128), 8),
    (Cell("causal", 1, 2**17, 2**17, 16, 2, 128), 8),
    (Cell("causal", 1, 50_010, 50_010, 12, 4, 64), 3),
    (Cell("causal", 2, 2**15, 2**15, 32, 8, 128), 4),
    (Cell("causal", 1, 2**16, 2**16, 32, 8, 128), 16),
]
MAX_LOGIT_CELLS = [
    Cell("causal", 2, 8192, 8192, 32, 8, 128),
    Cell("causal", 2, 4096, 4096, 32, 32, 192, 128),
    Cell("causal", 8, 2048, 2048, 32, 32, 64),
    Cell("full", 8, 2048, 2048, 16, 16, 128),
]


def dealt_out(whole: Tensor, ranks: int) -> list[Tensor]:
    chunks = whole.detach().chunk(2 * ranks, 1)
    return [torch.cat([chunks[rank], chunks[-1 - rank]], 1) for rank in range(ranks)]


def put_together(parts: list[Tensor]) -> Tensor:
    early, late = zip(*(part.chunk(2, 1) for part in parts), strict=True)
    return torch.cat([*early, *reversed(late)], 1)


def peak_bytes(work: timing.Work) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return int(torch.cuda.max_memory_allocated() - before)


def measure(cell: Cell, ranks: int) -> Record:
    inputs = cell.inputs("cuda")
    qkv = [leaf.requires_grad_() for leaf in inputs.leaves()]
    forward = partial(warpmax.attention, *qkv, causal=True)
    out = forward()
    grad = torch.randn_like(out)
    backward = partial(torch.autograd.grad, out, qkv, grad, retain_graph=True)

    parts = list(zip(*(dealt_out(t, ranks) for t in qkv), strict=True))
    turns = RanksInTurn(parts, "zigzag", {"causal": True}, {})
    forwards = [partial(turns.forward, rank) for rank in range(ranks)]
    grads = dealt_out(grad, ranks)
    results = [work() | {"grad_out": own} for work, own in zip(forwards, grads, strict=True)]
    sums = turns.zero_sums()
    backwards = [partial(turns.backward, rank, results[rank], sums) for rank in range(ranks)]
    found = [[result["out"] for result in results], [work()["grad_q"] for work in backwards]]
    found += [[pair[side] for pair in sums] for side in range(2)]
    check_output("the split call", inputs, put_together(found[0]))
    for got, want in zip(found, (out, *backward()), strict=True):
        error = (put_together(got).float() - want).norm() / want.float().norm()
        assert error < torch.finfo(want.dtype).eps, "the split call differs from the whole one"

    seconds = partial(timing.device_seconds, calls=1, rounds=3)
    return {
        name: {
            "cell": cell.label(),
            "whole": seconds(whole),
            "ranks": [seconds(work) for work in split],
            "bytes": max(map(peak_bytes, split)) / parts[0][0].nbytes,
        }
        for name, whole, split in (
            ("forward", forward, forwards),
            ("backward", backward, backwards),
        )
    }


def max_logit_cost(cell: Cell) -> Record:
    inputs = cell.inputs("cuda")
    seconds = []
    for wanted in (False, True):
        call = partial(
            warpmax.attention,
            inputs.q,
            inputs.k,
            inputs.v,
            causal=inputs.causal,
            return_max_logit=wanted,
        )
        seconds.append(timing.rested_seconds(call))
    return {"cell": cell.label(), "seconds": seconds}


def max_logit_table(records: list[Record]) -> str:
    rows = [
        [
            r["cell"],
            *(f"{s * 1e6:.0f}" for s in r["seconds"]),
            f"{r['seconds'][1] / r['seconds'][0]:.3f}",
        ]
        for r in records
    ]
    return table(["Cell", "Forward, µs", "With `return_max_logit`", "Ratio"], rows)


def report(results: Record) -> str:
    rows = []
    for record in results["cells"]:
        for direction, found in record.items():
            ranks = len(found["ranks"])
            share, slowest = found["whole"] / ranks, max(found["ranks"])
            mean = sum(found["ranks"]) / ranks
            figures = (share * 1e3, slowest * 1e3, slowest / share, mean / share, found["bytes"])
            rows.append([found["cell"], ranks, direction, *(f"{figure:.2f}" for figure in figures)])
    times = ["Share of one call, ms", "Slowest rank, ms", "Ratio", "Mean rank's ratio"]
    header = ["Cell", "Ranks", "Pass", *times, "Peak memory / the rank's q"]
    tables = table(header, rows), max_logit_table(results["max logit"])
    return "\n".join([f"Measured on {results['machine']}.\n", *tables])


def main() -> None:
    arguments = parse_for_gpu(argument_parser(__doc__))
    results = {
        "machine": timing.machine("cuda"),
        "max logit": [max_logit_cost(cell) for cell in MAX_LOGIT_CELLS],
        "cells": [measure(cell, ranks) for cell, ranks in CELLS],
    }
    save(arguments, "split_sequence_cuda", results, report(results))
    print(report(results))


if __name__ == "__main__":
    main()
