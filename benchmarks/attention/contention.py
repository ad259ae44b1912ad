"""Times attention while another stream holds a multiprocessor, as overlapped NCCL does."""

import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks import timing
from benchmarks.attention import comparison, measuring
from benchmarks.attention.cells import Cell
from benchmarks.attention.contenders import MODEL_CONTENDERS
from benchmarks.attention.model_rows import ROWS
from benchmarks.results import Record, argument_parser, parse_for_gpu, save

CELLS = {
    "Dense": Cell("full", 16, 2048, 2048, 16, 16, 128),
    "Causal": Cell("causal", 16, 2048, 2048, 16, 16, 128),
    "ViT": ROWS["ViT"],
    "Tiny": ROWS["Tiny"],
}
LEAST_TILES = 20  # for each multiprocessor; with fewer, the last round of tiles sets the time
LARGEST_TILE = 192
REST_SECONDS = 0.1
CYCLES_PER_SECOND = 2e9


def while_held(timer: Callable[[], float], seconds: float) -> float:
    """One spinning thread takes registers, so a block that needs all of them cannot join it.

    Nothing can end the spin early, so it is sized to last `seconds`, and longer if that fails.
    """
    side = torch.cuda.Stream()
    for attempt in range(3):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(int((REST_SECONDS + seconds * 3**attempt) * CYCLES_PER_SECOND))
        time.sleep(REST_SECONDS)
        taken = timer()
        held_throughout = not side.query()
        side.synchronize()
        if held_throughout:
            return taken
    raise RuntimeError("the spin ended before the measurement did")


def measure(name: str, cell: Cell, contender: str, direction: str) -> Record:
    """The record's time is that with the GPU free."""
    held: Record = {}

    def free_then_held(work: timing.Work) -> float:
        timer = partial(timing.device_seconds, work, rounds=3)
        work()  # loading a kernel or allocating memory would wait for the spin
        time.sleep(REST_SECONDS)
        start = time.perf_counter()
        free = timer()
        held[contender] = while_held(timer, 3 * (time.perf_counter() - start) + 0.02)
        return free

    contenders = {contender: MODEL_CONTENDERS[contender]}
    (record,) = measuring.measure(cell, contenders, "cuda", free_then_held, [direction])
    record |= {"name": name, "held": held}
    both = record["seconds"] | {f"{who} held": seconds for who, seconds in held.items()}
    measuring.show(record | {"seconds": both})
    return record


def main() -> int:
    parser = argument_parser(__doc__)
    default = ["warpmax", "cuDNN"]
    parser.add_argument("--contenders", nargs="+", choices=list(MODEL_CONTENDERS), default=default)
    arguments = parse_for_gpu(parser)

    multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
    records: list[Record] = []
    results = {"machine": measuring.machine("cuda"), "records": records}
    jobs = [
        (name, cell, contender, direction)
        for name, cell in CELLS.items()
        if cell.batch * cell.heads * cell.queries >= LEAST_TILES * LARGEST_TILE * multiprocessors
        for direction in measuring.DIRECTIONS
        for contender in arguments.contenders
    ]
    for job in jobs:
        records.append(measure(*job))
        if records[-1]["fatal"]:
            break
    tables = comparison.contention_table(results)
    arguments.no_docs |= arguments.contenders != default  # the manual shows whole runs
    save(arguments, "attention_contention_cuda", results, tables)
    print(f"\n{tables}")
    return int(bool(measuring.failures(records)))


if __name__ == "__main__":
    raise SystemExit(main())
