"""Checks, then times, attention beside its peers, and writes a table, JSON and a chart."""

import argparse
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import attention_cells as cells
import attention_report as report
import timing
import torch
from attention_cells import Cell, Inputs
from attention_contenders import CPU_CONTENDERS, GPU_CONTENDERS, OURS, Call
from tables import Record
from torch import Tensor

import warpmax
from warpmax import _reference

CHECKED_QUERIES = 64


def check(name: str, inputs: Inputs, out: Tensor) -> None:
    """Holds the last rows of the first and the last head against float64."""
    first_key = 0 if inputs.offsets is None else int(inputs.offsets[-2])
    rows = slice(-min(CHECKED_QUERIES, inputs.k.shape[1] - first_key), None)
    scores = (len(out), inputs.q.shape[2], inputs.q.shape[1], inputs.k.shape[1])
    for end in (0, -1):
        q = inputs.q[end, rows, end][None, :, None].double()
        k, v = (t[end, first_key:, end][None, :, None].double() for t in (inputs.k, inputs.v))
        hide, bias = (
            t if t is None else t.expand(scores)[end, end, rows] for t in (inputs.hide, inputs.bias)
        )
        want = _reference.attention(q, k, v, causal=inputs.causal, hide=hide, bias=bias)[0][0, :, 0]
        error = (out[end, rows, end] - want).norm() / want.norm()
        if inputs.dropout_p:  # the mask is unknown, but the noise that it adds is not
            noise = (inputs.dropout_p / (1 - inputs.dropout_p)) ** 0.5
            assert abs(error / noise - 1) < 0.25, f"{name}'s dropout is wrong"
        else:
            assert error < max(torch.finfo(out.dtype).eps, 1e-5), f"{name} is wrong"


def measure(
    cell: Cell, contenders: Mapping[str, Callable[[Inputs], Call | None]], device: str
) -> Record:
    """A peer that refuses the cell, or gets it wrong, has no time."""
    inputs = cell.inputs(device)
    timer = (
        timing.device_seconds
        if device == "cuda"
        else partial(timing.wall_seconds, calls=1, rounds=15)
    )
    seconds = {}
    for name, contender in contenders.items():
        try:
            if (call := contender(inputs)) is not None:
                check(name, inputs, call())
                seconds[name] = timer(call)
        except (AssertionError, RuntimeError) as error:
            if name in OURS:
                raise
            print(f"{name} fails: {str(error).splitlines()[0]}", flush=True)
    times = ", ".join(f"{name} {time * 1e6:.0f}" for name, time in seconds.items())
    print(f"{cell.label()}: {times} microseconds", flush=True)
    work = {"flops": inputs.flops(), "bytes": inputs.least_bytes()}
    return {"cell": cell.label(), **work, "seconds": seconds}


def tiny_calls() -> dict[str, float]:
    q = torch.randn(1, 32, 4, 64, device="cuda", dtype=torch.bfloat16)
    t = q.transpose(1, 2)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    calls: dict[str, timing.Work] = {
        "PyTorch's `scaled_dot_product_attention`": lambda: sdpa(t, t, t, is_causal=True),
        "`warpmax.attention`": lambda: warpmax.attention(q, q, q, causal=True),
    }
    return {name: timing.wall_seconds(call, calls=2000) for name, call in calls.items()}


def extra_bytes(length: int) -> int:
    """The peak memory of a causal call with a key mask, beyond its inputs and its output."""
    q = torch.randn(1, length, 16, 128, device="cuda", dtype=torch.bfloat16)
    hide = torch.arange(length, device="cuda") >= length - 1000
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = warpmax.attention(q, q, q, causal=True, hide=hide)
    return int(torch.cuda.max_memory_allocated() - before - out.nbytes)


def run_on_gpu(names: list[str]) -> Record:
    contenders = {name: GPU_CONTENDERS[name] for name in names}
    return {
        "machine": f"{timing.machine('cuda')}, cuDNN {torch.backends.cudnn.version()}",
        "tiny call": tiny_calls(),
        "extra bytes": {length: extra_bytes(length) for length in (16_384, 163_840)},
        "copy rate": timing.copy_rate(),
        "grids": {
            title: [measure(cell, contenders, "cuda") for cell in grid]
            for title, grid in cells.gpu_grids().items()
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default_device)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    peers = [name for name in GPU_CONTENDERS if name not in OURS]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="on the GPU")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    stem = arguments.out / f"attention_{arguments.device}"

    if arguments.device == "cuda":
        results = run_on_gpu([*OURS, *arguments.peers])
    else:
        records = [measure(cell, CPU_CONTENDERS, "cpu") for cell in cells.cpu_cells()]
        results = {"machine": timing.machine("cpu"), "cpu": records}
    stem.with_suffix(".json").write_text(json.dumps(results) + "\n")
    text = report.gpu_tables(results) if arguments.device == "cuda" else report.cpu_table(results)
    stem.with_suffix(".md").write_text(text)
    if arguments.device == "cuda":
        report.draw_chart(results, stem.with_suffix(".png"))
    print(f"\n{text}\nWritten to {stem}.*")


if __name__ == "__main__":
    main()
