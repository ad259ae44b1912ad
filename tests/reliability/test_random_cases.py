"""Seeded random cases over shapes, strides, types and options, forward and backward.

`WARPMAX_SEEDS=first:end` chooses the seeds, and `WARPMAX_SEEDS=seed` one alone. Inputs and the
reference are made on the CPU, so a seed means the same everywhere and many workers can share a GPU.
"""

import os
import random

import accuracy
import attention_accuracy
import pytest
import torch
from attention_gradient_accuracy import assert_gradients
from guard_bands import bytes_of, moved, run_guarded
from hypothesis import given, settings
from hypothesis import strategies as st
from random_cases import chance, dense_case, ragged_case, softmax_case, unused_tokens

import warpmax
from warpmax import _reference

IN_PLACE_ARGUMENTS = {"x", "scale", "hide", "bias", "causal", "window", "align"}


def chosen_seeds():
    first, _, end = os.environ.get("WARPMAX_SEEDS", "0:300").partition(":")
    return range(int(first), int(end or int(first) + 1))


def describe(**arguments):
    """pytest shows this for a case that fails."""
    for name, value in arguments.items():
        is_tensor = torch.is_tensor(value)
        print(name, *((value.dtype, list(value.shape), value.stride()) if is_tensor else [value]))


def check_in_place(device, x, **options):
    there = moved(x, device)
    warpmax.softmax_(there, **{name: moved(value, device) for name, value in options.items()})
    y = moved(there, "cpu")
    accuracy.assert_probabilities(y, x, **options)
    assert torch.equal(bytes_of(y.copy_(x)), bytes_of(x)), "a gap between rows was written to"


def check_softmax(rng, device):
    grad, arguments = softmax_case(rng)
    describe(**arguments)
    x = arguments["x"]
    (y,), got = run_guarded(warpmax.softmax, device, [grad], **arguments)
    if set(arguments) <= IN_PLACE_ARGUMENTS and 0 not in x.stride():
        check_in_place(device, **arguments)
    factor = accuracy.dropout_factor(x.shape, arguments.pop("dropout_p", 0), device).cpu()
    accuracy.assert_softmax(y, got, grad=grad, factor=factor, **arguments)


def run_attention(rng, function, device, grads, **arguments):
    kernel = rng.choice(["default", "default", "sm80"])
    arguments |= {"deterministic": chance(rng, 0.4), "return_lse": True}
    describe(kernel=kernel, **arguments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARPMAX_ATTENTION_KERNEL", kernel)
        return run_guarded(function, device, grads, **arguments)


def attention_factor(shape, options, device):
    factor = attention_accuracy.dropout_factor(shape, options.pop("dropout_p", 0), device)
    return factor if factor is None else factor.cpu()


def assert_results(results, got, grads, factor, **arguments):
    attention_accuracy.assert_attention(results, factor=factor, **arguments)
    try:
        assert_gradients([got], grads, factor=factor, **arguments)
    except AssertionError:
        if results[0].dtype not in accuracy.HALF_TYPES:
            raise
        # The backward pass takes a row's sum of p * grad_p from the rounded `out`, and plain
        # PyTorch makes no such error. It acts as a gradient of `lse` does, so it can be told apart.
        exact = _reference.attention(dropout_factor=factor, **accuracy.widened(arguments))[0]
        rounding = ((exact - results[0]) * grads[0]).sum(-1).mT
        assert_gradients([got], [grads[0], sum(grads[1:], rounding)], factor=factor, **arguments)
        pytest.xfail("a gradient misses its bound by the rounding of `out` alone")


def check_dense(rng, device):
    grads, tokens, options = dense_case(rng)
    results, got = run_attention(
        rng, warpmax.attention, device, grads, **tokens, **options, return_probs=chance(rng, 0.2)
    )
    factor = attention_factor((*results[1].shape, tokens["k"].shape[1]), options, device)
    assert_results((*results, None)[:3], got, grads, factor, **tokens, **options)


def check_ragged(rng, device):
    """Against a dense batch, padded on the side that leaves each sequence its own diagonal."""
    grads, tokens, options, packing, spans = ragged_case(rng)
    (out, lse), got = run_attention(
        rng, warpmax.attention_varlen, device, grads, **tokens, **options, **packing
    )
    sides = {"q": "q", "k": "k", "v": "k"}
    unused = {side: unused_tokens(spans[side], len(tokens[side])) for side in "qk"}
    assert not out[unused["q"]].any()
    assert (lse[:, unused["q"]] == -torch.inf).all()
    assert not any(got[name][unused[side]].any() for name, side in sides.items())

    def place(side, span):
        length = span.stop - span.start
        first = 0 if "align" in options else packing[f"max_seqlen_{side}"] - length
        return slice(first, first + length)

    def padded(tensor, side, fill=0):
        shape = len(spans[side]), packing[f"max_seqlen_{side}"], *tensor.shape[1:]
        dense = tensor.new_empty(shape).copy_(torch.as_tensor(fill))
        for sequence, span in zip(dense, spans[side], strict=True):
            sequence[place(side, span)] = tensor[span]
        return dense

    no_query, no_key = (padded(unused[side], side, True) for side in "qk")
    options["hide"] = no_query[:, None, :, None] | no_key[:, None, None, :]
    if "ranges" in options:
        of_tokens = options["ranges"].transpose(0, 1).expand(len(out), -1, -1, -1)
        first_keys = torch.tensor([place("k", keys).start for keys in spans["k"]])
        options["ranges"] = padded(of_tokens, "q").transpose(1, 2) + first_keys.view(-1, 1, 1, 1, 1)
    lse = padded(lse.T, "q", options.get("sink", -torch.inf)).mT
    factor = attention_factor((*lse.shape, no_key.shape[1]), options, device)
    if factor is not None:
        for sequence, rows, keys in zip(factor, spans["q"], spans["k"], strict=True):
            shifts = place("q", rows).start, place("k", keys).start
            sequence.copy_(sequence.roll(shifts, (1, 2)))
    tokens = {name: padded(tokens[name], side) for name, side in sides.items()}
    got |= {name: padded(got[name], side) for name, side in sides.items()}
    grads = [padded(grads[0], "q"), *(padded(grad.T, "q").mT for grad in grads[1:])]
    assert_results((padded(out, "q"), lse, None), got, grads, factor, **tokens, **options)


def check_case(rng, device):
    torch.manual_seed(rng.randrange(2**31))
    rng.choice([check_softmax, check_softmax, check_dense, check_dense, check_ragged])(rng, device)


@pytest.mark.parametrize("seed", chosen_seeds())
def test_seeded_case(device, seed):
    print(f"To run it alone: WARPMAX_SEEDS={seed} pytest {__file__} -k 'seeded_case and {device}'")
    check_case(random.Random(seed), device)


@settings(max_examples=30)
@given(rng=st.randoms())
def test_case_that_hypothesis_chooses(device, rng):
    """It favours the ends of each range, and shrinks a case that fails."""
    check_case(rng, device)
