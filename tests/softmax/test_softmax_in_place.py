"""`softmax_` and `softmax_backward`."""

import pytest
import torch
from accuracy import ALL_TYPES, assert_probabilities, randn, random_mask

import warpmax


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
@pytest.mark.parametrize("keys", [3, 64, 197, 4100, 50257, 270001])
@pytest.mark.parametrize("start", [0, 3])
def test_softmax_writes_its_view_and_nothing_else(device, dtype, keys, start):
    whole = randn(2, 3, keys + 5, device=device, dtype=dtype)
    before = whole.clone()
    view = (..., slice(start, start + keys))
    options = {
        "scale": 0.5,
        "hide": random_mask(2, 1, keys, device=device),
        "bias": randn(keys, device=device, dtype=dtype),
        "window": (keys // 2, 0),
    }
    x = whole[view]
    assert warpmax.softmax_(x, **options) is x
    assert_probabilities(x, before[view], **options)
    before[view] = x
    assert torch.equal(whole, before)


def test_softmax_on_transposed_scores(device):
    x = randn(20, 30, device=device).T
    want = warpmax.softmax(x, causal=True, align="top_left")
    assert torch.equal(warpmax.softmax_(x, causal=True, align="top_left"), want)


def test_bias_that_is_part_of_x(device):
    x = randn(3000, 64, device=device)
    want = warpmax.softmax(x, bias=x[0])
    assert torch.equal(warpmax.softmax_(x, bias=x[0]), want)


def test_autograd_notices_the_write(device):
    x = randn(3, 4, device=device)
    product = x * torch.ones_like(x, requires_grad=True)
    warpmax.softmax_(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_parameter_under_no_grad(device):
    x = torch.zeros(4, device=device, requires_grad=True)
    with torch.no_grad():
        assert warpmax.softmax_(x).tolist() == [0.25] * 4


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
@pytest.mark.parametrize("keys", [3, 64, 197, 4100, 50257, 270001])
def test_backward_matches_autograd_wherever_it_writes(device, dtype, keys):
    x = randn(4, keys, device=device, dtype=dtype).requires_grad_()
    y = warpmax.softmax(x, scale=0.3, hide=random_mask(4, keys, device=device))
    grad = torch.randn_like(y).masked_fill(y == 0, torch.nan)
    (want,) = torch.autograd.grad(y, x, grad)
    y = y.detach()
    assert not want[y == 0].any()
    assert torch.equal(warpmax.softmax_backward(grad, y, scale=0.3), want)

    own_grad, own_y = grad.clone(), y.clone()
    transposed = torch.empty(keys, 4, device=device, dtype=dtype).T
    for inputs, out in [((own_grad, y), own_grad), ((grad, own_y), own_y), ((grad, y), transposed)]:
        assert warpmax.softmax_backward(*inputs, scale=0.3, out=out) is out
        assert torch.equal(out, want)


def test_backward_into_memory_that_overlaps_grad(device):
    storage, y = randn(3001, 64, device=device), torch.softmax(randn(3000, 64, device=device), -1)
    want = warpmax.softmax_backward(storage[:-1], y)
    assert torch.equal(warpmax.softmax_backward(storage[:-1], y, out=storage[1:]), want)
