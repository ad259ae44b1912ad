"""Checks, then times, attention on random shapes, beside PyTorch's own choice of back end."""

import argparse
import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import torch

from benchmarks import timing
from benchmarks.attention import comparison, measuring, warming
from benchmarks.attention.cells import Cell
from benchmarks.attention.contenders import CPU_CONTENDERS
from benchmarks.attention.drawing import draw
from benchmarks.results import Record, argument_parser, save

SHAPES = 200
LEAST_SECONDS = 20e-6
SHAPES_PER_TURN = 3  # for each worker, between two looks at the count


def _cell(seed: int, device: str) -> Cell:
    return draw(seed) if device == "cuda" else draw(seed).shrunken()


def _once(work: timing.Work) -> float:
    work()
    return 0


def measure_seed(seed: int, device: str, rehearsal: bool = False) -> list[Record]:
    timer = _once if rehearsal else measuring.quick_timer(device)
    records = measuring.measure(_cell(seed, device), CPU_CONTENDERS, device, timer)
    if not measuring.gpu_is_lost():
        torch.cuda.empty_cache()  # the workers share the GPU's memory
    return records


def _lost(seed: int, device: str, error: BaseException) -> Record:
    """For a worker that died, or could not make the inputs."""
    record = {"cell": _cell(seed, device).description(), "direction": "either", "fatal": True}
    return record | {"seconds": {}, "errors": {"the worker": repr(error)[:200]}}


class Workers:
    """cuDNN takes far longer to plan a shape than to run it, and keeps its plans in the process.
    So the workers rehearse their shapes side by side, and then time them one at a time."""

    def __init__(self, count: int, device: str) -> None:
        self.count, self.device = count, device
        self.pools = [self._start() for _ in range(max(count, 1))]

    def _start(self) -> Executor:
        return warming.worker_pool(1) if self.count else ThreadPoolExecutor(1)

    def close(self) -> None:
        for pool in self.pools:
            pool.shutdown(wait=False, cancel_futures=True)

    def _restart(self, worker: int) -> None:
        self.pools[worker].shutdown()
        self.pools[worker] = self._start()

    def _rehearse(self, seeds: Sequence[int]) -> None:
        futures = [
            self.pools[turn % self.count].submit(measure_seed, seed, self.device, True)
            for turn, seed in enumerate(seeds)
        ]
        lost = {
            turn % self.count
            for turn, future in enumerate(futures)
            if future.exception() or future.result()[-1]["fatal"]
        }
        for worker in lost:
            self._restart(worker)

    def measure(self, seeds: Sequence[int]) -> Iterator[list[Record]]:
        if self.count:
            self._rehearse(seeds)
        for turn, seed in enumerate(seeds):
            own = turn % len(self.pools)
            try:
                found = self.pools[own].submit(measure_seed, seed, self.device).result()
            except Exception as error:
                found = [_lost(seed, self.device, error)]
            if found[-1]["fatal"]:
                self._restart(own)
            yield [record | {"name": f"seed {seed}", "seed": seed} for record in found]


def run(seeds: range, workers: Workers, deadline: float) -> list[Record]:
    """Draws past the end of `seeds` until as many shapes have counted, or have failed."""
    records: list[Record] = []
    first, missing, end = seeds.start, len(seeds), seeds.start + 3 * len(seeds) + 10
    while missing and first < end and time.monotonic() < deadline:
        turn = range(first, first + min(missing, SHAPES_PER_TURN * len(workers.pools)))
        first = turn.stop
        for found in workers.measure(turn):
            for record in found:
                times = record["seconds"].values()
                record["counts"] = len(times) == 2 and min(times) > LEAST_SECONDS
                measuring.show(record | {"name": f"{record['name']} ({record['cell']})"})
            records += found
            missing -= any(r["counts"] for r in found) or bool(measuring.failures(found))
            if time.monotonic() > deadline or (found[-1]["fatal"] and not workers.count):
                return records
    return records


def _seeds(text: str) -> range:
    first, _, end = text.partition(":")
    if not (seeds := range(int(first), int(end or int(first) + 1))):
        raise argparse.ArgumentTypeError(f"{text} holds no seed")
    return seeds


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--seeds", type=_seeds, default=range(SHAPES), metavar="FIRST[:END]")
    parser.add_argument("--time-limit", type=float, default=math.inf, metavar="SECONDS")
    parser.add_argument("--worst", type=int, default=20, help="how many cells to list")
    parser.add_argument("--workers", type=int, help="processes; with 0 all runs in this one")
    arguments = parser.parse_args()

    device, seeds, count = arguments.device, arguments.seeds, arguments.workers
    if count is None:
        count = min(warming.WORKERS, len(seeds) // SHAPES_PER_TURN) if device == "cuda" else 0
    deadline = time.monotonic() + arguments.time_limit
    with contextlib.closing(Workers(count, device)) as workers:
        records = run(seeds, workers, deadline)
    results = {"machine": measuring.machine(device), "records": records}
    tables = comparison.random_tables(results, LEAST_SECONDS, arguments.worst)
    arguments.no_docs |= len(seeds) < SHAPES  # the manual shows whole runs
    save(arguments, f"attention_random_{device}", results, tables)
    print(f"\n{tables}")
    return int(bool(measuring.failures(records)))


if __name__ == "__main__":
    raise SystemExit(main())
