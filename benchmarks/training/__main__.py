"""Times whole training steps on warpmax, "sdpa" and "eager". The CPU runs tiny models."""

import gc
import importlib.util
import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

import torch
import transformers

from benchmarks import timing
from benchmarks.results import Record, argument_parser, save, table
from benchmarks.training.models import MODELS, Model

FUSED = "warpmax, fused loss"
CONTENDERS = ("warpmax", "sdpa", "eager", FUSED)
STEPS_PER_ROUND = 5


class Training:
    """One contender's model, which stays alive while the others take their turns."""

    def __init__(self, model: Model, contender: str, device: str, stack: ExitStack) -> None:
        on_gpu = device == "cuda"
        gc.collect()  # a contender that ran out of memory
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        others_bytes = torch.cuda.memory_allocated() if on_gpu else 0
        attention = "warpmax" if contender == FUSED else contender
        with ExitStack() as own:
            self.step, self.tokens = own.enter_context(
                model.step(attention, device, tiny=not on_gpu, fused_loss=contender == FUSED)
            )
            self.first_loss = self.step().item()
            self.step()  # the first one with the optimiser's state
            stack.enter_context(own.pop_all())
        self.peak_bytes = torch.cuda.max_memory_allocated() - others_bytes if on_gpu else None
        self.times: list[float] = []

    def time_round(self) -> None:
        self.times.append(timing.round_seconds(self.step, STEPS_PER_ROUND))

    def record(self) -> Record:
        last_loss = self.step().item()
        if not math.isfinite(last_loss):
            raise AssertionError(f"the loss went from {self.first_loss} to {last_loss}")
        seconds = statistics.median(self.times)
        return {
            "seconds": seconds,
            "rounds": self.times,
            "tokens per second": self.tokens / seconds,
            "peak bytes": self.peak_bytes,
            "losses": [self.first_loss, last_loss],
        }


def take_turns(model: Model, names: Sequence[str], device: str, rounds: int) -> Record:
    """A contender that runs out of memory has None."""
    with ExitStack() as stack:
        trainings = {}
        for name in names:
            with suppress(torch.OutOfMemoryError):
                trainings[name] = Training(model, name, device, stack)
        for training in trainings.values():
            training.step()  # to fill the allocator's cache again
        for _ in range(rounds):
            for training in trainings.values():
                training.time_round()
        return {name: trainings[name].record() if name in trainings else None for name in names}


def compare(name: str, device: str, rounds: int) -> Record:
    model = MODELS[name]
    label = model.label if device == "cuda" else f"tiny {name}"
    # The host's speed drifts by more than these may differ. Eager needs all the memory.
    close = ["warpmax", "sdpa", FUSED] if model.can_fuse_loss else ["warpmax", "sdpa"]
    found = take_turns(model, close, device, rounds)
    found |= take_turns(model, ["eager"], device, rounds)
    for attention, record in found.items():
        print(f"{label}, {attention}: {record or 'out of memory'}", flush=True)
    return {"model": label, "contenders": found}


def _row(record: Record, figure: Callable[[Record], str]) -> list[str]:
    cells = {name: figure(f) if f else "out of memory" for name, f in record["contenders"].items()}
    return [record["model"], *(cells.get(name, "") for name in CONTENDERS)]


def report(results: Record) -> str:
    speeds, peaks = [], []
    for record in results["models"]:
        found = record["contenders"]
        ratios = [
            f"{found['sdpa']['seconds'] / ours['seconds']:.2f}" if ours and found["sdpa"] else ""
            for ours in (found["warpmax"], found.get(FUSED))
        ]
        speeds.append(_row(record, lambda f: f"{f['tokens per second']:,.0f}") + ratios)
        if any(f and f["peak bytes"] for f in found.values()):
            peaks.append(_row(record, lambda f: f"{f['peak bytes'] / 2**30:.1f}"))
    text = f"Measured on {results['machine']}.\n\n"
    text += table(["Tokens per second", *CONTENDERS, "warpmax / sdpa", "fused / sdpa"], speeds)
    return text + ("\n" + table(["Peak memory, GiB", *CONTENDERS], peaks) if peaks else "")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3, help="of five steps; the median counts")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds got {arguments.rounds}; it takes at least 1")
    if "megatron" in arguments.models and not importlib.util.find_spec("megatron"):
        print("megatron is left out, as megatron-core is not installed")
        arguments.models.remove("megatron")

    machine = f"{timing.machine(arguments.device)}, transformers {transformers.__version__}"
    results: Record = {"machine": machine, "models": []}
    for name in arguments.models:
        results["models"].append(compare(name, arguments.device, arguments.rounds))
        # After each model, so that a run that is cut short keeps what it has.
        save(arguments, f"training_{arguments.device}", results, report(results))
    print(f"\n{report(results)}")


if __name__ == "__main__":
    main()
