"""Streams, graphs, synchronisation and memory."""

import pytest
import torch
from accuracy import randn, random_mask

import warpmax

pytestmark = pytest.mark.cuda


def test_runs_on_the_current_stream():
    x = torch.zeros(64, 512, device="cuda", requires_grad=True)
    values, grad = randn(64, 512, device="cuda"), randn(64, 512, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would overtake the copy
        x.detach().copy_(values)
        y = warpmax.softmax(x)
        (grad_x,) = torch.autograd.grad(y, x, grad)
    torch.cuda.synchronize()
    assert torch.equal(y, warpmax.softmax(values))
    assert torch.equal(grad_x, warpmax.softmax_backward(grad, y))


@pytest.mark.parametrize("keys", [197, 131072])
def test_graph_replays_draw_new_masks(keys):
    x = torch.zeros(8, keys, device="cuda", requires_grad=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = warpmax.softmax(x, dropout_p=0.5)
        (grad_x,) = torch.autograd.grad(y.sum(), x)
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(y != 0)
        assert torch.equal(grad_x > 0, masks[-1])
    assert not torch.equal(*masks)


def test_never_synchronises():
    x, bias, sink = (randn(*s, device="cuda").requires_grad_() for s in ((64, 2, 9, 9), (9,), (2,)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = warpmax.softmax(x, bias=bias, sink=sink, hide=x > 1, dropout_p=0.1, causal=True)
        gradients = torch.autograd.grad(y, (x, bias, sink), y)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_uses_the_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = randn(5, 70, device="cuda:1")
    torch.testing.assert_close(warpmax.softmax(x), torch.softmax(x, -1))
    assert torch.cuda.current_device() == 0


def peak_bytes(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = call()
    return result, torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
@pytest.mark.parametrize("bias_shape", [(1, 4, 1024, 1024), (16, 1, 1, 1024)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_allocates_only_its_results(dropout_p, bias_shape, transposed):
    x = randn(16, 4, 1024, 1024, device="cuda", dtype=torch.bfloat16).requires_grad_()
    bias = randn(*bias_shape, device="cuda", dtype=torch.bfloat16).requires_grad_()
    hide, grad = random_mask(16, 1, 1024, 1024, device="cuda"), torch.randn_like(x)
    scores = x.mT if transposed else x
    small = 6 * 2**20  # row statistics and the bias gradient's partial sums

    y, peak = peak_bytes(lambda: warpmax.softmax(scores, hide=hide, bias=bias, dropout_p=dropout_p))
    assert peak <= x.nbytes + small
    copy_of_x = x.nbytes if transposed and dropout_p else 0
    _, peak = peak_bytes(lambda: torch.autograd.grad(y, (x, bias), grad))
    assert peak <= x.nbytes + bias.nbytes + 4 * bias.numel() + copy_of_x + small


def test_in_place_forms_allocate_nothing():
    x, grad = randn(4, 512, 515, device="cuda"), randn(4, 512, 515, device="cuda")
    hide = random_mask(512, 515, device="cuda")
    assert peak_bytes(lambda: warpmax.softmax_(x, hide=hide))[1] == 0
    assert peak_bytes(lambda: warpmax.softmax_backward(grad, x, out=grad))[1] == 0


def test_cpu_and_gpu_tensors_do_not_mix():
    with pytest.raises(ValueError, match="hide is on cpu; it must be on cuda:0"):
        warpmax.softmax(torch.zeros(3, device="cuda"), hide=torch.zeros(3, dtype=torch.bool))
