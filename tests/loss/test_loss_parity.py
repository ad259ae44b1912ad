"""`cross_entropy` and `log_probs`, and their gradients, against float64."""

import math

import pytest
import torch
from accuracy import ALL_TYPES
from loss_accuracy import check, check_log_probs, check_loss, plain_loss, tokens

import warpmax

OPTIONS = [
    {},
    {"label_smoothing": 0.1},
    {"label_smoothing": 1.0},
    {"scale": -0.7},
    {"scale": 0.0},
    {"softcap": 4.0, "scale": 1.5},
    {"z_loss": 0.01},
    {"label_smoothing": 0.2, "scale": 0.5, "softcap": 5.0, "z_loss": 0.01},
]


def smoothed(logits, target, reduction, label_smoothing):
    """Over a large vocabulary, PyTorch's own smoothing is too inexact to judge fp64's gradient."""
    uniform = (logits.logsumexp(-1) - logits.mean(-1)).where(target != -100, 0)
    return plain_loss(logits, target, reduction=reduction).lerp(uniform, label_smoothing)


@pytest.mark.parametrize("classes", [1, 2, 7, 16, 33, 1000, 50257, 262144])
@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
def test_vocabularies(device, dtype, classes):
    logits, target = tokens(4, classes, device=device, dtype=dtype)
    target[0], target[2] = 0, classes - 1
    check_loss(logits, target, reduction="none")
    check(warpmax.cross_entropy, smoothed, logits, target, reduction="none", label_smoothing=0.1)
    check_log_probs(logits, target)


@pytest.mark.parametrize("rows", [4, 600])
@pytest.mark.parametrize("rise", [-30.0, 0.5, 30.0])
def test_a_maximum_that_moves_along_the_row(device, rows, rise):
    """With many rows, a GPU's thread takes many tiles of each."""
    logits, target = tokens(rows, 20011, device=device)
    logits = logits / 100 + torch.linspace(0, rise, 20011, device=device)
    weight = torch.rand(20011, device=device)
    check_loss(logits, target, reduction="none", weight=weight, label_smoothing=0.1)
    check_log_probs(logits, target)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_options(device, dtype, reduction, options):
    logits, target = tokens(2, 5, 131, device=device, dtype=dtype)
    check_loss(logits, target, reduction=reduction, **options)
    weight = torch.rand(131, device=device) + 0.1
    check_loss(logits, target.int(), reduction=reduction, weight=weight, **options)


@pytest.mark.parametrize("options", [{"scale": 0.6}, {"softcap": 3.0}], ids=str)
@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
def test_log_probs(device, dtype, options):
    logits, target = tokens(3, 4, 77, device=device, dtype=dtype)
    check_log_probs(logits, target, **options)
    both = warpmax.log_probs(logits, target, return_entropy=True, **options)
    assert torch.equal(warpmax.log_probs(logits, target, **options), both[0])


@pytest.mark.parametrize("ignored", [0, 5, -1, 2**40])
def test_any_number_may_be_ignored(device, ignored):
    check_loss(*tokens(9, 20, device=device, ignored=ignored), ignore_index=ignored)


@pytest.mark.parametrize(
    "shape", [(40,), (1, 40), (2, 1, 3, 2, 2, 40), (0, 40), (3, 0, 40)], ids=str
)
def test_shapes(device, shape):
    check_loss(*tokens(*shape, device=device), reduction="none")
    check_log_probs(*tokens(*shape, device=device))


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[:, :-1],
        lambda t: t[..., 1:],
        lambda t: t[..., ::2],
        lambda t: t.transpose(0, 1),
        lambda t: t.transpose(1, 2),
        lambda t: t[:1].expand(3, -1, -1),
        lambda t: t[..., :1].expand(-1, -1, 9),
    ],
)
def test_layouts(device, view):
    logits = view(tokens(3, 6, 70, device=device, dtype=torch.float16)[0])
    target = torch.randint(logits.shape[-1], logits.shape[1::-1], device=device).T
    check_loss(logits, target, reduction="none", label_smoothing=0.1)


def test_a_lone_class_has_no_gradient(device):
    logits, target = tokens(500, 1, device=device, dtype=torch.float64)
    check_loss(logits, target, reduction="sum", label_smoothing=0.1)


def test_an_ignored_row_may_hold_anything(device):
    logits, target = tokens(6, 50, device=device)
    logits[1], logits[4] = math.nan, math.inf
    logits.requires_grad_()
    options = {"reduction": "none", "label_smoothing": 0.1, "z_loss": 0.1}
    losses = warpmax.cross_entropy(logits, target, **options)
    results = torch.stack([losses, *warpmax.log_probs(logits, target, return_entropy=True)])
    (gradient,) = torch.autograd.grad(results.sum(), logits)
    assert not results[:, 1::3].any()
    assert not gradient[1::3].any()
    assert gradient.isfinite().all()


def test_the_mean_of_no_tokens_is_nan_with_no_gradient(device):
    logits = torch.randn(3, 8, device=device, requires_grad=True)
    loss = warpmax.cross_entropy(logits, torch.full((3,), -100, device=device))
    assert loss.isnan()
    assert not torch.autograd.grad(loss, logits)[0].any()


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
def test_classes_that_are_ruled_out(device, dtype):
    logits, target = tokens(5, 90, device=device, dtype=dtype)
    logits[:, :70] = -math.inf
    target = target.where(target < 0, 80)
    check_loss(logits, target, z_loss=0.01)
    check_log_probs(logits, target)
    assert warpmax.cross_entropy(logits, target, label_smoothing=0.1) == math.inf
    assert warpmax.cross_entropy(logits, target.clamp_max(3)) == math.inf


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("position", [0, 41, 99])
def test_a_broken_logit_spoils_its_own_token_alone(device, value, position):
    logits = torch.randn(3, 100, device=device)
    logits[1, position] = value
    logits.requires_grad_()
    losses = warpmax.cross_entropy(logits, torch.full((3,), 7, device=device), reduction="none")
    assert losses.isnan().tolist() == [False, True, False]
    (gradient,) = torch.autograd.grad(losses.sum(), logits)
    assert gradient.isnan().any(-1).tolist() == [False, True, False]


def test_a_row_with_no_class_left_is_nan_as_in_pytorch(device):
    logits = torch.full((1, 9), -math.inf, device=device)
    assert warpmax.cross_entropy(logits, torch.tensor([2], device=device)).isnan()


@pytest.mark.parametrize("offset", [1e4, -1e30, 3e38])
def test_a_huge_maximum_does_not_swallow_the_sum(device, offset):
    logits = torch.full((2, 64), offset, device=device)
    check_loss(logits, torch.tensor([0, 63], device=device), label_smoothing=0.1)
    check_log_probs(logits, torch.tensor([0, 63], device=device))


def test_autocast_changes_nothing(device):
    logits, target = tokens(4, 30, device=device)
    with torch.autocast(device):
        check_loss(logits, target, label_smoothing=0.1)
        check_log_probs(logits.bfloat16(), target)
