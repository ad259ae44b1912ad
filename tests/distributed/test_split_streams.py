"""A split sequence merges on a stream of its own, which must show in neither results nor memory."""

import gc
from types import SimpleNamespace

import pytest
import torch
from cache_cases import assert_same_bits

from benchmarks.attention.ranks_in_turn import RanksInTurn
from benchmarks.attention.split_sequence import peak_bytes
from warpmax.distributed import _op, _passes
from warpmax.distributed._side_stream import SideStream

pytestmark = pytest.mark.cuda

DELAY_CYCLES = 20_000_000  # far longer than the host takes to launch a piece


def split_sequence(ranks, **options):
    parts = torch.randn(ranks, 3, 1, 512, 4, 64, device="cuda", dtype=torch.bfloat16)
    return RanksInTurn(parts, "zigzag", {"causal": True} | options, {})


def assert_same_results(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert not got[name].isnan().any()
        assert_same_bits(got[name], want[name])


def delayed(work, cycles=DELAY_CYCLES):
    def late(*arguments):
        torch.cuda._sleep(cycles)
        return work(*arguments)

    return late


def delay_merges(monkeypatch, cycles=DELAY_CYCLES):
    start = SideStream.start
    monkeypatch.setattr(SideStream, "start", lambda self, job: start(self, delayed(job, cycles)))


def delay_kernels(monkeypatch):
    monkeypatch.setattr(_passes, "forward", delayed(_passes.forward))


@pytest.mark.parametrize("delay", [delay_merges, delay_kernels])
@pytest.mark.parametrize("alibi", [False, True])
@pytest.mark.parametrize("on_default_stream", [False, True])
def test_a_late_stream_changes_no_bit(monkeypatch, delay, alibi, on_default_stream):
    with torch.cuda.stream(None if on_default_stream else torch.cuda.Stream()):
        slopes = torch.full((4,), 0.01, device="cuda") if alibi else None
        turns = split_sequence(4, alibi_slopes=slopes)
        with monkeypatch.context() as patch:
            patch.setattr(SideStream, "start", lambda _, job: job())
            want = turns.forward(2)
        delay(monkeypatch)
        assert_same_results(turns.forward(2), want)


def test_memory_does_not_grow_with_the_ranks_while_the_host_is_ahead(monkeypatch):
    delay_merges(monkeypatch)
    few, many = split_sequence(4), split_sequence(16)
    assert peak_bytes(lambda: many.forward(15)) == peak_bytes(lambda: few.forward(3))


def test_a_cuda_graph_holds_the_merges():
    turns = split_sequence(4)
    turns.forward(2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = turns.forward(2)
    turns.parts.normal_()
    graph.replay()
    assert_same_results(got, turns.forward(2))


def test_no_merge_writes_to_memory_that_an_error_has_freed(monkeypatch):
    def failing_exchange(work, k, v, _):
        work.visit(0, k, v)
        raise ConnectionError

    turns = split_sequence(4)
    turns.forward(0)  # loading a kernel would wait for the GPU
    group = SimpleNamespace(rank=lambda: 0, size=lambda: 4)
    monkeypatch.setitem(_op.EXCHANGES, "ring", failing_exchange)
    delay_merges(monkeypatch, 100 * DELAY_CYCLES)  # until after the collection
    with pytest.raises(ConnectionError):
        _op._forward(turns.shared, group, "zigzag", "ring")
    gc.collect()
    ones = [torch.ones(turns.parts[0][0].shape, device="cuda") for _ in range(64)]
    torch.cuda.synchronize()
    assert torch.stack(ones).eq(1).all()
