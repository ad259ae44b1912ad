"""What the losses refuse, and how they say so."""

import math

import pytest
import torch

import warpmax


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"logits": [[1.0]]}, TypeError),
        ({"logits": torch.zeros(3, 5).long()}, TypeError),
        ({"logits": torch.zeros(3, 0)}, ValueError),
        ({"logits": torch.zeros(())}, ValueError),
        ({"target": torch.zeros(3)}, TypeError),
        ({"target": torch.zeros(3, 1).long()}, ValueError),
        ({"target": None}, TypeError),
        ({"weight": torch.ones(4)}, ValueError),
        ({"weight": torch.ones(5).long()}, TypeError),
        ({"weight": torch.ones(5, requires_grad=True)}, ValueError),
        ({"ignore_index": 1.5}, TypeError),
        ({"reduction": "batchmean"}, ValueError),
        ({"label_smoothing": 1.1}, ValueError),
        ({"label_smoothing": math.nan}, ValueError),
        ({"scale": math.inf}, ValueError),
        ({"softcap": -1.0}, ValueError),
        ({"z_loss": -1.0}, ValueError),
        ({"inplace_backward": "yes"}, TypeError),
        ({"group": 0}, TypeError),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_the_error_names_the_argument(device, change, error):
    call = {"logits": torch.zeros(3, 5), "target": torch.zeros(3).long()} | change
    call = {name: t.to(device) if torch.is_tensor(t) else t for name, t in call.items()}
    with pytest.raises(error, match=f"^{next(iter(change))} "):
        warpmax.cross_entropy(**call)


@pytest.mark.parametrize("stray", [-1, 5, 2**40])
def test_a_target_that_is_no_class(device, stray):
    logits, target = torch.zeros(2, 5, device=device), torch.tensor([1, stray], device=device)
    if device == "cpu":
        with pytest.raises(ValueError, match=f"target got the class {stray}; it takes 0 to 4"):
            warpmax.log_probs(logits, target)
    else:
        weight = torch.ones_like(logits.requires_grad_()[0])
        losses = warpmax.cross_entropy(logits, target, reduction="none", weight=weight)
        losses.sum().backward()
        assert losses.isnan().tolist() == [False, True]
        assert logits.grad.isnan().tolist() == [[False] * 5, [True] * 5]


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"input": torch.zeros(3, 7)}, ValueError),
        ({"input": torch.zeros(3, 8).long()}, TypeError),
        ({"linear_weight": torch.zeros(8)}, ValueError),
        ({"linear_weight": torch.zeros(0, 8)}, ValueError),
        ({"linear_weight": torch.zeros(5, 8).half()}, TypeError),
        ({"linear_weight": torch.zeros(5, 8, device="meta")}, ValueError),
        ({"linear_bias": torch.zeros(1)}, ValueError),
        ({"target": torch.zeros(3)}, TypeError),
        ({"target": torch.full((3,), 5)}, ValueError),
        ({"weight": torch.ones(8)}, ValueError),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_the_error_names_the_layers_argument(change, error):
    call = {"input": torch.zeros(3, 8), "linear_weight": torch.zeros(5, 8)}
    with pytest.raises(error, match=f"^{next(iter(change))} "):
        warpmax.linear_cross_entropy(**call | {"target": torch.zeros(3).long()} | change)
