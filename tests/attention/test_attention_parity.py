"""Attention against float64, over types, sizes, lengths and options."""

import pytest
import torch
from accuracy import ALL_TYPES, HALF_TYPES, randn, random_mask
from attention_accuracy import check_attention, make_qkv
from attention_cases import OPTIONS, every_option

import warpmax

TUNED_SIZES = [(64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256)]
TILE_EDGES = [n + step for n in (16, 64, 80, 128, 192, 256, 384, 512) for step in (-1, 0, 1)]


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
@pytest.mark.parametrize(
    ("size", "value_size"),
    [*TUNED_SIZES, (1, 1), (8, 8), (13, 50), (40, 72), (112, 112), (160, 160), (255, 7), (64, 256)],
)
def test_head_sizes(backend, dtype, size, value_size):
    qkv = make_qkv(backend, dtype, 2, 200, 336, 4, 2, size, value_size)
    check_attention(*qkv)
    check_attention(*qkv, causal=True)
    check_attention(*qkv, bias=randn(2, 4, 200, 336, device=backend, dtype=dtype))
    check_attention(*qkv, probs=True, **every_option(backend, dtype, 2, 4, 200, 336))


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("length", [1, 2, *TILE_EDGES])
def test_lengths_around_tile_edges(backend, size, length):
    for queries, keys in ((length, length), (length, 100), (100, length)):
        qkv = make_qkv(backend, torch.bfloat16, 1, queries, keys, size=size)
        check_attention(*qkv)
        check_attention(*qkv, causal=True)
        check_attention(*qkv, hide=random_mask(queries, keys, device=backend))


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(backend, dtype, name):
    qkv = make_qkv(backend, dtype, 2, 300, 272, heads=3)
    check_attention(*qkv, probs=True, **OPTIONS[name](device=backend, dtype=dtype))


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("pattern", range(16))
def test_every_broadcast(backend, size, pattern):
    shape = [full if pattern >> axis & 1 else 1 for axis, full in enumerate((2, 3, 140, 272))]
    qkv = make_qkv(backend, torch.float16, 2, 140, 272, heads=3, size=size)
    check_attention(*qkv, bias=randn(*shape, device=backend, dtype=torch.float16))
    check_attention(*qkv, hide=random_mask(*shape, device=backend))


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize(
    ("heads", "key_heads", "queries"),
    [(8, 8, 1), (2, 2, 40), (8, 2, 1), (8, 2, 5), (4, 1, 40), (7, 1, 30), (71, 1, 3), (200, 1, 1)],
)
def test_few_queries_and_many_keys(backend, dtype, heads, key_heads, queries):
    keys = 2504 if heads < 20 else 904
    qkv = make_qkv(backend, dtype, 2, queries, keys, heads, key_heads, size=128)
    check_attention(*qkv)
    check_attention(*qkv, causal=True, window=(700, 0), sink=randn(heads, device=backend))
    check_attention(
        *qkv,
        hide=torch.arange(keys, device=backend)
        >= torch.tensor([0, 777], device=backend).view(2, 1, 1, 1),
        bias=randn(2, 1, 1, keys, device=backend, dtype=dtype),
        alibi_slopes=torch.rand(heads, device=backend) / 999,
    )
    check_attention(*qkv, **every_option(backend, dtype, 2, heads, queries, keys))


@pytest.mark.parametrize(("size", "value_size"), TUNED_SIZES)
def test_more_tiles_than_the_gpu_has_room_for(backend, size, value_size):
    batch = 1 if backend == "cpu" else 12
    qkv = make_qkv(backend, torch.bfloat16, batch, 640, 640, 9, 3, size, value_size)
    documents = torch.arange(640, device=backend) // 250
    hide = (documents[:, None] != documents) | (documents[:, None] == 1)
    check_attention(*qkv)
    check_attention(*qkv, causal=True)
    check_attention(*qkv, hide=hide)
    check_attention(*qkv, bias=randn(1, 9, 640, 640, device=backend, dtype=torch.bfloat16))


def test_hidden_tiles_are_not_read(backend):
    q, k, v = make_qkv(backend, torch.bfloat16, 1, 300, 9000)
    hide = torch.ones(9000, dtype=torch.bool, device=backend)
    hide[:512] = hide[8192:] = False
    want = check_attention(q, k, v, hide=hide)
    v[:, hide] = torch.nan
    assert torch.equal(warpmax.attention(q, k, v, hide=hide), want)
