"""Dropout: its rate, its randomness, and where its seed comes from."""

import pytest
import torch
from accuracy import TUNED_TYPES, randn
from torch.utils.checkpoint import checkpoint

import warpmax
from warpmax._ops.softmax import SOFTMAX


def kept(shape, p, device, dtype=torch.float32):
    return warpmax.softmax(torch.zeros(shape, device=device, dtype=dtype), dropout_p=p) != 0


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_rate_and_mean(device, p):
    y = warpmax.softmax(torch.zeros(4096, 2000, device=device), dropout_p=p)
    assert (y == 0).float().mean().item() == pytest.approx(p, rel=0.02)
    assert y.max().item() == pytest.approx(1 / 2000 / (1 - round(p * 2**16) / 2**16), rel=1e-6)


def test_extreme_rates(device):
    x = randn(50, 50, device=device).requires_grad_()
    assert torch.equal(warpmax.softmax(x, dropout_p=1e-9), warpmax.softmax(x))
    for p in (1.0, 1 - 1e-9):
        y = warpmax.softmax(x, dropout_p=p)
        assert not y.any()
        assert not torch.autograd.grad(y.sum(), x)[0].any()


def test_neighbours_are_independent_along_every_axis(device):
    signs = kept((16, 16, 64, 67), 0.5, device).float() * 2 - 1
    for dim in range(4):
        for shift in (1, 2, 8):
            assert (signs * signs.roll(shift, dim)).mean().abs() < 5 / signs.numel() ** 0.5


def test_follows_manual_seed(device):
    torch.manual_seed(5)
    first, second = kept((64, 64), 0.5, device), kept((64, 64), 0.5, device)
    torch.manual_seed(5)
    assert torch.equal(kept((64, 64), 0.5, device), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize("keys", [1, 3, 24, 197, 1024, 5001, 50257, 270001])
def test_mask_depends_on_seed_and_position_alone(device, dtype, keys):
    """Whatever the row length, type and device, it is the CPU's mask for one flat row."""

    def mask(x):
        seed = torch.tensor(2**62 + 12345, device=x.device)
        return SOFTMAX({"x": x, "seed": seed, "dropout_p": 0.3})["y"].flatten().cpu() != 0

    x = torch.zeros(2, 3, 2, keys, device=device, dtype=dtype)
    assert torch.equal(mask(x), mask(torch.zeros(x.numel())))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_redraws_the_same_mask(device, reentrant):
    def gradient(run):
        torch.manual_seed(3)
        x = randn(8, 40, device=device).requires_grad_()
        run(lambda t: warpmax.softmax(t * 2, dropout_p=0.5).square(), x).sum().backward()
        return x.grad

    checkpointed = gradient(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    assert torch.equal(checkpointed, gradient(lambda f, x: f(x)))
