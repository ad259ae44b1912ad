"""`warpmax.raw`, and the modules that stand in for Apex's."""

import importlib

import pytest
import torch
from accuracy import TUNED_TYPES, check_softmax, randn, random_mask

from warpmax import raw

SURFACES = {
    "raw scaled": ("scaled", None),
    "raw masked": ("scaled_masked", "mask"),
    "raw upper_triang": ("scaled_upper_triang_masked", "causal"),
    "raw aligned_causal": ("scaled_aligned_causal_masked", "causal"),
    "scaled_softmax_cuda": (None, None),
    "scaled_masked_softmax_cuda": (None, "mask"),
    "generic_scaled_masked_softmax_cuda": (None, "mask"),
    "scaled_upper_triang_masked_softmax_cuda": (None, "causal"),
}


@pytest.mark.parametrize("surface", SURFACES)
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize("scale", [2.0, torch.tensor([2.0])[0], torch.tensor([2])[0]], ids=repr)
def test_matches_softmax_on_transposed_input(device, surface, dtype, scale):
    stem, hides = SURFACES[surface]
    if stem:
        forward, backward = (
            getattr(raw, f"{stem}_softmax_{way}") for way in ("forward", "backward")
        )
    else:
        module = importlib.import_module(surface)
        forward, backward = module.forward, module.backward
    shape = (6, 37, 37) if "upper_triang" in surface else (2, 3, 4099, 5)
    x, grad = (randn(*shape, device=device, dtype=dtype).mT.requires_grad_() for _ in range(2))
    mask = [random_mask(2, 1, 5, 4099, device=device)] if hides == "mask" else []
    options = {"scale": 2.0, "hide": next(iter(mask), None), "causal": hides == "causal"}
    grad_before = grad.clone()

    y = forward(x, *mask, scale)
    grad_x = backward(grad, y, scale)
    assert not y.requires_grad
    assert not grad_x.requires_grad
    assert torch.equal(y, check_softmax(x, **options))
    assert torch.equal(grad, grad_before)
    wide_y, wide_grad = y.double(), grad.detach().double()
    want = 2 * wide_y * (wide_grad - (wide_y * wide_grad).sum(-1, keepdim=True))
    torch.testing.assert_close(grad_x, want.to(dtype))


def test_causal_backward_does_not_read_the_hidden_half(device):
    y = raw.scaled_upper_triang_masked_softmax_forward(randn(2, 70, 70, device=device), 1.0)
    grad = torch.randn_like(y)
    garbage = torch.full_like(y, torch.nan).triu(1)
    backward = raw.scaled_upper_triang_masked_softmax_backward
    assert torch.equal(backward(grad + garbage, y + garbage, 1.0), backward(grad, y, 1.0))


def test_batch_per_block_divides_everything():
    module = importlib.import_module("scaled_masked_softmax_cuda")
    assert module.get_batch_per_block(197, 8191, 3, 5) == 1


def test_errors(device):
    x = torch.zeros(2, 3, 4, device=device)
    with pytest.raises(
        ValueError, match=r"x got shape \[2, 3, 4\]; upper_triang takes \[N, S, S\]"
    ):
        raw.scaled_upper_triang_masked_softmax_forward(x, 1.0)
    with pytest.raises(TypeError, match=r"it takes torch\.bool or torch\.uint8"):
        raw.scaled_masked_softmax_forward(x, x, 1.0)
    with pytest.raises(ValueError, match="grad got shape"):
        raw.scaled_softmax_backward(x[0], x, 1.0)
