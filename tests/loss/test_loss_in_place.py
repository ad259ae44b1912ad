"""`inplace_backward`, and what the loss keeps for its backward pass."""

import pytest
import torch
from loss_accuracy import tokens
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import warpmax


def gradient(logits, target, **options):
    logits = logits.detach().requires_grad_()
    return torch.autograd.grad(warpmax.cross_entropy(logits, target, **options), logits)[0]


@pytest.mark.parametrize("options", [{}, {"softcap": 3.0, "label_smoothing": 0.1}], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_gradient_lies_over_the_logits_and_nothing_else(device, dtype, options):
    whole, target = tokens(2, 7, 53, device=device, dtype=dtype)
    logits, target, before = whole[:, :-1, :50], target[:, 1:].clamp_max(49), whole.clone()
    want = gradient(logits, target, **options)
    assert torch.equal(whole, before)
    got = gradient(logits, target, inplace_backward=True, **options)
    assert got.data_ptr() == logits.data_ptr()
    before[:, :-1, :50] = want
    assert torch.equal(whole, before)


def test_another_reader_of_the_logits_gets_an_error(device):
    leaf, target = tokens(4, 20, device=device)
    logits = leaf.requires_grad_() * 2
    total = logits.square().sum() + warpmax.cross_entropy(logits, target, inplace_backward=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_checkpointed_logits_are_left_for_other_readers(device):
    leaf, target = tokens(4, 20, device=device)

    def total(leaf, in_place):
        logits = leaf * 2
        return logits.sin().sum() + warpmax.cross_entropy(logits, target, inplace_backward=in_place)

    want = torch.autograd.grad(total(leaf.requires_grad_(), False), leaf)
    got = torch.autograd.grad(checkpoint(total, leaf, True, use_reentrant=False), leaf)
    assert_close(got, want)


def test_logits_that_share_memory_are_left(device):
    row, target = torch.randn(20, device=device), torch.tensor([1, 2, 3], device=device)
    want = gradient(row.repeat(3, 1), target)
    assert torch.equal(gradient(row.expand(3, 20), target, inplace_backward=True), want)


def test_a_slice_is_kept_without_a_copy(device):
    logits, target = tokens(2, 9, 1000, device=device, dtype=torch.bfloat16)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        warpmax.cross_entropy(logits.requires_grad_()[:, :-1], target[:, 1:], label_smoothing=0.1)
    assert [t.data_ptr() for t in kept if t.numel() > target.numel()] == [logits.data_ptr()]


def test_batched_gradients_leave_the_logits_alone(device):
    logits, target = tokens(4, 5, device=device, dtype=torch.float64)

    def jacobian(**options):
        def losses(x):
            return warpmax.cross_entropy(x * 1, target, reduction="none", **options)

        return torch.autograd.functional.jacobian(losses, logits, vectorize=True)

    assert_close(jacobian(inplace_backward=True), jacobian())
