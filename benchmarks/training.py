"""Times whole training steps on warpmax, "sdpa" and "eager", and writes a table and JSON."""

import argparse
import gc
import importlib.util
import json
import math
from pathlib import Path

import timing
import torch
import transformers
from tables import Record, table
from training_models import MODELS, Model

CONTENDERS = ("warpmax", "sdpa", "eager")


def measure(model: Model, attention: str, device: str, rounds: int) -> Record:
    on_gpu = device == "cuda"
    if on_gpu:
        gc.collect()  # the last contender's model
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with model.step(attention, device, tiny=not on_gpu) as (step, tokens):
        first_loss = step().item()
        seconds = timing.wall_seconds(step, calls=5, rounds=rounds)
        last_loss = step().item()
    if not math.isfinite(last_loss):
        raise AssertionError(f"{model.label} on {attention} has the loss {last_loss}")
    return {
        "seconds": seconds,
        "tokens per second": tokens / seconds,
        "peak bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
        "losses": [first_loss, last_loss],
    }


def compare(name: str, device: str, rounds: int) -> Record:
    """A contender that runs out of memory has None."""
    model = MODELS[name]
    label = model.label if device == "cuda" else f"tiny {name}"
    found: dict[str, Record | None] = {}
    for attention in CONTENDERS:
        try:
            found[attention] = measure(model, attention, device, rounds)
        except torch.OutOfMemoryError:
            found[attention] = None
        print(f"{label}, {attention}: {found[attention] or 'out of memory'}", flush=True)
    return {"model": label, "contenders": found}


def report(results: Record) -> str:
    speeds, peaks = [], []
    for record in results["models"]:
        found = [record["contenders"][name] for name in CONTENDERS]
        rates = [f and f["tokens per second"] for f in found]
        ratio = f"{rates[0] / rates[1]:.2f}" if rates[0] and rates[1] else ""
        cells = [f"{rate:,.0f}" if rate else "out of memory" for rate in rates]
        speeds.append([record["model"], *cells, ratio])
        if any(f and f["peak bytes"] for f in found):
            cells = [f"{f['peak bytes'] / 2**30:.1f}" if f else "out of memory" for f in found]
            peaks.append([record["model"], *cells])
    text = f"{results['machine']}\n\n"
    text += table(["Tokens per second", *CONTENDERS, "warpmax / sdpa"], speeds)
    return text + ("\n" + table(["Peak memory, GiB", *CONTENDERS], peaks) if peaks else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default=default_device, help="cpu runs tiny models"
    )
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3, help="of five steps; the median counts")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds got {arguments.rounds}; it takes at least 1")
    if "megatron" in arguments.models and not importlib.util.find_spec("megatron"):
        print("megatron is left out, as megatron-core is not installed")
        arguments.models.remove("megatron")
    arguments.out.mkdir(parents=True, exist_ok=True)
    stem = arguments.out / f"training_{arguments.device}"

    machine = f"{timing.machine(arguments.device)}, transformers {transformers.__version__}"
    results: Record = {"machine": machine, "models": []}
    for name in arguments.models:
        results["models"].append(compare(name, arguments.device, arguments.rounds))
        # After each model, so that a run that is cut short keeps what it has.
        stem.with_suffix(".json").write_text(json.dumps(results) + "\n")
        stem.with_suffix(".md").write_text(report(results))
    print(f"\n{report(results)}\nWritten to {stem}.*")


if __name__ == "__main__":
    main()
