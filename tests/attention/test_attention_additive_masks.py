"""A bias that is used as a mask, in calls that are large enough for its tiles to be skipped."""

import pytest
import torch
from accuracy import HALF_TYPES, randn
from attention_accuracy import check_attention, make_qkv
from attention_cases import each_gpu_kernel
from attention_gradient_accuracy import check_gradients

import warpmax

pytestmark = each_gpu_kernel

BATCH, HEADS, TOKENS = 4, 16, 1030
each_type = pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)


@pytest.fixture(autouse=True)
def _memory_goes_back():
    """The reference takes gigabytes, and other processes may share the GPU."""
    yield
    torch.cuda.empty_cache()


def inputs(dtype):
    return make_qkv("cuda", dtype, BATCH, TOKENS, TOKENS, HEADS, 4, 32)


def additive(hide, dtype, low=None):
    low = torch.finfo(dtype).min if low is None else low
    return torch.zeros_like(hide, dtype=dtype).masked_fill(hide, low)


def positions():
    keys = torch.arange(TOKENS, device="cuda")
    return keys[:, None], keys, torch.tensor([TOKENS, 700, 300, 1]).cuda().view(-1, 1, 1, 1)


@each_type
@pytest.mark.parametrize("kind", ["lowest", "-inf", "fp32", "keys alone"])
def test_hidden_tiles_are_not_read(backend, dtype, kind):
    q, k, v = inputs(dtype)
    query, key, lengths = positions()
    hide = key >= lengths if kind == "keys alone" else (key > query) | (key >= lengths)
    bias = additive(hide, torch.float32 if kind == "fp32" else dtype)
    if kind == "-inf":
        bias = additive(hide, dtype, -torch.inf)
    want = check_attention(q, k, v, bias=bias)
    check_gradients(q, k, v, bias=bias)
    v[2, 384:] = torch.nan
    assert torch.equal(warpmax.attention(q, k, v, bias=bias), want)


@each_type
def test_rows_that_have_only_the_lowest_bias_see_every_key(backend, dtype):
    """Left padding gives such rows. The causal rule and `hide` can, by hiding the other keys."""
    q, k, v = inputs(dtype)
    query, key, lengths = positions()
    padding = (key < TOKENS - lengths).expand(-1, -1, TOKENS, -1)
    for options in (
        {"bias": additive(padding | (key > query), dtype)},
        {"bias": additive(padding[:, :, :1], dtype), "causal": True},
        {"bias": additive(padding, dtype), "hide": (key > query).expand_as(padding).contiguous()},
    ):
        # Too small to be summarised, and the lowest bias swallows a score in fp32 but not in fp64.
        parts = [
            warpmax.attention(q[:, :, first : first + 4], k[:, :, [n]], v[:, :, [n]], **options)
            for n, first in enumerate(range(0, HEADS, 4))
        ]
        eps = torch.finfo(dtype).eps
        got = warpmax.attention(q, k, v, **options)
        torch.testing.assert_close(got, torch.cat(parts, 2), rtol=2 * eps, atol=2 * eps)


@each_type
def test_a_score_can_outweigh_a_finite_mask(backend, dtype):
    q, k, v = inputs(dtype)
    query, key, _ = positions()
    low = -65504.0 if dtype == torch.float16 else -1e9
    q[3, 5, 9] = k[3, 1000, 2] = (-low) ** 0.5
    out = warpmax.attention(q, k, v, bias=additive(key > query, dtype, low))
    assert torch.equal(out[3, 5, 9], v[3, 1000, 2])


def test_a_position_term_can_outweigh_a_finite_mask(backend):
    q, k, v = inputs(torch.float16)
    query, key, _ = positions()
    slopes = torch.full((HEADS,), -1000.0, device="cuda")
    out = warpmax.attention(q, k, v, bias=additive(key > query, q.dtype), alibi_slopes=slopes)
    assert torch.equal(out[:, 0], v[:, -1].repeat_interleave(4, 1))


@each_type
def test_a_finite_mask_does_not_hide_nan(backend, dtype):
    q, k, v = inputs(dtype)
    query, key, _ = positions()
    k[1, 1000, 3, 7] = torch.nan
    want = torch.zeros(BATCH, 1, HEADS, 1, dtype=torch.bool, device="cuda")
    want[1, :, 12:] = True
    out = warpmax.attention(q, k, v, bias=additive(key > query, dtype))
    assert torch.equal(out.isnan(), want.expand_as(out))


def test_a_mask_within_a_learned_bias(backend):
    q, k, v = inputs(torch.bfloat16)
    query, key, _ = positions()
    bias = randn(HEADS, TOKENS, TOKENS, device="cuda", dtype=q.dtype)
    bias[::2] += additive(query // 300 != key // 300, q.dtype)
    check_attention(q, k, v, bias=bias)
    check_gradients(q, k, v, bias=bias)
