"""`warpmax.megatron`'s classes, beside those of the real megatron-core."""

import enum
import inspect

import pytest
import torch
from accuracy import TUNED_TYPES, assert_probabilities, randn, random_mask
from kernel_count import count_kernels
from torch.autograd import gradcheck, gradgradcheck

from warpmax import megatron as ours

theirs = pytest.importorskip("megatron.core.fusions.fused_softmax")
AttnMaskType = theirs.AttnMaskType
CAUSAL_NAMES = ("causal", "padding_causal", "causal_bottom_right")


def fill(scores, mask):
    return scores.masked_fill(mask, -10000.0)


def layer(module, dtype, mask_type, fused, scale=0.5, in_fp32=True, mask_func=fill, **more):
    halves = (dtype == torch.float16, dtype == torch.bfloat16)
    return module.FusedScaleMaskSoftmax(
        *halves, mask_type, fused, mask_func, in_fp32, scale, **more
    )


def value_and_grads(function, x, *others):
    leaves = [
        t if t is None or t.dtype == torch.bool else t.detach().requires_grad_()
        for t in (x, *others)
    ]
    y = function(*leaves)
    torch.manual_seed(1)
    return y, *torch.autograd.grad(
        y, [t for t in leaves if t is not None and t.requires_grad], torch.randn_like(y)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [None, 0.5, 3])
