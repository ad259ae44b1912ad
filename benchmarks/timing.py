"""Timers, and the memory limit that times are held against."""

import platform
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch._functorch import config as functorch_config

Work = Callable[[], object]


def device_seconds(work: Work, calls: int = 5, rounds: int = 5) -> float:
    """The median GPU time of one call. The GPU is kept busy while a round's calls are queued, so
    that the cost of launching them is hidden."""
    work()
    start = time.perf_counter()
    work()
    queue_cycles = int((time.perf_counter() - start) * calls * 4e9) + 1_000_000
    times = []
    for _ in range(rounds):
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(queue_cycles)
        begin.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        times.append(begin.elapsed_time(end) / 1e3 / calls)
    return float(statistics.median(times))


def rested_seconds(work: Work) -> float:
    """`device_seconds` after a rest, as a GPU at its power limit has lowered its clock."""
    time.sleep(0.1)
    return device_seconds(work)


def _await_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def round_seconds(work: Work, calls: int) -> float:
    """The wall time of one call among several in a row, launch cost included."""
    _await_gpu()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    _await_gpu()
    return (time.perf_counter() - start) / calls


def _medians_after_warm_up(rounds: Sequence[Sequence[float]]) -> list[float]:
    return [statistics.median(own) for own in zip(*rounds[1:], strict=True)]


def wall_seconds_in_turn(works: Sequence[Work], calls: int, rounds: int = 7) -> list[float]:
    """Each one's median over the rounds, after one to warm up."""
    times = [[round_seconds(work, calls) for work in works] for _ in range(1 + rounds)]
    return _medians_after_warm_up(times)


def wall_seconds(work: Work, calls: int, rounds: int = 7) -> float:
    return wall_seconds_in_turn([work], calls, rounds)[0]


def off_and_on(
    work: Work, calls: int, turned_on: Callable[[], AbstractContextManager[object]]
) -> list[float]:
    """Medians of wall time. They take turns, after a round to warm up."""
    rounds = []
    for _ in range(6):
        off = round_seconds(work, calls)
        with turned_on():
            rounds.append((off, round_seconds(work, calls)))
    return _medians_after_warm_up(rounds)


def seconds_on(tensor: torch.Tensor) -> Callable[[Work], float]:
    """The timer for a tensor's device. On the CPU it takes the best of 25 calls, because page
    faults and a shared machine only ever add time."""
    if tensor.is_cuda:
        return device_seconds
    return lambda work: min(timeit.repeat(work, number=1, repeat=25))


def compiled(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """For one shape, and with a backward pass that can be run, and so timed, more than once."""
    torch.compiler.reset()
    functorch_config.donated_buffer = False
    return torch.compile(function, dynamic=False, fullgraph=True)


def copy_rate() -> float:
    """Bytes read plus bytes written per second, in a device-to-device copy of 1 GiB."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_seconds(lambda: target.copy_(source), rounds=15)


def machine(device: str) -> str:
    if device == "cuda":
        name = torch.cuda.get_device_name()
    else:
        capability = torch.backends.cpu.get_cpu_capability()
        name = f"{platform.machine()} CPU, {capability}, {torch.get_num_threads()} threads"
    return f"{name}, PyTorch {torch.__version__}"
