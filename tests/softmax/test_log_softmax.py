"""`log_softmax` and its gradient against float64."""

import math

import pytest
import torch
from accuracy import ALL_TYPES, randn, random_mask
from dim_accuracy import check_log_softmax as check

import warpmax


@pytest.mark.parametrize("keys", [1, 2, 15, 64, 100, 197, 1024, 1500, 50257, 270001, 600000])
@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
def test_lengths(device, dtype, keys):
    check(randn(3, keys, device=device, dtype=dtype))


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
def test_options_along_any_dimension(device, dtype, dim):
    x = randn(20, 21, 37, device=device, dtype=dtype)
    hide = random_mask(20, 21, 37, device=device, share=0.2)
    check(x, dim, scale=0.5, hide=hide)
    check(x, dim, scale=-0.9, softcap=4.0, bias=randn(21, 1, device=device, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("keys", [8, 300, 50257, 300001])
def test_a_wider_result(device, dtype, keys):
    check(randn(4, keys, device=device, dtype=dtype), dtype=torch.float32)


@pytest.mark.parametrize(
    "view", [lambda t: t.T, lambda t: t[:, 1::2], lambda t: t[0, 0], lambda t: t[:0]]
)
def test_layouts(device, view):
    check(view(randn(9, 40, device=device)))


def test_a_row_with_nothing_visible(device):
    x = torch.full((2, 5), math.nan, device=device, requires_grad=True)
    y = warpmax.log_softmax(x, hide=torch.ones(5, dtype=torch.bool, device=device))
    assert (y == -math.inf).all()
    assert not torch.autograd.grad(y, x, torch.full_like(y, math.nan))[0].any()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("size", [7, 50])
def test_a_broken_score_spoils_its_own_row_alone(device, value, dim, size):
    x = torch.randn(size, size, device=device)
    x[1, 5] = value
    x[1, 2] = x[3, 5] = x[4] = x[:, 4] = -math.inf
    y, hidden = warpmax.log_softmax(x, dim), x == -math.inf
    assert torch.equal(y.isnan(), x.log_softmax(dim).isnan() & ~hidden)
    assert torch.equal(y == -math.inf, hidden)


def test_far_from_the_maximum_and_from_zero(device):
    check(torch.tensor([[0.0, -200.0, -1e30], [3e38, 3e38, 3e38]], device=device))
