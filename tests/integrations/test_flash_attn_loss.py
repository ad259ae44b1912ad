"""flash-attn's cross-entropy."""

import pytest
import torch
from loss_accuracy import plain_loss, tokens
from torch.testing import assert_close

from warpmax.flash_attn.losses.cross_entropy import CrossEntropyLoss
from warpmax.flash_attn.ops.triton.cross_entropy import cross_entropy_loss


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("in_place", [False, True])
def test_every_option(device, reduction, in_place):
    logits, target = tokens(7, 50, device=device, ignored=-7)
    options = {"ignore_index": -7, "reduction": reduction, "label_smoothing": 0.1}
    module = CrossEntropyLoss(
        **options,
        logit_scale=0.7,
        lse_square_scale=0.01,
        inplace_backward=in_place,
        return_z_loss=True,
    )
    loss, z_loss = module(logits.requires_grad_().clone(), target)
    want = plain_loss(logits, target, scale=0.7, z_loss=0.01, **options)
    assert_close((loss, z_loss), (want, want - plain_loss(logits, target, scale=0.7, **options)))
    assert not z_loss.requires_grad
    assert_close(*(torch.autograd.grad(total.sum(), logits) for total in (loss, want)))


def test_a_precomputed_lse_is_what_counts(device):
    logits, target = torch.randn(4, 30, device=device), torch.arange(4, device=device)
    lse = logits.logsumexp(-1) + 0.5
    losses, _ = cross_entropy_loss(logits.requires_grad_(), target, lse)
    assert_close(losses, lse - logits.diagonal())
    want = (logits - lse[:, None]).exp() - torch.eye(4, 30, device=device)
    assert_close(torch.autograd.grad(losses.sum(), logits)[0], want)
    with pytest.raises(ValueError, match="precomputed_lse got shape"):
        cross_entropy_loss(logits, target, lse[:2])


def test_a_label_that_is_no_class_adds_nothing(device):
    losses, _ = cross_entropy_loss(
        torch.randn(2, 5, device=device), torch.tensor([5, -1]).to(device)
    )
    assert losses.tolist() == [0, 0]
