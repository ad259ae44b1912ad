"""Seeded random cases of attention over a cache, and of batch invariance.

`WARPMAX_SEEDS` chooses the seeds, as in test_random_cases.py.
"""

import random

import pytest
import torch
from accuracy import ALL_TYPES, HALF_TYPES
from cache_cases import (
    assert_accurate,
    assert_same_rows,
    make_sequences,
    run_alone,
    run_cached,
    run_packed,
)
from guard_bands import GuardBands
from random_cases import chance
from test_random_cases import chosen_seeds, describe

MOST_PRODUCTS = {"cpu": 2**20, "cuda": 2**29}  # of a sequence, which the reference must get through


def random_sequences(rng, device, same_queries):
    dtype = rng.choice([*ALL_TYPES, *HALF_TYPES, *HALF_TYPES])
    sizes = [rng.choice([8, 32, 64, 128, 256, 8 * rng.randint(1, 32)])] * 2
    if chance(rng, 0.2):
        sizes[1] = 8 * rng.randint(1, 32)
    elif sizes[0] == 256 and chance(rng, 0.4):
        sizes = [192, 128]
    key_heads = rng.randint(1, 3)
    heads = key_heads * rng.choice([1, 1, 2, 4, 7, 16])
    scores = MOST_PRODUCTS[device] // (heads * max(sizes))
    queries = [
        rng.choice([1, 1, rng.randint(0, 8), rng.randint(1, min(300, int(scores**0.5)))])
        for _ in range(rng.randint(1, 5))
    ]
    if same_queries:
        queries = [queries[0]] * len(queries)
    keys = []
    for rows in queries:
        near_an_edge = rng.choice([16, 64, 256, 1024]) * rng.randint(1, 4) + rng.randint(-1, 1)
        length = rng.choice([near_an_edge, rng.randint(0, 200), rng.randint(0, 6000)])
        keys.append(max(min(length, scores // max(rows, 1)), rows))
    describe(dtype=dtype, queries=queries, keys=keys, heads=(heads, key_heads), sizes=sizes)
    return make_sequences(device, dtype, queries, keys, heads, key_heads, *sizes)


def random_layout(rng, ragged=True):
    page_size = rng.choice([None, 16, 16, 64, 256, 16 * rng.randint(1, 20)])
    spare = rng.choice([0, 3, 2000])
    return {"page_size": page_size, "appends": chance(rng, 0.6), "ragged": ragged, "spare": spare}


def random_options(rng, device, batch, heads):
    makers = {
        "scale": lambda: rng.choice([0.3, 0.0, -0.2, 2.0]),
        "window": lambda: (rng.choice([0, 17, 128, 1500]), None),
        "softcap": lambda: 5.0,
        "alibi_slopes": lambda: (
            torch.rand(rng.choice([[heads], [batch, heads]]), device=device) / 99
        ),
        "sink": lambda: torch.randn(heads, device=device),
    }
    return {name: make() for name, make in makers.items() if chance(rng, 0.2)}


def check_invariance(rng, sequences, results, options):
    """The same rows in training, and a part of them in a later chunk or a step of decoding."""
    assert_same_rows(sequences, results, sequences, run_alone(sequences, **options))
    assert_same_rows(sequences, results, sequences, run_packed(sequences, **options))
    if not options["causal"]:
        return
    parts = []
    for sequence in sequences:
        kept = rng.randint(min(len(sequence.q), 1), len(sequence.q))
        queries = min(rng.choice([1, rng.randint(0, kept)]), kept)
        parts.append(sequence.up_to(len(sequence.k) - len(sequence.q) + kept, queries))
    assert_same_rows(sequences, results, parts, run_cached(parts, random_layout(rng), **options))


@pytest.mark.parametrize("seed", chosen_seeds())
def test_seeded_case(device, seed, monkeypatch):
    print(f"To run it alone: WARPMAX_SEEDS={seed} pytest {__file__} -k {device}")
    rng = random.Random(seed)
    torch.manual_seed(rng.randrange(2**31))
    layout = random_layout(rng, ragged=chance(rng, 0.6))
    sequences = random_sequences(rng, device, not layout["ragged"])
    options = random_options(rng, device, len(sequences), sequences[0].q.shape[1])
    options |= {"causal": chance(rng, 0.85), "batch_invariant": chance(rng, 0.6)}
    kernel = "sm80" if seed % 3 == 0 else ""
    monkeypatch.setenv("WARPMAX_ATTENTION_KERNEL", kernel)
    describe(**layout, **options, kernel=kernel)

    with GuardBands() as guard:
        results = run_cached(sequences, layout, **options)
    guard.assert_intact(*results[0])
    assert_accurate(sequences, results, **options)
    if options["batch_invariant"]:
        check_invariance(rng, sequences, results, options)
