"""Inputs that have broken other softmax kernels."""

import math

import pytest
import torch
from accuracy import (
    ALL_TYPES,
    TUNED_TYPES,
    assert_probabilities,
    check_softmax,
    randn,
    random_mask,
)

import warpmax
from warpmax import _reference

# One for each kind of kernel: warp, warp with edges, block, cluster and streaming.
KERNEL_LENGTHS = [64, 197, 4096, 50257, 270001]


def value_and_grad(x, grad=None, **options):
    x = x.detach().requires_grad_()
    y = warpmax.softmax(x, **options)
    return y.detach(), torch.autograd.grad(y, x, torch.randn_like(y) if grad is None else grad)[0]


def test_every_narrow_width(device):
    for keys in range(1, 140):
        check_softmax(randn(11, keys, device=device, dtype=torch.float16))


def test_transposed_scores_and_expanded_mask(device):
    x = randn(2, 3, 40, 40, device=device, dtype=torch.float16).transpose(-1, -2)
    hide = random_mask(2, 1, 1, 40, device=device).expand(2, 3, 40, 40)
    assert torch.equal(
        check_softmax(x, hide=hide), warpmax.softmax(x.contiguous(), hide=hide.contiguous())
    )


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"dropout_p": 0.5}], ids=str)
def test_incoming_gradient_is_unchanged(device, options):
    grad = randn(4, 33, 33, device=device)
    before = grad.clone()
    value_and_grad(randn(4, 33, 33, device=device), grad, **options)
    assert torch.equal(grad, before)


def test_expanded_incoming_gradient(device):
    x = randn(4, 33, device=device)
    for grad in (randn(4, 1, device=device), randn(33, device=device)):
        check_softmax(x, grad=grad.expand_as(x), bias=randn(33, device=device))
        check_softmax(x, grad=grad.expand_as(x), dropout_p=0.2)


@pytest.mark.parametrize("keys", KERNEL_LENGTHS)
@pytest.mark.parametrize("extra", [{}, {"softcap": 9.0}, {"dropout_p": 0.1}], ids=str)
def test_rows_with_nothing_visible(device, keys, extra):
    x, bias = randn(4, keys, device=device, dtype=torch.float16), torch.zeros(4, 1, device=device)
    hide = torch.tensor([True, False, False, False], device=device)[:, None].repeat(1, keys)
    x[1], bias[2] = -torch.inf, -torch.inf
    y, grad_x = value_and_grad(x, hide=hide, bias=bias.half().repeat(1, keys), **extra)
    assert not y[:3].any()
    assert not grad_x[:3].any()
    assert y[3].any()


