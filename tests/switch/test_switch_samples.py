"""PyTorch's own sample inputs and error cases give under the switch what they give without."""

import pytest
import torch

import warpmax

NAMES = [
    "nn.functional.scaled_dot_product_attention",
    "nn.functional.cross_entropy",
    "softmax",
    "log_softmax",
]


@pytest.fixture(scope="module", params=NAMES)
def infos(request):
    from torch.testing._internal.common_methods_invocations import op_db  # slow to import

    return [info for info in op_db if info.name == request.param]


def outcome(info, sample):
    try:
        out = info(sample.input, *sample.args, **sample.kwargs)
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return f"{type(error)}: {error}"
    return out, *torch.autograd.grad(out, sample.input, out.detach().cos())


def test_samples_and_errors(device, infos):
    served = 0
    for info in infos:
        errors = info.error_inputs(device) if info.error_inputs_func else []
        # Their scores are so large that PyTorch's own gradients in fp32 are off by 2e-4.
        samples = info.sample_inputs(device, torch.float64, requires_grad=True)
        for sample in (*samples, *(error.sample_input for error in errors)):
            want = outcome(info, sample)
            with warpmax.enable(force=True) as switch:
                got = outcome(info, sample)
            served += switch.served.total()
            if isinstance(want, str):
                assert got == want
            elif not sample.kwargs.get("dropout_p"):
                torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-9)
    assert served > 3


@pytest.mark.parametrize(
    "change",
    [
        {"key": torch.zeros(1, 2, 5, 8).double()},
        {"key": torch.zeros(1, 2, 5, 4)},
        {"key": torch.zeros(1, 3, 5, 8), "value": torch.zeros(1, 3, 5, 8), "enable_gqa": True},
        {"attn_mask": torch.zeros(5, 5).long()},
        {"attn_mask": torch.zeros(4, 5)},
        {"dropout_p": 1.5},
    ],
    ids=lambda change: " ".join(change),
)
def test_an_error_is_pytorchs_own(change):
    arguments = dict.fromkeys(("query", "key", "value"), torch.zeros(1, 2, 5, 8)) | change
    with pytest.raises(RuntimeError) as want:
        torch.nn.functional.scaled_dot_product_attention(**arguments)
    with warpmax.enable(force=True), pytest.raises(RuntimeError) as got:
        torch.nn.functional.scaled_dot_product_attention(**arguments)
    assert str(got.value) == str(want.value)
