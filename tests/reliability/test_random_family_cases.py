"""Seeded random cases of softmax along any dimension, log_softmax and the losses.

`WARPMAX_SEEDS` chooses the seeds, as in test_random_cases.py.
"""

import random

import pytest
import torch
from accuracy import ALL_TYPES, HALF_TYPES
from dim_accuracy import assert_log_softmax, assert_softmax_along
from guard_bands import GuardBands, bytes_of, differentiate, moved, run_guarded
from loss_accuracy import check_log_probs, check_loss
from random_cases import MOST_SCORES, chance, numbers, score_options, shrunk
from test_random_cases import chosen_seeds, describe

import warpmax

LAST_DIM_ONLY = ("causal", "window", "align", "alibi_slopes", "sink", "dropout_p")


def random_shape(rng, rank, dim):
    """The others are mostly small, and sometimes one is in the hundreds."""
    keys = round(2 ** rng.uniform(0, rng.choice([5, 5, 9, 13, 17])))
    others = [rng.randint(1, rng.choice([4, 9, 300])) for _ in range(rank - 1)]
    sizes = [size + -size % 8 if chance(rng, 0.3) else size for size in [keys, *others]]
    shape = shrunk(sizes[1:], MOST_SCORES // sizes[0])
    shape.insert(dim, sizes[0])
    return shape


def check_along_a_dimension(rng, device):
    rank, dtype, logarithm = rng.randint(1, 5), rng.choice(ALL_TYPES), chance(rng, 0.5)
    dim = rng.randrange(rank)
    shape = random_shape(rng, rank, dim)
    without = LAST_DIM_ONLY if logarithm else (*LAST_DIM_ONLY, "softcap")
    arguments = score_options(rng, shape, dtype, [0.125, 0.3, 0.0, -0.7], without)
    if dtype in HALF_TYPES and chance(rng, 0.2):
        arguments["dtype"] = torch.float32
    grad = numbers(rng, shape, arguments.get("dtype", dtype), 3.0)
    arguments |= {"x": numbers(rng, shape, dtype, 3.0), "dim": dim}
    describe(logarithm=logarithm, **arguments)

    function = warpmax.log_softmax if logarithm else warpmax.softmax
    there = {name: moved(value, device) for name, value in arguments.items()}
    # Only results that come straight from a kernel have guard bands.
    if device == "cuda" and not (logarithm and {"bias", "softcap"} & arguments.keys()):
        (y,), got = run_guarded(function, device, [grad], **arguments)
    else:
        (y,), got = differentiate(function, [moved(grad, device)], there)
    got = {name: gradient.cpu() for name, gradient in got.items()}
    if logarithm:
        assert_log_softmax(y.cpu(), got["x"], grad, **arguments)
    else:
        assert_softmax_along(y.cpu(), got, grad, **arguments)


def check_a_loss(rng, device):
    rank, dtype = rng.randint(1, 4), rng.choice(ALL_TYPES)
    shape = random_shape(rng, rank, rank - 1)
    logits = numbers(rng, shape, dtype, 3.0)
    target = torch.randint(shape[-1], shape[:-1], dtype=rng.choice([torch.int64, torch.int32]))
    target.view(-1)[1 :: rng.randint(2, 9)] = -100
    makers = {"scale": lambda: rng.choice([0.3, 0.0, -0.7]), "softcap": lambda: 5.0}
    if is_loss := chance(rng, 0.7):
        makers |= {
            "label_smoothing": lambda: 0.1,
            "z_loss": lambda: 0.01,
            "weight": lambda: torch.rand(shape[-1], device=device) + 0.1,
            "reduction": lambda: rng.choice(["sum", "none"]),
        }
    options = {name: make() for name, make in makers.items() if chance(rng, 0.3)}
    describe(logits=logits, target=target, is_loss=is_loss, **options)

    there = moved(logits, device)
    with GuardBands() as guard:
        (check_loss if is_loss else check_log_probs)(there, target.to(device), **options)
    guard.assert_intact()
    assert torch.equal(bytes_of(there).cpu(), bytes_of(logits)), "the logits were changed"


@pytest.mark.parametrize("seed", chosen_seeds())
def test_seeded_case(device, seed):
    print(f"To run it alone: WARPMAX_SEEDS={seed} pytest {__file__} -k {device}")
    rng = random.Random(seed)
    torch.manual_seed(rng.randrange(2**31))
    rng.choice([check_along_a_dimension, check_along_a_dimension, check_a_loss])(rng, device)
