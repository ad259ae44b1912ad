"""Checks, then times, attention on the shapes of real models, beside PyTorch's best."""

import time
from collections.abc import Mapping

from benchmarks import timing
from benchmarks.attention import comparison, measuring, warming
from benchmarks.attention.cells import Cell
from benchmarks.attention.contenders import CPU_CONTENDERS, FLEX, MODEL_CONTENDERS, needs_flex
from benchmarks.attention.model_rows import ROWS, directions, kind
from benchmarks.results import Record, argument_parser, save

# Enough after these short bursts for a GPU at its power limit to raise its clock again.
REST_SECONDS = 0.03


def warm_flex(rows: Mapping[str, Cell], device: str) -> None:
    """Fills the compiler's cache on disk. The backward passes take longest, so they go first."""
    start = time.perf_counter()
    jobs = [
        (name, direction)
        for direction in reversed(measuring.DIRECTIONS)
        for name, cell in rows.items()
        if direction in directions(cell) and needs_flex(cell.shrunken().inputs("cpu"))
    ]
    with warming.worker_pool(warming.WORKERS) as pool:
        futures = [
            pool.submit(warming.compile_flex, rows[name], device, direction == "backward")
            for name, direction in jobs
        ]
        for (name, direction), future in zip(jobs, futures, strict=True):
            if error := future.exception() or future.result():
                print(f"{name}, {direction}: {FLEX} was not warmed: {error}", flush=True)
    print(f"Warmed {len(jobs)} passes in {time.perf_counter() - start:.0f} s", flush=True)


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="rows whose names hold one")
    parser.add_argument("--contenders", nargs="+", choices=list(MODEL_CONTENDERS | CPU_CONTENDERS))
    warm = parser.add_mutually_exclusive_group()
    warm.add_argument("--warm-only", action="store_true", help=f"only compile {FLEX}")
    warm.add_argument("--no-warm", action="store_true", help=f"{FLEX}'s cache is warm already")
    arguments = parser.parse_args()

    device, on_gpu = arguments.device, arguments.device == "cuda"
    rows = {
        name: cell if on_gpu else cell.shrunken()
        for name, cell in ROWS.items()
        if any(part.lower() in name.lower() for part in arguments.only or [""])
    }
    if not rows:
        parser.error(f"no row matches; they are {'; '.join(ROWS)}")
    names = arguments.contenders or (MODEL_CONTENDERS if on_gpu else CPU_CONTENDERS)
    contenders = {name: (MODEL_CONTENDERS | CPU_CONTENDERS)[name] for name in names}
    if FLEX in contenders and not arguments.no_warm:
        warm_flex(rows, device)
    if arguments.warm_only:
        return 0

    records: list[Record] = []
    results: Record = {"machine": measuring.machine(device), "records": records}
    results["copy rate"] = timing.copy_rate() if on_gpu else None
    timer = measuring.quick_timer(device, REST_SECONDS)
    for name, cell in rows.items():
        for record in measuring.measure(cell, contenders, device, timer, directions(cell)):
            records.append(record | {"name": name, "kind": kind(cell)})
            measuring.show(records[-1])
        if records[-1]["fatal"]:
            print("A kernel faulted, so the other rows cannot run.", flush=True)
            break
    tables = comparison.model_tables(results)
    arguments.no_docs |= bool(arguments.only or arguments.contenders)  # the manual shows whole runs
    save(arguments, f"attention_models_{device}", results, tables)
    print(f"\n{tables}")
    return int(bool(measuring.failures(records)))


if __name__ == "__main__":
    raise SystemExit(main())