def test_masked_keys_lose_to_very_negative_scores(device):
    x = randn(8, 128, device=device) - 20000
    hide = torch.arange(128, device=device) % 2 == 0
    y = check_softmax(x, hide=hide)
    assert not y[:, hide].any()
    torch.testing.assert_close(
        y, torch.softmax(x.masked_fill(hide, -torch.inf), -1), rtol=2e-5, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_bias_of_the_lowest_float(device, dtype):
    x = randn(3, 100, device=device, dtype=dtype)
    bias = torch.zeros_like(x)
    bias[0, 50:], bias[1] = torch.finfo(dtype).min, torch.finfo(dtype).min
    y, grad_x = value_and_grad(x, bias=bias)
    work = torch.promote_types(dtype, torch.float32)
    torch.testing.assert_close(y, torch.softmax(x.to(work) + bias, -1).to(dtype))
    assert grad_x.isfinite().all()


@pytest.mark.parametrize("keys", KERNEL_LENGTHS)
@pytest.mark.parametrize("level", [3e38, -3e38, 1e10, -1e10])
@pytest.mark.parametrize("from_x", [False, True])
def test_huge_scores(device, keys, level, from_x):
    """Equal scores of any size are uniform, which a fused scale or a log-sum-exp would lose."""
    x = torch.full((2, keys), level, device=device)
    grad = randn(2, keys, device=device)
    sink = torch.full((1,), -torch.inf, device=device) if from_x else None
    y, grad_x = value_and_grad(x, grad, scale=0.7, sink=sink)
    torch.testing.assert_close(y, torch.full_like(y, 1 / keys), rtol=2e-5, atol=0)
    want = 0.7 * (grad - grad.mean(-1, keepdim=True)) / keys
    torch.testing.assert_close(grad_x, want, rtol=2e-5, atol=1e-6 / keys)


def test_scores_a_whole_range_apart(device):
    top = torch.finfo(torch.float32).max
    x = torch.tensor([[-top, top, 0], [-top, -top, -torch.inf]], device=device)
    assert warpmax.softmax(x).tolist() == [[0, 1, 0], [0.5, 0.5, 0]]


def test_scale_is_not_rounded_to_the_input_type(device):
    x = torch.tensor([200.0, 0.0], device=device, dtype=torch.bfloat16)
    y = warpmax.softmax(x, scale=0.1003, dtype=torch.float32)
    assert y[1].item() == pytest.approx(1 / (1 + math.exp(200 * 0.1003)), rel=2e-5)


@pytest.mark.parametrize("band", [{"causal": True}, {"window": (5, 2)}], ids=str)
def test_band_and_padding_both_apply(device, band):
    padding = torch.arange(30, device=device) < torch.tensor([[0], [11]], device=device)
    y = check_softmax(randn(2, 3, 30, 30, device=device), hide=padding[:, None, None, :], **band)
    assert not y[1, :, :, :11].any()
    assert not y.triu(3).any()


@pytest.mark.parametrize("shape", [(1, 3, 1, 8192), (70000, 1, 1, 5), (1, 70000, 1, 5)], ids=str)
def test_shapes_that_others_refuse(device, shape):
    x = randn(*shape, device=device, dtype=torch.float16)
    check_softmax(x, hide=random_mask(shape[0], 1, 1, shape[3], device=device), causal=True)


@pytest.mark.parametrize("keys", KERNEL_LENGTHS)
@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
@pytest.mark.parametrize("extra", [{}, {"softcap": 9.0}, {"dropout_p": 0.1}], ids=str)
def test_hidden_garbage_changes_nothing(device, keys, dtype, extra):
    x, bias, grad = (randn(6, keys, device=device, dtype=dtype) for _ in range(3))
    hide = random_mask(6, keys, device=device)
    x[:, 3], bias[:, 5] = -torch.inf, -torch.inf
    options = {"hide": hide, "window": (keys // 2, 0), **extra}
    hidden = _reference.scores(x, bias=bias, hide=hide, window=(keys // 2, 0)) == -torch.inf

    def run(x, bias, grad):
        torch.manual_seed(0)
        x, bias = x.detach().requires_grad_(), bias.detach().requires_grad_()
        y = warpmax.softmax(x, bias=bias, **options)
        return y, *torch.autograd.grad(y, (x, bias), grad)

    clean = run(x, bias, grad)
    for garbage in (torch.nan, torch.inf):
        dirty = (t.masked_fill(hidden & (t != -torch.inf), garbage) for t in (x, bias, grad))
        assert all(map(torch.equal, run(*dirty), clean))


@pytest.mark.parametrize("keys", KERNEL_LENGTHS)
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("with_sink", [False, True])
def test_visible_poison_stays_in_the_visible_part_of_its_row(
    device, keys, dtype, poison, with_sink
):
    x = randn(5, keys, device=device, dtype=dtype)
    hide = random_mask(5, keys, device=device)
    x[1, 20], hide[1, 20] = poison, False
    options = {"hide": hide, "causal": True, "sink": x[0, :1] if with_sink else None}
    y, grad_x = value_and_grad(x, **options)
    assert_probabilities(y, x, **options)
    assert y[1, 20].isnan()
    assert torch.equal(grad_x.isnan(), y.isnan())
    assert not grad_x[hide].any()
