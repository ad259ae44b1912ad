"""Checks, then times, a step of other libraries' models with warpmax turned off and on."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

import warpmax
from benchmarks import timing
from benchmarks.results import Record, argument_parser, parse_for_gpu, save, table
from benchmarks.switch.model_steps import ROWS, Row

LIBRARIES = ["timm", "diffusers", "transformers", "sentence_transformers"]
# Rounding grows from layer to layer of random weights. The tests hold small models to far less.
MOST_DIFFERENCE = 0.1


@contextmanager
def turned_on(row: Row, model: Any) -> Iterator[Any]:
    """Yields the switch, or None where the row does without it."""
    with ExitStack() as stack:
        if row.attention == "flash":
            model.set_attention_backend("flash")
            stack.callback(model.set_attention_backend, "native")
        elif row.attention:
            model.set_attn_implementation(row.attention)
            stack.callback(model.set_attn_implementation, "sdpa")
        yield None if row.attention == "warpmax" else stack.enter_context(warpmax.enable())


def measure(name: str, device: str) -> Record:
    row = ROWS[name]
    torch.manual_seed(0)
    model, step = row.build(device)
    want = step().float()
    with turned_on(row, model) as switch:
        difference = ((step() - want).norm() / want.norm()).item()
    assert difference < MOST_DIFFERENCE, f"{name} differs by {difference}"
    seconds = timing.off_and_on(step, 2, lambda: turned_on(row, model))
    taken = "" if row.attention else switch.served.total()
    return {"name": name, "seconds": seconds, "taken": taken, "difference": difference}


def report(results: Record) -> str:
    def line(record: Record) -> list[str]:
        row, (off, on) = ROWS[record["name"]], record["seconds"]
        means = f'`"{row.attention}"`' if row.attention else "The switch"
        figures = f"{off * 1e3:.1f}", f"{on * 1e3:.1f}", f"{off / on:.2f}"
        return [row.label, means, record["taken"], *figures]

    header = ["Step", "Turned on by", "Calls taken", "Off, ms", "On, ms", "Times as fast"]
    return f"Measured on {results['machine']}.\n\n{table(header, map(line, results['models']))}"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=list(ROWS), default=list(ROWS))
    arguments = parse_for_gpu(parser)
    arguments.no_docs |= arguments.models != list(ROWS)  # the manual shows whole runs
    warpmax.enable(flash_attn=True).disable()  # the libraries look for it when they are imported
    warpmax.transformers.register()
    versions = (f"{name} {importlib.import_module(name).__version__}" for name in LIBRARIES)
    results: Record = {"machine": ", ".join([timing.machine("cuda"), *versions]), "models": []}
    for name in arguments.models:
        results["models"].append(measure(name, "cuda"))
        gc.collect()
        # After each model, so that a run that is cut short keeps what it has.
        save(arguments, "switch_models_cuda", results, report(results))
    print(report(results))


if __name__ == "__main__":
    main()
