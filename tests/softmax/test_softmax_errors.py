"""Each error names the argument, what it got and what it takes."""

import re

import numpy as np
import pytest
import torch

import warpmax

SHAPE = (2, 3, 4, 5)


def zeros(*shape, dtype=torch.float32, requires_grad=False):
    return lambda device: torch.zeros(
        shape, dtype=dtype, device=device, requires_grad=requires_grad
    )


BAD_SOFTMAX_ARGUMENTS = [
    ({"x": [1.0]}, TypeError, "x got list; it takes a torch.Tensor"),
    ({"x": zeros(3, dtype=torch.int64)}, TypeError, "x got torch.int64; it takes torch.float16,"),
    ({"x": zeros(3, dtype=torch.int32), "dtype": torch.float64}, TypeError, "x got torch.int32"),
    ({"dim": 4}, ValueError, "dim got 4; for shape [2, 3, 4, 5] it takes -4 to 3"),
    ({"dim": 0.5}, TypeError, "dim got float; it takes an int"),
    ({"dim": 1, "causal": True}, ValueError, "causal needs dim to be the last"),
    ({"dim": 1, "dropout_p": 0.1}, ValueError, "dropout_p needs dim to be the last"),
    (
        {"dim": 1, "bias": zeros(7)},
        ValueError,
        "bias got shape [7]; it must broadcast to the scores' shape [2, 3, 4, 5]",
    ),
    ({"dtype": torch.int8}, TypeError, "dtype got torch.int8; it takes torch.float16,"),
    ({"scale": float("nan")}, ValueError, "scale got nan; it takes a number that is finite"),
    ({"scale": float("inf")}, ValueError, "scale got inf"),
    ({"scale": 1e39}, ValueError, "scale got 1e+39; it takes a number that is finite in float32"),
    ({"scale": None}, TypeError, "scale got NoneType; it takes a Python number"),
    ({"scale": zeros()}, TypeError, "scale got Tensor; it takes a Python number"),
    ({"softcap": 0}, ValueError, "softcap got 0; it takes None or a positive number"),
    ({"softcap": -1.5}, ValueError, "softcap got -1.5"),
    ({"softcap": "5"}, TypeError, "softcap got str"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p got 1.5; it takes a probability from 0 to 1"),
    ({"dropout_p": -0.1}, ValueError, "dropout_p got -0.1"),
    ({"dropout_p": float("nan")}, ValueError, "dropout_p got nan"),
    ({"hide": True}, TypeError, "hide got bool; it takes a torch.Tensor"),
    (
        {"hide": zeros(5)},
        TypeError,
        "hide got torch.float32; it takes torch.bool or torch.uint8. "
        "Pass an additive mask as bias=",
    ),
    (
        {"hide": zeros(5, dtype=torch.int64)},
        TypeError,
        "True = hidden. A tokenizer's attention_mask means the opposite, 1 = keep",
    ),
    ({"hide": zeros(2, 5, dtype=torch.bool)}, ValueError, "pass hide[:, None, None, :]"),
    (
        {"hide": zeros(1, *SHAPE, dtype=torch.bool)},
        ValueError,
        "hide got shape [1, 2, 3, 4, 5]; it must broadcast to the scores' shape [2, 3, 4, 5]",
    ),
    (
        {"bias": zeros(5, dtype=torch.float16)},
        TypeError,
        "bias got torch.float16; it takes the scores' torch.float32",
    ),
    ({"bias": zeros(5, dtype=torch.bool)}, TypeError, "Pass a mask as hide="),
    ({"bias": zeros(4)}, ValueError, "bias got shape [4]; it must broadcast"),
    ({"bias": torch.zeros(5, device="meta")}, ValueError, "bias is on meta; it must be on"),
    ({"causal": "yes"}, TypeError, "causal got str; it takes True or False"),
    ({"window": 3}, TypeError, "window got 3; it takes a pair (left, right)"),
    ({"window": (1.5, 0)}, TypeError, "window got the bound 1.5; each bound is None or an int"),
    (
        {"window": (3, -1), "causal": True},
        ValueError,
        "window got the bound -1; each bound is None or at least 0",
    ),
    ({"align": "top"}, ValueError, "align got 'top'; it takes 'bottom_right' or 'top_left'"),
    (
        {"alibi_slopes": zeros(4)},
        ValueError,
        "alibi_slopes got shape [4]; for scores of shape [2, 3, 4, 5] "
        "it takes [H] = [3] or [B, H] = [2, 3]",
    ),
    ({"alibi_slopes": zeros(3, dtype=torch.int64)}, TypeError, "alibi_slopes got torch.int64"),
    (
        {"sink": zeros(2, 3)},
        ValueError,
        "sink got shape [2, 3]; for scores of shape [2, 3, 4, 5] it takes [H] = [3]",
    ),
    ({"sink": 1.0}, TypeError, "sink got float; it takes a torch.Tensor"),
]

BAD_IN_PLACE_ARGUMENTS = [
    (
        {"x": zeros(3, requires_grad=True)},
        ValueError,
        "x requires a gradient, and softmax_ has none; call softmax",
    ),
    ({"bias": zeros(5, requires_grad=True)}, ValueError, "bias requires a gradient"),
    (
        {"x": lambda device: torch.zeros(5, device=device).expand(2, 5)},
        ValueError,
        "x overlaps itself (shape [2, 5], strides [0, 1])",
    ),
    (
        {"x": lambda device: torch.zeros(9, device=device).unfold(0, 4, 2)},
        ValueError,
        "x overlaps itself",
    ),
    ({"hide": zeros(4, dtype=torch.bool)}, ValueError, "hide got shape [4]"),
]

BAD_BACKWARD_ARGUMENTS = [
    ({"grad": zeros(5)}, ValueError, "grad got shape [5]; it takes y's shape [2, 3, 4, 5]"),
    (
        {"grad": zeros(*SHAPE, dtype=torch.float16)},
        TypeError,
        "grad got torch.float16; it takes y's torch.float32",
    ),
    ({"y": zeros(*SHAPE, dtype=torch.int32)}, TypeError, "y got torch.int32"),
    ({"y": None}, TypeError, "y got NoneType; it takes a torch.Tensor"),
    ({"out": zeros(5)}, ValueError, "out got shape [5]; it takes y's shape"),
    ({"out": zeros(*SHAPE, dtype=torch.float64)}, TypeError, "out got torch.float64"),
    ({"out": zeros(*SHAPE, requires_grad=True)}, ValueError, "out requires a gradient"),
    (
        {"out": lambda device: torch.zeros(5, device=device).expand(SHAPE)},
        ValueError,
        "out overlaps itself",
    ),
]


def check_raises(function, required, device, arguments, error, message):
    arguments = {
        **{name: torch.ones(SHAPE, device=device) for name in required},
        **{name: value(device) if callable(value) else value for name, value in arguments.items()},
    }
    tensors = [t for t in arguments.values() if torch.is_tensor(t) and not t.is_meta]
    before = [tensor.clone() for tensor in tensors]
    with pytest.raises(error, match=re.escape(message)):
        function(**arguments)
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize("case", BAD_SOFTMAX_ARGUMENTS, ids=lambda case: case[2])
def test_softmax(device, case):
    check_raises(warpmax.softmax, ["x"], device, *case)


@pytest.mark.parametrize("case", BAD_IN_PLACE_ARGUMENTS, ids=lambda case: case[2])
def test_in_place(device, case):
    check_raises(warpmax.softmax_, ["x"], device, *case)


@pytest.mark.parametrize("case", BAD_BACKWARD_ARGUMENTS, ids=lambda case: case[2])
def test_backward(device, case):
    check_raises(warpmax.softmax_backward, ["grad", "y"], device, *case)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("dropout_p", np.True_, TypeError),
        ("scale", np.str_("2"), TypeError),
        ("scale", np.complex64(1 + 2j), TypeError),
        ("causal", np.array(0.5), TypeError),
        ("window", (2**70, 0), ValueError),
    ],
)
def test_a_value_of_another_kind_or_size(name, value, error):
    with pytest.raises(error, match=name):
        warpmax.softmax(torch.zeros(2, 3), **{name: value})
