"""Offsets on a GPU cannot be checked, so whatever they hold must stay in bounds."""

import random

import cache_family
import pytest
import torch
from accuracy import randn
from attention_accuracy import make_qkv
from guard_bands import GuardBands, run_guarded

import warpmax

both_kinds_of_kernel = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


@both_kinds_of_kernel
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_any_offsets_keep_to_the_results(backend, dtype, index_type):
    rng, limits = random.Random(0), torch.iinfo(index_type)

    def integers(count):
        extremes = [limits.min, limits.max, -7, 0, 300, 301]
        values = [rng.choice([rng.choice(extremes), rng.randrange(300)]) for _ in range(count)]
        return torch.tensor(values, dtype=index_type)

    for number in range(12):
        size = (64, 128, 256)[number % 3]
        q, k, v = (t[0] for t in make_qkv("cpu", dtype, 1, 300, 300, 2, 1, size))
        arguments = {"q": q, "k": k, "v": v, "causal": rng.random() < 0.5}
        for side in "qk":
            arguments[f"cu_seqlens_{side}"] = integers(7)
            arguments[f"seqused_{side}"] = rng.choice([None, integers(6)])
            arguments[f"max_seqlen_{side}"] = rng.choice([70, 300, 2**40])
        if number % 4 < 2:
            arguments["ranges"] = integers(300 * 4).view(1, 300, 2, 2)
        grad = randn(*q.shape, device="cpu", dtype=dtype)
        deterministic = number % 2 == 0  # its blocks wait for each other, and must not hang
        run_guarded(
            warpmax.attention_varlen, backend, [grad], **arguments, deterministic=deterministic
        )


@both_kinds_of_kernel
def test_any_table_or_lengths_of_a_cache_keep_to_the_results(device, dtype):
    with GuardBands() as guard:
        results = cache_family.corrupt_calls(device, dtype, randn)
    guard.assert_intact(*results)


@both_kinds_of_kernel
def test_offsets_outside_the_tensor_are_clamped(backend, dtype):
    q, k, v = (t[0] for t in make_qkv(backend, dtype, 1, 200, 200))
    good, outside = torch.tensor([[0, 50, 200], [-5, 50, 2**40]], device=backend)
    want = warpmax.attention_varlen(q, k, v, good, good, 200, 200)
    for offsets in ((good, outside), (outside, good)):
        assert torch.equal(warpmax.attention_varlen(q, k, v, *offsets, 200, 200), want)
