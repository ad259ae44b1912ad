"""Checks, then times, a cell's contenders, and records a failure where it would end a run."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from benchmarks import timing
from benchmarks.attention.cells import Cell, Inputs
from benchmarks.attention.checks import check_gradients, check_output
from benchmarks.attention.contenders import OURS, Call, Contender, settings
from benchmarks.results import Record

Timer = Callable[[timing.Work], float]

DIRECTIONS = ("forward", "backward")


def machine(device: str) -> str:
    cudnn = f", cuDNN {torch.backends.cudnn.version()}" if device == "cuda" else ""
    return timing.machine(device) + cudnn


def quick_timer(device: str, rest_seconds: float = 0) -> Timer:
    def seconds(work: timing.Work) -> float:
        if device == "cpu":
            return timing.wall_seconds(work, calls=1, rounds=3)
        time.sleep(rest_seconds)
        return timing.device_seconds(work, rounds=3)

    return seconds


def checked_work(
    name: str, call: Call, inputs: Inputs, backward: bool, any_shape: bool = False
) -> timing.Work:
    out = call()
    check_output(name, inputs, out.detach(), any_shape)
    if not backward:
        return call
    check_gradients(name, inputs, out, any_shape)
    grad = torch.randn_like(out)
    return partial(torch.autograd.grad, out, inputs.leaves(), grad, retain_graph=True)


def gpu_is_lost() -> bool:
    """After a fault in a kernel, every call in the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def measure(
    cell: Cell,
    contenders: Mapping[str, Contender],
    device: str,
    timer: Timer,
    directions: Sequence[str] = DIRECTIONS,
) -> list[Record]:
    """A record for each direction. A contender that refuses the cell, or gets it wrong, has an
    error and no time. The last record is "fatal" if the process has lost the GPU."""
    inputs, records = cell.inputs(device), []
    for direction in directions:
        backward = direction == "backward"
        inputs.require_grad(backward)
        record: Record = {"cell": cell.description(), "direction": direction, "fatal": False}
        record |= {"bytes": inputs.least_bytes(backward), "seconds": {}, "errors": {}}
        records.append(record)
        for name, contender in contenders.items():
            try:
                with settings(name, inputs), warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # each back end's reasons to refuse
                    if (call := contender(inputs)) is not None:
                        record["seconds"][name] = timer(
                            checked_work(name, call, inputs, backward, any_shape=True)
                        )
            except Exception as error:
                first_line = str(error).strip().partition("\n")[0]
                record["errors"][name] = f"{type(error).__name__}: {first_line}"
                if gpu_is_lost():
                    record["fatal"] = True
                    return records
    return records


def failures(records: Sequence[Record]) -> list[str]:
    """Ours, and a peer's that took the GPU with it."""
    return [
        f"{record['name']}, {record['direction']} ({record['cell']}): {name}: {error}"
        for record in records
        for name, error in record["errors"].items()
        if name in OURS or record["fatal"]
    ]


def show(record: Record) -> None:
    parts = [f"{name} {seconds * 1e6:.1f}" for name, seconds in record["seconds"].items()]
    for name, error in record["errors"].items():
        if name in OURS:
            parts.append(f"{name} FAILS ({error})")
        elif "No available kernel" not in error:
            parts.append(f"{name} fails ({error[:80]})")
    print(f"{record['name']}, {record['direction']}: {', '.join(parts)}", flush=True)
