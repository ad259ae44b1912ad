"""Attention against float64, over types, sizes, lengths and options."""

import pytest
import torch
from accuracy import ALL_TYPES, HALF_TYPES, randn, random_mask
from attention_accuracy import check_attention, make_qkv
from hypothesis import given, settings
from hypothesis import strategies as st

import warpmax

TUNED_SIZES = [(64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256)]
TILE_EDGES = [n + step for n in (16, 64, 80, 128, 176, 192, 256, 384, 512) for step in (-1, 0, 1)]


def every_option(device, dtype, batch, heads, queries, keys):
    return {
        "scale": 0.2,
        "softcap": 5.0,
        "bias": randn(1, heads, queries, keys, device=device, dtype=dtype),
        "alibi_slopes": torch.rand(batch, heads, device=device) / 20,
        "hide": random_mask(batch, 1, queries, keys, device=device),
        "causal": True,
        "window": (200, None),
        "sink": randn(heads, device=device),
        "dropout_p": 0.1,
    }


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


OPTIONS = {
    "zero scale": lambda **_: {"scale": 0.0},
    "negative scale": lambda **_: {"scale": -0.3, "causal": True},
    "large scale": lambda **_: {"scale": 9.0},
    "softcap": lambda **_: {"softcap": 1.5},
    "huge softcap": lambda **_: {"softcap": 1e9},
    "top left": lambda **_: {"causal": True, "align": "top_left"},
    "left window": lambda **_: {"window": (37, None)},
    "narrow window": lambda **_: {"window": (0, 0)},
    "both windows": lambda **_: {"window": (150, 20), "align": "top_left"},
    "slopes": lambda device, **_: {"alibi_slopes": torch.rand(3, device=device) / 9},
    "batch slopes": lambda device, **_: {"alibi_slopes": torch.rand(2, 3, device=device) / 9},
    "sink": lambda device, **_: {"sink": randn(3, device=device), "causal": True},
    "fp32 bias": lambda device, **_: {"bias": randn(3, 300, 272, device=device)},
    "transposed bias": lambda **t: {"bias": randn(272, 300, 3, **t).permute(2, 1, 0)},
    "misaligned bias": lambda **t: {"bias": randn(300, 273, **t)[:, 1:]},
    "byte mask": lambda device, **_: {
        "hide": torch.randint(4, (300, 272), device=device).mul(64).to(torch.uint8)
    },
    "transposed mask": lambda device, **_: {"hide": random_mask(272, 300, device=device).T},
    "misaligned mask": lambda device, **_: {"hide": random_mask(300, 275, device=device)[:, 3:]},
    "dropout": lambda **_: {"dropout_p": 0.37},
    "causal dropout": lambda **_: {"dropout_p": 0.01, "causal": True},
}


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


@settings(max_examples=120)
@given(data=st.data())
def test_random_cases(backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 999)))
    dtype = draw(st.sampled_from([*HALF_TYPES, *ALL_TYPES]))
    batch, key_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    lengths = st.integers(1, 400) | st.integers(1, 25).map(lambda n: 16 * n)
    queries, keys, heads = draw(lengths), draw(lengths), key_heads * group
    sizes = st.integers(1, 256) | st.sampled_from([64, 128])
    qkv = make_qkv(backend, dtype, batch, queries, keys, heads, key_heads, draw(sizes), draw(sizes))
    if draw(st.booleans()):
        order = [*draw(st.permutations(range(3))), 3]
        qkv = [t.permute(order).contiguous().movedim((0, 1, 2, 3), order) for t in qkv]

    options = every_option(backend, dtype, batch, heads, queries, keys)
    bound = st.none() | st.integers(0, 300)
    options["window"] = draw(bound), draw(bound)
    options["align"] = "top_left"
    options["scale"] = draw(st.sampled_from([0.2, -0.1, 0.01]))
    chosen = draw(st.sets(st.sampled_from(list(options))))
    check_attention(*qkv, probs=draw(st.booleans()), **{name: options[name] for name in chosen})
