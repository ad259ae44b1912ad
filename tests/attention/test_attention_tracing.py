"""Arguments that a tracer makes symbolic, and what PyTorch's tools count."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import warpmax
from warpmax.flash_attn import flash_attn_func

sdpa = torch.nn.functional.scaled_dot_product_attention


def each_function(q, causal, scale):
    """All equal. `q` is `[B, S, H, D]`."""
    t = q.transpose(1, 2)
    probs = warpmax.softmax(t @ t.mT, scale=scale, causal=causal)
    return (
        warpmax.attention(q, q, q, causal=causal, scale=scale),
        flash_attn_func(q, q, q, softmax_scale=scale, causal=causal),
        warpmax.scaled_dot_product_attention(t, t, t, is_causal=causal, scale=scale).transpose(
            1, 2
        ),
        (probs @ t).transpose(1, 2),
    )


def assert_like_pytorch(results, q, causal, scale):
    t = q.transpose(1, 2)
    for result in results:
        torch.testing.assert_close(
            result, sdpa(t, t, t, is_causal=causal, scale=scale).transpose(1, 2)
        )


class Layer(torch.nn.Module):
    def forward(self, q):
        return each_function(q, q.shape[1] > 1, q.shape[-1] ** -0.5)


@pytest.mark.parametrize("dynamic", [False, True])
def test_numpy_scalars_compile_whole(dynamic):
    outer = 1 / np.sqrt(8)

    def function(q):
        return each_function(q, True, 1 / np.sqrt(q.shape[-1])) + each_function(q, True, outer)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    q = torch.randn(2, 5, 3, 8)
    assert_like_pytorch(compiled(q), q, True, 8**-0.5)


def test_numpy_scalars():
    q = torch.randn(2, 5, 3, 8)
    assert_like_pytorch(each_function(q, np.True_, np.float32(0.25)), q, True, 0.25)


@pytest.mark.parametrize("strict", [False, True])
def test_a_flag_that_depends_on_a_dynamic_size(strict):
    shapes = [{1: torch.export.Dim("tokens", min=2)}]
    example = (torch.randn(2, 5, 3, 8),)
    program = torch.export.export(Layer(), example, dynamic_shapes=shapes, strict=strict)
    q = torch.randn(2, 9, 3, 8)
    assert_like_pytorch(program.module()(q), q, True, None)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_jit_trace(device):
    traced = torch.jit.trace(Layer(), torch.randn(2, 5, 3, 8, device=device))
    q = torch.randn(4, 9, 3, 8, device=device, requires_grad=True)
    assert_like_pytorch(traced(q), q, True, None)
    for got, want in zip(traced(q), Layer()(q), strict=True):
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), q) for y in (got, want)))


def flops(function, *inputs):
    with FlopCounterMode(display=False) as forward:
        out = function(*inputs)
    with FlopCounterMode(display=False) as backward:
        out.sum().backward()
    return forward.get_total_flops(), backward.get_total_flops()


def test_flops_are_counted_as_for_pytorchs_attention(device):
    from torch.utils.flop_counter import sdpa_backward_flop_count, sdpa_flop_count

    shapes = (2, 4, 9, 16), (2, 4, 11, 16), (2, 4, 11, 8)
    want = sdpa_flop_count(*shapes), sdpa_backward_flop_count((2, 4, 9, 8), *shapes)
    q, k, v = (torch.randn(s, device=device).transpose(1, 2).requires_grad_() for s in shapes)
    assert flops(lambda: warpmax.attention(q, k[:, :, :2], v[:, :, :2], causal=True)) == want

    rows, keys = (torch.tensor([0, n, 2 * n], device=device) for n in (9, 11))
    packed = [t.flatten(0, 1) for t in (q, k, v)]
    assert flops(warpmax.attention_varlen, *packed, rows, keys, 20, 20) == want
