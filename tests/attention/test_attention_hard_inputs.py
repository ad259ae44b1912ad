"""Inputs that have broken other attention kernels."""

import math

import pytest
import torch
from accuracy import ALL_TYPES, HALF_TYPES, SEED, randn, random_mask
from attention_accuracy import assert_attention, check_attention, dropout_factor, make_qkv

import warpmax

every_type = pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)


@every_type
@pytest.mark.parametrize("with_sink", [False, True])
def test_rows_with_nothing_visible(backend, dtype, with_sink):
    q, k, v = make_qkv(backend, dtype, 1, 500, 200)
    sink = randn(2, device=backend) if with_sink else None
    hide = torch.zeros(500, 1, dtype=torch.bool, device=backend)
    bias = torch.zeros(500, 200, dtype=dtype, device=backend)
    hide[400], bias[401] = True, -torch.inf
    options = {"causal": True, "hide": hide, "bias": bias, "sink": sink}
    check_attention(q, k, v, probs=True, **options)

    out, lse = warpmax.attention(q, k, v.fill_(torch.nan), return_lse=True, **options)
    empty = [*range(300), 400, 401]
    assert not out[:, empty].any()
    assert (lse[:, :, empty] == (sink[:, None] if with_sink else -torch.inf)).all()


@every_type
@pytest.mark.parametrize("level", [-(2**16), 2**16, -(2**30), 2**30])
def test_scores_far_from_zero(backend, dtype, level):
    """Products of small integers are exact, so the right result is an ordinary softmax."""
    q = torch.zeros(1, 130, 1, 64, dtype=dtype, device=backend)
    k = torch.zeros(1, 700, 1, 64, dtype=dtype, device=backend)
    v = randn(1, 700, 1, 64, device=backend, dtype=dtype)
    q[..., 0], k[..., 0] = math.sqrt(abs(level)), math.copysign(math.sqrt(abs(level)), level)
    if abs(level) < 1e6:
        q[..., 1], k[..., 1] = 1, torch.randint(-4, 5, (1, 700, 1), device=backend)
    out = warpmax.attention(q, k, v, scale=1.0)
    q[..., 0] = 0
    assert_attention((out, None, None), q, k, v, scale=1.0)


@every_type
def test_rising_and_falling_scores(backend, dtype):
    q, k, v = make_qkv(backend, dtype, 1, 70, 1500)
    for slope in (-0.5, -0.03, 0.03, 0.5):
        check_attention(q, k, v, bias=torch.arange(1500, device=backend) * slope)


@every_type
@pytest.mark.parametrize("single", [False, True])
def test_lowest_bias_as_transformers_builds_it(backend, dtype, single):
    q, k, v = make_qkv(backend, dtype, 1, 150, 272)
    bias_type = torch.float32 if single else dtype
    hide = random_mask(150, 272, device=backend)
    bias = torch.zeros(150, 272, dtype=bias_type, device=backend)
    bias.masked_fill_(hide, torch.finfo(bias_type).min)
    assert_attention((warpmax.attention(q, k, v, bias=bias), None, None), q, k, v, hide=hide)
    if bias_type != torch.float16:  # then it swamps the scores, and a row of it is uniform
        out = warpmax.attention(q, k, v, bias=bias.fill_(torch.finfo(bias_type).min))
        assert_attention((out, None, None), q, k, v, scale=0.0)


@every_type
@pytest.mark.parametrize("way", ["hide", "bias", "causal"])
def test_hidden_nan_keys_change_nothing(backend, dtype, way):
    q, k, v = make_qkv(backend, dtype, 1, 150, 272)
    hide = torch.arange(272, device=backend) >= 150
    options = {
        "hide": {"hide": hide},
        "bias": {
            "bias": torch.zeros(272, dtype=dtype, device=backend).masked_fill(hide, -torch.inf)
        },
        "causal": {"causal": True, "align": "top_left"},
    }[way]
    want = check_attention(q, k, v, **options)
    k[:, 150::2], k[:, 151::2] = torch.nan, torch.inf
    assert torch.equal(warpmax.attention(q, k, v, **options), want)


