"""The accuracy contracts of `softmax` and `log_softmax`, along any dimension."""

import math

import accuracy
import torch
from guard_bands import differentiate
from loss_accuracy import assert_within, scores

import warpmax


def plain_log_softmax(x, dim=-1, hide=None, bias=0, dtype=None, **options):
    score = scores(x.where(x != -math.inf, 0), **options) + bias
    hidden = (x == -math.inf) | (score == -math.inf) | (False if hide is None else hide.bool())
    # A row with nothing visible gets zeros, so that its gradient is no NaN.
    score = score.masked_fill(hidden, -math.inf).masked_fill(hidden.all(dim, keepdim=True), 0)
    return score.log_softmax(dim).masked_fill(hidden, -math.inf)


def assert_log_softmax(y, grad_x, grad, x, dim=-1, dtype=None, **options):
    wide = x.detach().double().requires_grad_()
    want = plain_log_softmax(wide, dim, **accuracy.widened(options))
    assert y.dtype == (dtype or x.dtype)
    assert y.is_contiguous()
    assert_within(y.detach(), want.detach(), 1 + want.detach().abs() / 8)

    grad = grad.double().where(want.isfinite(), 0)
    (exact,) = torch.autograd.grad(want, wide, grad)
    # As in PyTorch, the gradient comes from the rounded y.
    rounding = torch.finfo(y.dtype).eps * want.detach().nan_to_num(0, 0, 0).abs()
    terms = want.detach().exp() * grad.abs().sum(dim, keepdim=True)
    allowance = 1e-13 if x.dtype == torch.float64 else 2e-5
    assert_within(grad_x, exact, grad.abs() + terms * (1 + rounding / allowance))


def check_log_softmax(x, dim=-1, dtype=None, **options):
    leaf = x.detach().requires_grad_()
    y = warpmax.log_softmax(leaf, dim, dtype=dtype, **options)
    grad = torch.randn_like(y)
    assert_log_softmax(y, *torch.autograd.grad(y, leaf, grad), grad, x, dim, dtype, **options)


def assert_softmax_along(y, got, grad, x, dim, **options):
    """`got` holds the gradients by name."""

    def moved(value):
        if not torch.is_tensor(value):
            return value
        return value[(None,) * (x.dim() - value.dim())].movedim(dim, -1)

    assert y.is_contiguous()
    got, options = ({name: moved(v) for name, v in given.items()} for given in (got, options))
    factor = torch.ones((), dtype=torch.float64, device=x.device)
    accuracy.assert_softmax(moved(y).contiguous(), got, moved(x), moved(grad), factor, **options)


def check_softmax_along(x, dim, grad=None, **options):
    if grad is None:
        grad = torch.randn(x.shape, device=x.device).to(options.get("dtype", x.dtype))
    (y,), got = differentiate(warpmax.softmax, [grad], {"x": x, "dim": dim, **options})
    assert_softmax_along(y, got, grad, x, dim, **options)
