"""Attention in fp32, which a GPU works out from split operands."""

import pytest
import torch
from accuracy import randn, random_mask
from attention_accuracy import assert_attention, check_attention, make_qkv
from attention_cases import every_option
from attention_gradient_accuracy import assert_gradients, check_gradients, gradients
from ragged_accuracy import check_varlen, check_varlen_gradients

import warpmax

each_size = pytest.mark.parametrize("size", [32, 64, 128, 256])


def fp32_qkv(device, *shape, **sizes):
    return make_qkv(device, torch.float32, *shape, **sizes)


@each_size
@pytest.mark.parametrize("length", [15, 17, 33, 65, 257])
def test_lengths_around_tile_edges(device, size, length):
    for queries, keys in ((length, 100), (100, length)):
        qkv = fp32_qkv(device, 1, queries, keys, size=size)
        for options in ({"causal": True}, {"hide": random_mask(queries, keys, device=device)}):
            check_attention(*qkv, **options)
            check_gradients(*qkv, **options)


@pytest.mark.parametrize(("size", "value_size"), [(8, 24), (40, 16), (72, 104), (248, 136)])
@pytest.mark.parametrize(("queries", "keys"), [(69, 81), (97, 112), (20, 40), (197, 225)])
def test_products_that_leave_out_their_padding(device, size, value_size, queries, keys):
    qkv = fp32_qkv(device, 2, queries, keys, 4, 2, size=size, value_size=value_size)
    for options in ({}, every_option(device, torch.float32, 2, 4, queries, keys)):
        check_attention(*qkv, **options)
        check_gradients(*qkv, **options)


@pytest.mark.cuda
@each_size
@pytest.mark.parametrize(
    "shape", [(2, 1, 5000, 8, 2), (1, 3000, 77, 2, 2), (40, 600, 600, 4, 4), (1, 70, 40_000, 1, 1)]
)
def test_split_and_long_sums(size, shape):
    qkv = fp32_qkv("cuda", *shape, size=size)
    for options in ({}, every_option("cuda", torch.float32, shape[0], shape[3], *shape[1:3])):
        check_attention(*qkv, **options)
        check_gradients(*qkv, **options)


@each_size
def test_ragged_batches(device, size):
    check_varlen(device, torch.float32, [1, 1, 0, 2], [3000, 0, 5, 70], size=size)
    check_varlen_gradients(device, torch.float32, [300, 0, 3, 70], [300, 5, 0, 90], size=size)


@pytest.mark.parametrize("power", [-122, -100, 100, 122])
def test_tiny_queries_against_huge_keys(device, power):
    q, k, v = fp32_qkv(device, 1, 70, 300)
    q, k = q * 2.0**power, k * 2.0**-power
    assert_attention((*warpmax.attention(q, k, v, return_lse=True), None), q, k, v)


@pytest.mark.parametrize("power", [-110, 110])
@pytest.mark.parametrize(
    ("queries", "keys", "size"), [(70, 300, 64), (30, 50, 64), (200, 200, 128)]
)
def test_values_and_gradients_near_the_ends_of_the_range(device, power, queries, keys, size):
    q, k, v = fp32_qkv(device, 1, queries, keys, size=size)
    v, grad = v * 2.0**power, torch.randn_like(q) * 2.0**-power
    assert_attention((warpmax.attention(q, k, v), None, None), q, k, v)
    got = gradients(lambda **qkv: [warpmax.attention(**qkv)], [grad], q=q, k=k, v=v)
    assert_gradients([got], [grad], q, k, v)


@pytest.mark.parametrize("queries", [1, 9000])
def test_a_mean_whose_sum_would_overflow(device, queries):
    keys = 2000
    q, k = (torch.zeros(1, tokens, 2, 8, device=device) for tokens in (queries, keys))
    v = torch.full_like(k, 2.0**119)
    torch.testing.assert_close(warpmax.attention(q, k, v), v[:, :1].expand_as(q), rtol=1e-6, atol=0)


@pytest.mark.cuda
def test_the_generic_kernel_sums_even_weights_in_short_runs():
    """A chain of 64 additions is off by 1.2 of fp32's epsilon, and runs of 8 by 0.7."""
    v = torch.randn(200, 64, 1, 32, device="cuda")
    out = warpmax.attention(v[:, :1], v, v, scale=0.0, batch_invariant=True)
    want = v.double().mean(1, keepdim=True)
    assert (out - want).norm() < 0.9 * torch.finfo(torch.float32).eps * want.norm()


def test_the_largest_number_and_infinities(device):
    q, k, v = fp32_qkv(device, 1, 20, 40, heads=1)
    q[..., 0] = 1
    hide = torch.arange(40, device=device) >= 38
    want = warpmax.attention(q, k, v, hide=hide)
    k[:, 38:, :, 0], v[:, 38:] = -torch.inf, torch.finfo(torch.float32).max
    assert torch.equal(warpmax.attention(q, k, v), want)
    v[:, 3, :, 5] = torch.inf
    want[..., 5] = torch.inf
    assert torch.equal(warpmax.attention(q, k, v), want)


@pytest.mark.parametrize(
    ("queries", "keys", "size"), [(100, 1500, 64), (50, 60, 64), (200, 700, 128)]
)
def test_peaked_rows(device, queries, keys, size):
    q, k, v = fp32_qkv(device, 1, queries, keys, size=size)
    check_attention(q, k, v, scale=4.0)
    check_gradients(q, k, v, scale=4.0, bias=randn(keys, device=device))


@pytest.mark.parametrize(("batch", "length"), [(2, 100), (70, 100), (70, 49)])
def test_a_bias_that_few_or_many_rows_share(device, batch, length):
    qkv = fp32_qkv(device, batch, length, length, size=32)
    for shape in ((2, length, length), (batch, 1, 1, length), (batch, 2, length, length)):
        check_gradients(*qkv, bias=randn(*shape, device=device), softcap=5.0)
