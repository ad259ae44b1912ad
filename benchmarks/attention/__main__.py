"""Checks, then times, attention beside its peers."""

import time
from collections.abc import Mapping
from functools import partial

import torch

import warpmax
from benchmarks import timing
from benchmarks.attention import cells, report
from benchmarks.attention.cells import Cell, Inputs
from benchmarks.attention.contenders import (
    CPU_CONTENDERS,
    DETERMINISTIC,
    GPU_CONTENDERS,
    OURS,
    Call,
    Contender,
    kernel_choice,
)
from benchmarks.attention.measuring import checked_work, machine
from benchmarks.results import Record, argument_parser, save

# A GPU at its power limit lowers its clock, and the next contender would start with that.
REST_SECONDS = 0.1


def time_call(name: str, call: Call, inputs: Inputs, backward: bool) -> float:
    work = checked_work(name, call, inputs, backward)
    time.sleep(REST_SECONDS)
    return timing.seconds_on(inputs.q)(work)


def measure(cell: Cell, contenders: Mapping[str, Contender], device: str, backward: bool) -> Record:
    """A peer that refuses the cell, or gets it wrong, has no time."""
    inputs = cell.inputs(device)
    inputs.require_grad(backward)
    seconds = {}
    for name, contender in contenders.items():
        try:
            with kernel_choice(name):
                if (call := contender(inputs)) is not None:
                    seconds[name] = time_call(name, call, inputs, backward)
        except (AssertionError, RuntimeError) as error:
            if name in OURS:
                raise
            print(f"{name} fails: {str(error).splitlines()[0]}", flush=True)
    times = ", ".join(f"{name} {taken * 1e6:.1f}" for name, taken in seconds.items())
    print(f"{cell.label()}: {times} microseconds", flush=True)
    work = {"flops": inputs.flops() * (2.5 if backward else 1), "bytes": inputs.least_bytes()}
    return {"cell": cell.label(), **work, "seconds": seconds}


def tiny_calls(backward: bool) -> Record:
    """Seconds of wall time by kind of call, for warpmax and for PyTorch. They take turns, as the
    host's speed drifts."""

    def compare(needs_grad: bool, dropout_p: float) -> list[float]:
        q = torch.randn(1, 32, 4, 64, device="cuda", dtype=torch.bfloat16)
        t = q.transpose(1, 2).detach().requires_grad_(needs_grad)
        q.requires_grad_(needs_grad)
        sdpa = torch.nn.functional.scaled_dot_product_attention
        ours: Call = partial(warpmax.attention, q, q, q, causal=True, dropout_p=dropout_p)
        theirs: Call = partial(sdpa, t, t, t, is_causal=True, dropout_p=dropout_p)
        if not backward:
            return timing.wall_seconds_in_turn([ours, theirs], calls=500)
        steps: list[timing.Work] = [
            lambda: torch.autograd.grad(ours(), q, q),
            lambda: torch.autograd.grad(theirs(), t, t),
        ]
        return timing.wall_seconds_in_turn(steps, calls=200)

    if backward:
        return {"Forward and backward": compare(True, 0), "With dropout": compare(True, 0.1)}
    return {
        "Without autograd": compare(False, 0),
        "With autograd": compare(True, 0),
        "With autograd and dropout": compare(True, 0.1),
    }


def extra_bytes(length: int, backward: bool) -> int:
    """The peak memory of a causal call with a key mask, beyond its inputs and its results."""
    q = torch.randn(1, length, 16, 128, device="cuda", dtype=torch.bfloat16)
    qkv = [q.detach().requires_grad_(backward) for _ in range(3)]
    hide = torch.arange(length, device="cuda") >= length - 1000
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = [warpmax.attention(*qkv, causal=True, hide=hide)]
    if backward:
        results += torch.autograd.grad(results[0], qkv, q)
    return int(torch.cuda.max_memory_allocated() - before - sum(t.nbytes for t in results))


def run_on_gpu(peers: list[str], backward: bool) -> Record:
    ours = [name for name in OURS if backward or name != DETERMINISTIC]
    contenders = {name: GPU_CONTENDERS[name] for name in (*ours, *peers)}
    return {
        "machine": machine("cuda"),
        "tiny call": tiny_calls(backward),
        "extra bytes": {length: extra_bytes(length, backward) for length in (16_384, 163_840)},
        "copy rate": timing.copy_rate(),
        "grids": {
            title: [measure(cell, contenders, "cuda", backward) for cell in grid]
            for title, grid in cells.gpu_grids().items()
            if not (backward and title == "decode")
        },
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("direction", choices=["forward", "backward"])
    peers = [name for name in GPU_CONTENDERS if name not in OURS]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="on the GPU")
    arguments = parser.parse_args()

    on_gpu, backward = arguments.device == "cuda", arguments.direction == "backward"
    if on_gpu:
        results = run_on_gpu(arguments.peers, backward)
    else:
        records = [measure(cell, CPU_CONTENDERS, "cpu", backward) for cell in cells.cpu_cells()]
        results = {"machine": timing.machine("cpu"), "cpu": records}
    results["direction"] = arguments.direction
    tables = report.gpu_tables(results) if on_gpu else report.cpu_table(results)
    chart = report.draw_chart if on_gpu else None
    save(arguments, f"attention_{arguments.direction}_{arguments.device}", results, tables, chart)
    print(f"\n{tables}")


if __name__ == "__main__":
    main()
