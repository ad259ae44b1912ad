"""Calls that overlap give what each gives alone: they share no workspace, counter or stream."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from attention_cases import each_gpu_kernel
from training_step import make_inputs, step

THREADS = 4
DELAY_CYCLES = 20_000_000


def test_threads_with_a_stream_each(backend):
    on_gpu = backend == "cuda"
    inputs = [make_inputs(backend) for _ in range(THREADS)]
    wanted = [step(*own) for own in inputs]
    if on_gpu:
        torch.cuda.synchronize()
    start = threading.Barrier(THREADS, timeout=60)

    def run(own, want):
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            start.wait()
            same = []
            for _ in range(10 if on_gpu else 2):
                late = torch.zeros_like(own[0])
                if on_gpu:  # a kernel on any other stream would overtake the copy
                    torch.cuda._sleep(DELAY_CYCLES)
                same.append((step(late.copy_(own[0]), *own[1:]) == want).all())
            return torch.stack(same).tolist()

    with ThreadPoolExecutor(THREADS) as pool:
        for same in pool.map(run, inputs, wanted):
            assert all(same)


@each_gpu_kernel
def test_two_graphs_replayed_side_by_side(backend):
    inputs = [make_inputs(backend) for _ in range(2)]
    step(*inputs[0])  # loads the kernels
    graphs, streams = ([make(), make()] for make in (torch.cuda.CUDAGraph, torch.cuda.Stream))
    outputs = []
    for graph, own in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            outputs.append(step(*own))

    for _ in range(5):
        for own in inputs:
            for old, new in zip(own, make_inputs(backend), strict=True):
                old.copy_(new)
        wanted = [step(*own) for own in inputs]
        torch.cuda._sleep(DELAY_CYCLES)  # both streams wait for it, and so start together
        for graph, stream in zip(graphs, streams, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(3):
                    graph.replay()
        torch.cuda.synchronize()
        assert all(map(torch.equal, outputs, wanted))
