"""The soak passes on right kernels, and notices one that is wrong once."""

import itertools

import pytest
import soak_cases
import torch
from soak import soak
from soak_check import faults

import warpmax
from warpmax import _reference


def test_the_inputs_that_had_a_race(device):
    assert soak(device, 1000 if device == "cuda" else 2, ["race"]) == 0


@pytest.mark.parametrize("error", [0.1, torch.nan])
@pytest.mark.parametrize(
    ("wrong_call", "report"), [(0, "out: off the reference"), (3, "out: 1 of 5 wrong")]
)
def test_one_wrong_number_is_reported(device, error, wrong_call, report):
    calls = itertools.count()

    def flaky(x):
        fault = torch.zeros_like(x)
        fault[41, 7] = error if next(calls) == wrong_call else 0
        return warpmax.softmax(x) + fault

    x = torch.randn(1000, 64, device=device, dtype=torch.bfloat16)
    assert faults(flaky, lambda x: _reference.probabilities(x), x, {"x": x}, 5) == [report]


@pytest.mark.parametrize("group", ["attention-wide", "attention-short", "attention-tangents"])
def test_its_calls_are_valid(group):
    """So that a mistake in one shows without a GPU."""
    calls, dtype = soak_cases.GROUPS[group][0]
    fits = []

    def check(function, _, grad, arguments, *__):
        fits.append(function(**arguments).shape == grad.shape)

    calls("cpu", dtype, check)
    assert fits
    assert all(fits)
