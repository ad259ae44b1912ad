"""Running out of memory raises PyTorch's error, leaks nothing and leaves the library usable."""

import contextlib
import gc

import pytest
import torch
from attention_cases import each_gpu_kernel
from training_step import make_inputs, step

import warpmax

MEBIBYTE = 2**20


@pytest.fixture(autouse=True)
def _nothing_cached():
    """Or the inputs could pin a large block of an earlier test's, whose rest no cap takes away."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def room_for(more_bytes):
    """Caps this process alone, so that others on the GPU are not disturbed."""
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more_bytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_results_that_no_machine_holds(backend):
    inputs = make_inputs(backend)
    want = step(*inputs)
    huge = inputs[0][:1, :1].expand(2**22, 2**20, 8, 64)
    for call in (warpmax.softmax, lambda q: warpmax.attention(q, q, q)):
        with pytest.raises(RuntimeError, match=r"out of memory|can't allocate memory"):
            call(huge)
        assert torch.equal(step(*inputs), want)


@each_gpu_kernel
def test_memory_runs_out_at_each_point_of_a_step(backend):
    inputs = make_inputs(backend)
    want = step(*inputs).cpu()
    gc.collect()
    before = torch.cuda.memory_allocated()
    failures = 0
    for room in range(0, 400 * MEBIBYTE, 10 * MEBIBYTE):
        with room_for(room):
            try:
                got = step(*inputs).cpu()
                break
            except torch.OutOfMemoryError:
                failures += 1
    else:
        pytest.fail("the step never fitted")
    assert failures > 0
    assert torch.equal(got, want)
    gc.collect()
    assert torch.cuda.memory_allocated() == before


@each_gpu_kernel
def test_no_room_for_the_workspace(backend):
    """The three gradients fit, and the fp32 sums for q's do not."""
    q = torch.randn(256, 128, 8, 128, dtype=torch.bfloat16, device=backend, requires_grad=True)
    out = warpmax.attention(q, q, q, deterministic=True)

    def backward():
        return torch.autograd.grad(out, q, out.detach(), retain_graph=True)[0].cpu()

    want = backward()
    with room_for(4 * q.nbytes), pytest.raises(torch.OutOfMemoryError):
        backward()
    assert torch.equal(backward(), want)
