"""Checks, then times, softmax beside its peers."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from torch import Tensor

import warpmax
from benchmarks import timing
from benchmarks.results import Record, argument_parser, save
from benchmarks.softmax import cells, report
from benchmarks.softmax.cells import SCALE, Cell, Inputs
from benchmarks.softmax.contenders import CONTENDERS, Function, warm_compile_cache
from warpmax import _reference

CHECKED_QUERIES = 64


def check(name: str, inputs: Inputs, y: Tensor, grad_x: Tensor | None) -> None:
    """Holds the last rows of the first and the last head against float64."""
    for plane in (0, -1):
        rows = (plane, plane, slice(-CHECKED_QUERIES, None))
        x = inputs.x[rows].detach().double().requires_grad_()
        hide, bias = (
            t if t is None else t.expand(y.shape)[rows] for t in (inputs.hide, inputs.bias)
        )
        score = _reference.scores(x, scale=SCALE, hide=hide, bias=bias, causal=inputs.causal)
        want = _reference.probabilities(score)
        if inputs.dropout_p:
            kept = y[rows] != 0
            assert abs(kept.double().mean() - (1 - inputs.dropout_p)) < 0.02, (
                f"{name}'s dropout rate"
            )
            want = want * kept / (1 - inputs.dropout_p)
        (want_grad,) = torch.autograd.grad(want, x, inputs.grad[rows].double())

        # The peers round the scaled scores to the input's type.
        info = torch.finfo(y.dtype)
        tolerance = max(info.eps, 2e-5) * (1 if name == "warpmax" else 4)
        for got, exact in ((y, want), (grad_x, want_grad)):
            if got is not None:
                underflow = info.tiny * info.eps * exact.numel() ** 0.5
                error = (got[rows] - exact).norm()
                assert error <= tolerance * exact.norm() + underflow, f"{name} is wrong"


def time_function(name: str, function: Function, inputs: Inputs) -> dict[str, float]:
    """Seconds by direction. A peer that refuses a direction, or gets it wrong, has no entry."""
    seconds = timing.seconds_on(inputs.x)
    grad = inputs.grad.clone()  # Apex overwrites it
    times = {}
    try:
        y = function(inputs.x)
        check(name, inputs, y.detach(), None)
        times["forward"] = seconds(lambda: function(inputs.x))
        backward = partial(torch.autograd.grad, y, inputs.x, grad, retain_graph=True)
        check(name, inputs, y.detach(), backward()[0])
        times["backward"] = seconds(backward)
    except (AssertionError, RuntimeError) as error:
        if name == "warpmax":
            raise
        print(f"{name} fails: {str(error).splitlines()[0]}", flush=True)
    return times


def measure(cell: Cell, names: list[str], device: str, copy_rate: float | None = None) -> Record:
    torch.manual_seed(0)
    inputs = cell.inputs(device)
    seconds = {
        name: time_function(name, function, inputs)
        for name in names
        if (function := CONTENDERS[name](inputs)) is not None
    }
    dtype = str(cell.dtype).removeprefix("torch.")
    record: Record = {"mode": cell.mode, "shape": cell.shape, "dtype": dtype, "seconds": seconds}
    if copy_rate is not None:
        least = dict(zip(report.DIRECTIONS, cells.least_bytes(inputs), strict=True))
        record["share"] = {
            name: {
                way: round(100 * least[way] / copy_rate / time, 2) for way, time in times.items()
            }
            for name, times in seconds.items()
        }
    print(f"{cell.mode} {dtype} {cell.shape}: checked and timed", flush=True)
    return record


def tiny_calls() -> dict[str, float]:
    x = torch.randn(1, 4, 32, 32, device="cuda", dtype=torch.bfloat16)
    hide = x > 0
    calls: dict[str, timing.Work] = {
        "`torch.softmax(x, -1)`": lambda: torch.softmax(x, -1),
        "`warpmax.softmax(x)`": lambda: warpmax.softmax(x),
        "`warpmax.softmax(x, scale=s, hide=m, causal=True)`": lambda: warpmax.softmax(
            x, scale=SCALE, hide=hide, causal=True
        ),
    }
    return {name: timing.wall_seconds(call, calls=2000) for name, call in calls.items()}


def run_on_gpu(names: list[str]) -> Record:
    results: Record = {"machine": timing.machine("cuda"), "tiny call": tiny_calls()}
    # A process needs a core or two and up to 8 GiB of GPU memory.
    workers = min(len(os.sched_getaffinity(0)) // 2, torch.cuda.mem_get_info()[0] // 2**33)
    if "torch.compile" in names and workers > 1:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(warm_compile_cache, cells.grid()))

    rate = results["copy rate"] = timing.copy_rate()
    results["grid"] = [measure(cell, names, "cuda", rate) for cell in cells.grid()]
    for part, others in {
        "float16": cells.grid(torch.float16),
        "float32": cells.grid(torch.float32),
        "between": cells.between(),
    }.items():
        results[part] = [measure(cell, ["warpmax"], "cuda", rate) for cell in others]
    return results


def main() -> None:
    parser = argument_parser(__doc__)
    peers = [name for name in CONTENDERS if name != "warpmax"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="on the GPU")
    arguments = parser.parse_args()

    on_gpu = arguments.device == "cuda"
    if on_gpu:
        results = run_on_gpu(["warpmax", *arguments.peers])
    else:
        records = [measure(cell, ["warpmax", "eager"], "cpu") for cell in cells.cpu_cells()]
        results = {"machine": timing.machine("cpu"), "cpu": records}
    tables = report.gpu_tables(results) if on_gpu else report.cpu_table(results)
    chart = report.draw_chart if on_gpu else None
    save(arguments, f"softmax_{arguments.device}", results, tables, chart)
    print(f"\n{tables}")


if __name__ == "__main__":
    main()
