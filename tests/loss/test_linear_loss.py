"""`linear_cross_entropy` against the loss of all the logits at once."""

import pytest
import torch
from accuracy import ALL_TYPES
from loss_accuracy import plain_loss, tokens
from torch.testing import assert_close

import warpmax
from warpmax._loss import linear

CLASSES, WIDTH = 301, 24


@pytest.fixture(autouse=True)
def _chunks_of_eight_tokens(monkeypatch):
    monkeypatch.setattr(linear, "_CHUNK_BYTES", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(linear, "_FEWEST_TOKENS", 8)


def layer(device, dtype=torch.float32, shape=(3, 9)):
    """The input, the weight and the bias, and then the targets."""
    sizes = (*shape, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    leaves = [(torch.randn(size, device=device) / 2).to(dtype).requires_grad_() for size in sizes]
    return leaves, tokens(*shape, CLASSES, device=device)[1]


def chunked(input, weight, bias, target, /, **options):
    return warpmax.linear_cross_entropy(input, weight, target, linear_bias=bias, **options)


def at_once(input, weight, bias, target, /, **options):
    logits = torch.nn.functional.linear(input, weight, bias)
    return plain_loss(
        logits.to(torch.promote_types(logits.dtype, torch.float32)), target, **options
    )


def results(function, leaves, target, factor=1.0, **options):
    loss = function(*leaves, target, **options)
    grad = factor * torch.linspace(1, 2, loss.numel(), device=loss.device).view_as(loss)
    return loss, *torch.autograd.grad(loss, [t for t in leaves if t.requires_grad], grad)


def assert_as_exact_as_at_once(leaves, target, **options):
    wide = [t.detach().double().requires_grad_(t.requires_grad) for t in leaves]
    exact = results(at_once, wide, target, **options)
    got, plain = (results(function, leaves, target, **options) for function in (chunked, at_once))
    for ours, theirs, want in zip(got, plain, exact, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        floor = 8 * torch.finfo(ours.dtype).eps if ours.itemsize > 2 else 0
        bound = 3 * (theirs - want).abs().max() + floor * want.abs().max()
        assert (ours - want).abs().max() <= bound


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
def test_types_and_reductions(device, dtype, reduction):
    assert_as_exact_as_at_once(*layer(device, dtype), reduction=reduction)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_option(device, reduction):
    leaves, target = layer(device, torch.float64)
    options = {"label_smoothing": 0.1, "scale": 0.7, "softcap": 3.0, "z_loss": 0.01}
    options |= {"weight": torch.rand_like(leaves[2]), "ignore_index": 3, "reduction": reduction}
    target = target.where(target >= 0, 3)
    assert_close(*(results(f, leaves, target, **options) for f in (chunked, at_once)))


@pytest.mark.parametrize("frozen", [0, 1, 2])
def test_a_frozen_part(device, frozen):
    leaves, target = layer(device)
    leaves[frozen].requires_grad_(False)
    assert_as_exact_as_at_once(leaves, target)


@pytest.mark.parametrize(("reduction", "factor"), [("mean", 2.0**15), ("none", 2.0**11)])
def test_fp16_under_a_loss_scale(device, reduction, factor):
    assert_as_exact_as_at_once(*layer(device, torch.float16), factor=factor, reduction=reduction)


def test_autocast_narrows_the_product(device):
    leaves, target = layer(device)
    with torch.autocast(device, torch.bfloat16):
        got = results(chunked, leaves, target)
    want = results(chunked, [t.bfloat16() for t in leaves], target)
    assert_close(got, [t.float() for t in want], rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(), (0,), (8,)], ids=str)
def test_few_tokens(device, shape):
    leaves, target = layer(device, shape=shape)
    assert_close(*(results(f, leaves, target, reduction="sum") for f in (chunked, at_once)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(device, mode):
    leaves, target = layer(device)
    with mode():
        assert_close(chunked(*leaves, target), at_once(*leaves, target))


def test_two_backward_passes_through_one_graph(device):
    leaves, target = layer(device)
    loss = chunked(*leaves, target)
    first = [t.clone() for t in torch.autograd.grad(3 * loss, leaves, retain_graph=True)]
    assert_close(torch.autograd.grad(3 * loss, leaves), first)


@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("none", 4)])
def test_how_many_products_and_how_large(reduction, products):
    leaves, target = layer("cpu", shape=(64,))
    with torch.profiler.profile(with_flops=True, profile_memory=True) as profile:
        results(chunked, leaves, target, reduction=reduction)
    names = ("aten::mm", "aten::addmm", "aten::addmm_")
    assert sum(event.name in names for event in profile.events()) == products * 64 // 8
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= leaves[1].nbytes


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(0,), (5,)], ids=str)
def test_a_mean_of_no_tokens_has_zero_gradients(device, shape, dtype):
    leaves, target = layer(device, dtype, shape)
    loss, *gradients = results(chunked, leaves, target.fill_(-100))
    assert loss.isnan()
    assert_close(gradients, [torch.zeros_like(leaf) for leaf in leaves], rtol=0, atol=0)


def test_fp16_with_the_z_loss_of_a_huge_logit(device):
    input = torch.ones(1, 1, device=device).half()
    weight = input.new_tensor([[60000], [0]]).requires_grad_()
    target = torch.tensor([0], device=device)
    warpmax.linear_cross_entropy(input, weight, target, z_loss=0.1).backward()
    assert weight.grad.tolist() == [[12000], [0]]


def test_a_trace(device):
    leaves, target = layer(device)
    traced = torch.jit.trace(lambda *tensors: chunked(*tensors), (*leaves, target))
    assert_close(results(traced, leaves, target), results(at_once, leaves, target))


@pytest.mark.parametrize("value", [1e12, torch.inf, torch.nan])
def test_an_ignored_tokens_incoming_gradient_changes_nothing(device, value):
    """As a mean over a sequence with no counted token gives it."""
    input = torch.randn(4, WIDTH, device=device, dtype=torch.float16)
    weight = torch.randn(5, WIDTH, device=device, dtype=torch.float16, requires_grad=True)
    target = torch.tensor([1, -100, 3, 0], device=device)

    def gradient(ignored):
        losses = warpmax.linear_cross_entropy(input, weight, target, reduction="none")
        return torch.autograd.grad(losses, weight, losses.new_tensor([1, ignored, 1, 1]))[0]

    assert gradient(0).any()
    assert torch.equal(gradient(value), gradient(0))
