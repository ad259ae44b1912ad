"""Tensors past 2^31 elements, where an offset of 32 bits would wrap around."""

import math

import pytest
import torch
from accuracy import assert_probabilities, assert_softmax, randn
from attention_accuracy import assert_attention
from attention_cases import each_gpu_kernel
from attention_gradient_accuracy import assert_gradients

import warpmax


def require_gpu_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def test_more_than_two_to_the_31_elements(device):
    """One row serves as every input row, so only the result takes memory."""
    if device == "cuda":
        require_gpu_memory(10)
    row = randn(4096, device=device, dtype=torch.float16).requires_grad_()
    x = row.expand(132, 4096, 4096)
    y = warpmax.softmax(x, causal=True)
    assert_probabilities(y[-1, -64:], x[-1, -64:], causal=True)
    assert torch.equal(y[-1], y[0])
    grad = randn(4096, device=device, dtype=torch.float16).expand_as(x)
    (grad_x,) = torch.autograd.grad(y, x, grad)
    assert torch.equal(grad_x[-1], grad_x[0])
    torch.testing.assert_close(grad_x[-1], warpmax.softmax_backward(grad[-1], y[-1].detach()))


@pytest.mark.cuda
def test_a_row_of_more_than_two_to_the_31_keys():
    require_gpu_memory(10)
    x = torch.full((2**31 + 11,), -30.0, device="cuda", dtype=torch.bfloat16)
    x[5], x[-1] = 0, 0
    y = warpmax.softmax(x)
    assert y[[5, -1]].tolist() == [0.5, 0.5]
    assert y[-2].item() == pytest.approx(math.exp(-30) / 2, rel=2**-7)


@pytest.mark.cuda
def test_more_than_two_to_the_24_blocks():
    """In fp64 each row has a block of its own."""
    x = torch.randn(2**24 + 1001, 3, device="cuda", dtype=torch.float64)
    torch.testing.assert_close(warpmax.softmax(x), x.softmax(-1))


@pytest.mark.cuda
def test_more_than_two_to_the_31_rows():
    require_gpu_memory(10)
    x = torch.zeros((), device="cuda", dtype=torch.float16).expand(2**31 + 5, 1)
    y = warpmax.softmax(x, causal=True)
    assert y[-1].item() == 1
    assert y[:-1].max().item() == 0


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(2**30 + 5, 2), (2, 33, 2**25 + 8), (9, 2**28 + 1)], ids=str)
def test_log_softmax_and_the_loss_past_two_to_the_31(shape):
    require_gpu_memory(24)
    x = torch.zeros(shape, device="cuda", dtype=torch.bfloat16)
    last_row = (-1, slice(None), -1)[: len(shape)]
    x[last_row] = torch.randn_like(x[last_row])
    y = warpmax.log_softmax(x, 1)[last_row].clone()
    torch.testing.assert_close(y, x[last_row].float().log_softmax(0).bfloat16())
    if shape[0] == 9:
        target = torch.full((9,), shape[1] - 1, device="cuda")
        losses = warpmax.cross_entropy(x.requires_grad_(), target, reduction="none")
        torch.testing.assert_close(losses[-1].bfloat16(), -y[-1])
        (grad,) = torch.autograd.grad(losses[-1], x)
        assert grad[-1, -1] == -1
        assert grad[-1, :-1].sum(dtype=torch.float32).item() == pytest.approx(1, rel=2**-7)
        assert not grad[:-1].any()


@pytest.mark.cuda
def test_softmax_reads_past_two_to_the_31():
    require_gpu_memory(24)
    shape = 2**31 // (64 * 1024) + 1, 64, 1024
    x, grad = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    hide = grad > 1
    sink = randn(len(x), device="cuda")  # with it, the backward pass reads x and the mask again
    y = warpmax.softmax(x.requires_grad_(), hide=hide, sink=sink.requires_grad_())
    grad_x, grad_sink = torch.autograd.grad(y, (x, sink), grad)

    def ends(tensor):
        return tensor.detach()[[0, -2, -1]].cpu()

    got = {"x": ends(grad_x), "sink": ends(grad_sink)}
    options = {"hide": ends(hide), "sink": ends(sink)}
    assert_softmax(ends(y), got, ends(x), ends(grad), torch.ones(()), **options)


@pytest.mark.parametrize("ragged", [False, True])
@each_gpu_kernel
def test_attention_past_two_to_the_31(backend, ragged):
    require_gpu_memory(40)
    batch, length = 2**31 // (256 * 8 * 128) + 1, 256
    # Each input is another view of the same 4 GiB.
    memory = torch.randn(batch + 3, length, 8, 128, dtype=torch.bfloat16, device=backend)
    q, k, v, grad = (memory[shift : shift + batch] for shift in range(4))
    inputs = [t.requires_grad_() for t in (q, k, v)]
    if ragged:
        offsets = torch.arange(batch + 1, device=backend) * length
        packed = (t.flatten(0, 1) for t in inputs)
        out = warpmax.attention_varlen(*packed, offsets, offsets, length, length, causal=True)
    else:
        out = warpmax.attention(*inputs, causal=True)
    out = out.view(q.shape)
    found = torch.autograd.grad(out, inputs, grad)

    def ends(tensor):
        return tensor.detach()[[0, -2, -1], :, -2:].cpu()

    assert_attention((ends(out), None, None), *map(ends, inputs), causal=True)
    got = dict(zip("qkv", map(ends, found), strict=True))
    assert_gradients([got], [ends(grad)], *map(ends, inputs), causal=True)


@each_gpu_kernel
@pytest.mark.parametrize("deterministic", [False, True])
def test_attention_reads_a_bias_and_a_mask_past_two_to_the_31(backend, deterministic):
    torch.use_deterministic_algorithms(deterministic)  # each way has its own kernel for the bias
    require_gpu_memory(24)
    batch = 2**31 // 1024**2 + 1
    q, k, v, grad = torch.randn(4, batch, 1024, 1, 64, dtype=torch.bfloat16, device=backend)
    bias = torch.randn(batch, 1, 1024, 1024, dtype=torch.bfloat16, device=backend)
    hide = bias > 1
    inputs = {"q": q, "k": k, "v": v, "bias": bias}
    out = warpmax.attention(**{n: t.requires_grad_() for n, t in inputs.items()}, hide=hide)
    found = torch.autograd.grad(out, list(inputs.values()), grad)

    def last(tensor):
        return tensor.detach()[-1:].cpu()

    own = {name: last(t) for name, t in {**inputs, "hide": hide}.items()}
    assert_attention((last(out), None, None), **own)
    assert_gradients([dict(zip(inputs, map(last, found), strict=True))], [last(grad)], **own)