@every_type
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("keys", [144, 4096])
def test_a_visible_nan_stays_in_its_row(backend, dtype, poison, keys):
    q, k, v = make_qkv(backend, dtype, 1, 40, keys)
    bias = randn(40, keys, device=backend, dtype=dtype)
    want = warpmax.attention(q, k, v, bias=bias)
    bias[17, 100] = poison
    out, lse = warpmax.attention(q, k, v, bias=bias, return_lse=True)
    assert out[:, 17].isnan().all()
    assert lse[:, :, 17].isnan().all()
    out[:, 17] = want[:, 17]
    assert torch.equal(out, want)


@every_type
def test_layouts_change_nothing(backend, dtype):
    q, k, v = (t.contiguous() for t in make_qkv(backend, dtype, 2, 150, 150))
    want = check_attention(q, k, v, causal=True)

    def shifted(t):
        return t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t)

    def swapped(a, b):
        return lambda t: t.transpose(a, b).contiguous().transpose(a, b)

    for layouts in [(swapped(1, 2), swapped(0, 1), torch.clone), (shifted, swapped(1, 3), shifted)]:
        inputs = [layout(t) for layout, t in zip(layouts, (q, k, v), strict=True)]
        assert torch.equal(warpmax.attention(*inputs, causal=True), want)
    assert torch.equal(warpmax.attention(*torch.stack([q, k, v], 2).unbind(2), causal=True), want)


@pytest.mark.parametrize("dim", range(4))
@pytest.mark.parametrize("queries", [2, 150])
def test_expanded_inputs(backend, dim, queries):
    qkv = make_qkv(backend, torch.bfloat16, 2, queries, 150, 4, 2)
    check_attention(*(t.narrow(dim, 0, 1).expand(t.shape) for t in qkv))


@every_type
@pytest.mark.parametrize("shape", [(0, 5, 7), (2, 0, 7), (2, 5, 0), (2, 0, 0)])
def test_empty_tensors(backend, dtype, shape):
    qkv = make_qkv(backend, dtype, *shape)
    check_attention(*qkv, probs=True, causal=True)
    check_attention(
        *qkv, sink=randn(2, device=backend), hide=random_mask(*shape[1:], device=backend)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("batch", "heads"), [(65_537, 1), (1, 65_537)])
def test_more_batches_or_heads_than_a_grid_dimension_holds(backend, dtype, batch, heads):
    check_attention(*make_qkv(backend, dtype, batch, 2, 3, heads, size=8), causal=True)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_repeats_are_bitwise_equal(backend, dtype):
    for queries, keys in ((1, 5000), (700, 700)):
        qkv = make_qkv(backend, dtype, 3, queries, keys, 16, 4)
        first = warpmax.attention(*qkv, causal=True)
        assert all(torch.equal(warpmax.attention(*qkv, causal=True), first) for _ in range(4))


@pytest.mark.parametrize("p", [0.0003, 0.01, 0.1, 0.5, 0.9, 0.999])
def test_dropout_rate_and_scale(device, p):
    factor = dropout_factor((2, 2, 500, 1000), p, device)
    kept = factor != 0
    keep_rate = 1 / factor.max().item()
    assert abs(1 - keep_rate - p) <= max(0.02 * min(p, 1 - p), 2**-16)
    noise = 5 * (p * (1 - p) / kept.numel()) ** 0.5
    assert abs(kept.double().mean() - keep_rate) < noise


def test_dropout_has_no_pattern(device):
    signs = dropout_factor((3, 3, 256, 512), 0.5, device) - 1
    for dim in range(4):
        for shift in (1, 2, 8, 16, 64):
            if shift < signs.shape[dim]:
                assert (signs * signs.roll(shift, dim)).mean().abs() < 5 / signs.numel() ** 0.5


def test_dropout_follows_the_seed(backend):
    qkv = make_qkv(backend, torch.float16, 1, 50, 50)
    outs = []
    for seed in (SEED, SEED, SEED + 1):
        torch.manual_seed(seed)
        outs.append(warpmax.attention(*qkv, dropout_p=0.5))
    assert torch.equal(outs[0], outs[1])
    assert not torch.equal(outs[0], outs[2])
    assert not warpmax.attention(*qkv, dropout_p=1.0).any()