@pytest.mark.parametrize(
    ("mask_type", "masked"), [("causal", False), ("padding", True), ("padding", False)]
)
def test_unchanged_megatron_runs_on_our_kernels(device, dtype, scale, mask_type, masked):
    x = randn(2, 2, 36, 36, device=device, dtype=dtype, spread=1.0)
    mask = random_mask(2, 1, 36, 36, device=device) if masked else None
    with count_kernels(device) as counts:
        got = value_and_grads(layer(theirs, dtype, AttnMaskType[mask_type], True, scale), x, mask)
    assert counts == {"forward": 1, "backward": 1}
    if mask_type == "causal":
        mask = torch.ones(36, 36, device=device).triu(1).bool()
    want = value_and_grads(layer(theirs, dtype, AttnMaskType[mask_type], False, scale), x, mask)
    torch.testing.assert_close(got, want, rtol=0, atol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize("mask_type", AttnMaskType, ids=str)
@pytest.mark.parametrize("shape", [(1, 3, 1, 9), (2, 3, 31, 31), (1, 3, 5, 8199)], ids=str)
@pytest.mark.parametrize("window_size", [None, (7, 0), (-1, 2), [4, -1]], ids=str)
def test_fused_applies_everything_together(device, dtype, mask_type, shape, window_size):
    x, offset = randn(*shape, device=device, dtype=dtype), randn(3, device=device, dtype=dtype)
    mask = random_mask(shape[0], 1, *shape[2:], device=device)
    y = layer(ours, dtype, mask_type, True, mask_func=None, window_size=window_size)(
        x, mask, offset
    )
    window = window_size and tuple(None if bound == -1 else bound for bound in window_size)
    causal = mask_type.name in CAUSAL_NAMES
    assert y.dtype == dtype
    assert_probabilities(y, x, scale=0.5, hide=mask, causal=causal, window=window, sink=offset)


def test_fused_gradients_match_megatrons_unfused(device):
    x, offset = randn(2, 3, 33, 33, device=device), randn(3, device=device)
    mask = random_mask(2, 1, 33, 33, device=device)
    future = torch.ones(33, 33, device=device).triu(1).bool()
    with count_kernels(device) as counts:
        got = value_and_grads(layer(ours, x.dtype, AttnMaskType.causal, True), x, mask, offset)
    assert counts == {"forward": 1, "backward": 1}
    want = value_and_grads(
        layer(theirs, x.dtype, AttnMaskType.causal, False), x, mask | future, offset
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize("mask_type", AttnMaskType, ids=str)
@pytest.mark.parametrize(("scale", "in_fp32"), [(None, False), (None, True), (2, True)])
@pytest.mark.parametrize("queries", [1, 12])
def test_unfused_is_megatrons_bit_for_bit(device, dtype, mask_type, scale, in_fp32, queries):
    x = randn(2, 3, queries, 12, device=device, dtype=dtype)
    for mask in (None, random_mask(2, 1, queries, 12, device=device)):
        for offset in (None, randn(3, device=device, dtype=dtype)):
            for window_size in (None, (3, 1)):
                generates_mask = window_size or (mask is None and mask_type.name == "causal")
                if generates_mask and device == "cpu":
                    continue  # Megatron makes those masks on the GPU
                settings = {"mask_func": lambda s, m: s - 3 * m, "window_size": window_size}
                got, want = (
                    value_and_grads(
                        layer(m, dtype, mask_type, False, scale, in_fp32, **settings),
                        x,
                        mask,
                        offset,
                    )
                    for m in (ours, theirs)
                )
                torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_unfused_generates_its_masks_on_the_inputs_device(device):
    x = randn(1, 2, 9, 9, device=device)
    causal = layer(ours, x.dtype, AttnMaskType.causal, False)
    assert_probabilities(causal(x, None), x, scale=0.5, causal=True)
    windowed = layer(ours, x.dtype, AttnMaskType.causal, False, window_size=(2, 1))
    assert_probabilities(windowed(x, None), x, scale=0.5, window=(2, 1))
    with pytest.raises(AssertionError, match="causal mask is only for self attention"):
        causal(x[:, :, :4], None)


def test_keeps_the_public_interface():
    def parameters(function):
        return list(inspect.signature(function).parameters)

    for name in vars(theirs.FusedScaleMaskSoftmax):
        if name == "__init__" or not name.startswith("_"):
            original = parameters(getattr(theirs.FusedScaleMaskSoftmax, name))
            assert (
                parameters(getattr(ours.FusedScaleMaskSoftmax, name))[: len(original)] == original
            )
    mine, original = (layer(m, torch.float16, AttnMaskType.causal, True) for m in (ours, theirs))
    assert vars(mine) == vars(original)
    assert mine.state_dict() == {}


@pytest.mark.parametrize("module", [ours, theirs], ids=["ours", "theirs"])
def test_constructor_checks(module):
    with pytest.raises(AssertionError, match="both fp16 and bf16"):
        module.FusedScaleMaskSoftmax(True, True, AttnMaskType.causal, True, fill, True, None)
    with pytest.raises(AssertionError, match="softmax should be in fp32 when scaled"):
        layer(module, torch.float16, AttnMaskType.causal, True, in_fp32=False)
    with pytest.raises(AssertionError):
        layer(module, torch.float16, AttnMaskType.causal, True)(torch.zeros(2, 2, 2), None)


def test_mask_types_go_by_name():
    Fork = enum.Enum("Fork", {"causal": 1, "padding": 2, "prefix": 3})
    x = torch.zeros(1, 1, 2, 2)
    assert layer(ours, x.dtype, Fork.causal, True)(x, None)[0, 0, 0].tolist() == [1, 0]
    assert layer(ours, x.dtype, Fork.padding, True)(x, None)[0, 0, 0].tolist() == [0.5, 0.5]
    for unknown in (Fork.prefix, 2, None):
        with pytest.raises(ValueError, match=r"attn_mask_type got .*named one of: padding, "):
            layer(ours, x.dtype, unknown, True)


@pytest.mark.parametrize(
    "name", ["ScaledSoftmax", "ScaledMaskedSoftmax", "ScaledUpperTriangMaskedSoftmax"]
)
def test_functions(device, name):
    x = randn(2, 4, 4, device=device, dtype=torch.float64, spread=1.0).requires_grad_()
    mask = [random_mask(4, 4, device=device)] if name == "ScaledMaskedSoftmax" else []

    def function(x):
        return getattr(ours, name).apply(x, *mask, torch.tensor(2))

    assert torch.equal(function(x), getattr(theirs, name).apply(x, *mask, 2))
    assert gradcheck(function, x)
    assert gradgradcheck(function, x)
