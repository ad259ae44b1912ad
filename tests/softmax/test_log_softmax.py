"""`log_softmax` and its gradient against float64."""

import math

import pytest
import torch
from accuracy import ALL_TYPES, randn, random_mask, widened
from loss_accuracy import assert_within, scores

import warpmax


def plain(x, dim=-1, hide=None, bias=0, **options):
    score = scores(x, **options) + bias
    return (score if hide is None else score.masked_fill(hide, -math.inf)).log_softmax(dim)


def check(x, dim=-1, dtype=None, **options):
    narrow, wide = x.detach().requires_grad_(), x.detach().double().requires_grad_()
    y = warpmax.log_softmax(narrow, dim, dtype=dtype, **options)
    want = plain(wide, dim, **widened(options))
    assert y.dtype == (dtype or x.dtype)
    assert y.is_contiguous()
    assert_within(y.detach(), want.detach(), 1 + want.detach().abs() / 8)

    grad = torch.randn_like(y)
    (got,) = torch.autograd.grad(y, narrow, grad)
    grad = grad.double().where(want.isfinite(), 0)
    (exact,) = torch.autograd.grad(want, wide, grad)
    # As in PyTorch, the gradient comes from the rounded y.
    rounding = torch.finfo(y.dtype).eps * want.detach().nan_to_num(0, 0, 0).abs()
    terms = want.detach().exp() * grad.abs().sum(dim, keepdim=True)
    allowance = 1e-13 if x.dtype == torch.float64 else 2e-5
    assert_within(got, exact, grad.abs() + terms * (1 + rounding / allowance))


@pytest.mark.parametrize("keys", [1, 2, 15, 64, 197, 50257])
@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
def test_lengths(route, dtype, keys):
    check(randn(3, keys, device=route, dtype=dtype))


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
def test_options_along_any_dimension(route, dtype, dim):
    x = randn(20, 21, 37, device=route, dtype=dtype)
    hide = random_mask(20, 21, 37, device=route, share=0.2)
    check(x, dim, scale=0.5, hide=hide)
    check(x, dim, scale=-0.9, softcap=4.0, bias=randn(21, 1, device=route, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_wider_result(route, dtype):
    check(randn(4, 300, device=route, dtype=dtype), dtype=torch.float32)


@pytest.mark.parametrize(
    "view", [lambda t: t.T, lambda t: t[:, 1::2], lambda t: t[0, 0], lambda t: t[:0]]
)
def test_layouts(route, view):
    check(view(randn(9, 40, device=route)))


def test_a_row_with_nothing_visible(route):
    x = torch.full((2, 5), math.nan, device=route, requires_grad=True)
    y = warpmax.log_softmax(x, hide=torch.ones(5, dtype=torch.bool, device=route))
    assert (y == -math.inf).all()
    assert not torch.autograd.grad(y, x, torch.full_like(y, math.nan))[0].any()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_broken_score_spoils_its_own_row_alone(route, value):
    x = torch.randn(3, 50, device=route)
    x[1, 20] = value
    assert torch.equal(warpmax.log_softmax(x).isnan(), x.log_softmax(-1).isnan())


def test_far_from_the_maximum_and_from_zero(route):
    check(torch.tensor([[0.0, -200.0, -1e30], [3e38, 3e38, 3e38]], device=route))
