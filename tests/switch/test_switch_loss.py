"""`log_softmax` and `cross_entropy` keep PyTorch's meaning under the switch."""

import pytest
import torch
from loss_accuracy import tokens
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import warpmax

CALLS = {
    "cross_entropy": lambda x, target: torch.nn.CrossEntropyLoss(label_smoothing=0.1)(x, target),
    "log_softmax": lambda x, _: torch.nn.LogSoftmax(1)(x),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_results_and_their_types(device, name, dtype, autocast):
    logits, target = tokens(6, 40, device=device, dtype=dtype)

    def outcome():
        own = logits.requires_grad_().clone()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            result = CALLS[name](own, target)
        own.zero_()  # PyTorch's backward pass does not read them
        return result, *torch.autograd.grad(result, logits, torch.ones_like(result))

    want = outcome()
    with warpmax.enable(force=True) as switch:
        got = outcome()
    assert (switch.served, switch.left) == ({name: 1}, {})
    tolerance = 2e-5 if dtype == torch.float32 else 5e-2
    assert_close(got, want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", CALLS)
def test_a_small_call_takes_force(device, name):
    with warpmax.enable() as switch:
        CALLS[name](*tokens(6, 40, device=device))
    assert not switch.served
    assert [function for function, _ in switch.left] == [name]


@pytest.mark.cuda
def test_large_calls_are_taken_on_hopper():
    logits, target = tokens(2048, 2**17, device="cuda", dtype=torch.bfloat16)
    with warpmax.enable() as switch:
        cross_entropy(logits, target)
        logits.log_softmax(-1)
    is_hopper = torch.cuda.get_device_capability()[0] == 9
    assert switch.served == (dict.fromkeys(CALLS, 1) if is_hopper else {})


def test_a_loss_that_is_switched_off_is_wholly_pytorchs(device):
    with warpmax.enable(cross_entropy=False, force=True) as switch:
        cross_entropy(*tokens(6, 40, device=device))
    assert not switch.served


def test_a_stray_target_gets_pytorchs_error():
    with warpmax.enable(force=True), pytest.raises(IndexError, match="Target 5 is out of bounds"):
        cross_entropy(torch.zeros(1, 5), torch.tensor([5]))


def test_gradients_sample_by_sample(device):
    by_sample = torch.func.vmap(torch.func.grad(cross_entropy))
    logits, target = tokens(3, 5, 7, device=device)
    want = by_sample(logits, target)
    with warpmax.enable(force=True):
        assert_close(by_sample(logits, target), want)
