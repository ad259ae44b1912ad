"""Calls with too few tiles to fill a GPU, whose tiles are split among blocks."""

import pytest
import torch
from accuracy import HALF_TYPES, randn, random_mask
from attention_accuracy import check_attention, make_qkv
from attention_cases import each_gpu_kernel, every_option
from attention_gradient_accuracy import check_gradients, gradients, order_left_to_the_call
from ragged_accuracy import check_varlen, check_varlen_gradients
from random_cases import TUNED_SIZES

import warpmax

pytestmark = each_gpu_kernel


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize(("size", "value_size"), [*TUNED_SIZES, (40, 24)])
def test_few_key_heads_and_few_keys(backend, dtype, size, value_size):
    for queries, keys, heads, key_heads in ((700, 700, 7, 1), (3000, 77, 2, 2)):
        qkv = make_qkv(backend, dtype, 2, queries, keys, heads, key_heads, size, value_size)
        check_gradients(*qkv)
        check_gradients(*qkv, causal=True)
        check_gradients(*qkv, **every_option(backend, dtype, 2, heads, queries, keys))


@pytest.mark.parametrize("size", [64, 128, 256])
def test_masks_that_leave_splits_without_steps(backend, size):
    qkv = make_qkv(backend, torch.bfloat16, 1, 1200, 5000, 8, 1, size)
    tiles = torch.rand(8, 19, 40, device=backend) > 0.15
    check_gradients(*qkv, hide=torch.arange(5000, device=backend) < 4500)
    check_gradients(
        *qkv, hide=tiles.repeat_interleave(64, 1).repeat_interleave(128, 2)[:, :1200, :5000]
    )


@pytest.mark.parametrize("size", [64, 128, 192])
def test_split_gradients_of_a_ragged_batch(backend, size):
    lengths = [900, 0, 3, 130, 70], [900, 5, 0, 200, 70]
    for options in ({}, {"causal": True}):
        check_varlen_gradients(backend, torch.bfloat16, *lengths, (8, 1), size, **options)


@pytest.mark.parametrize("deterministic", [False, True])
def test_split_gradients_are_repeatable(backend, deterministic):
    qkv = dict(zip("qkv", make_qkv(backend, torch.bfloat16, 1, 2048, 2048, 16, 1), strict=True))
    grad = torch.randn_like(qkv["q"])

    def ours(**given):
        return [warpmax.attention(**given, causal=True, deterministic=deterministic)]

    with order_left_to_the_call():
        first, *repeats = (gradients(ours, [grad], **qkv) for _ in range(20))
    for name in "qkv" if deterministic else "kv":
        assert all(torch.equal(again[name], first[name]) for again in repeats)


@pytest.mark.parametrize("window", [None, (3000, 0), (100, 0)], ids=str)
def test_one_long_sequence_beside_short_ones(backend, window):
    for queries in ([1] * 6, [4, 0, 1, 2, 300, 1]):
        keys = [512, 300, 40_000, 0, 7000, 1]
        check_varlen(backend, torch.bfloat16, queries, keys, heads=(8, 2), window=window)
    used = None, [500, 1, 9000, 0, 6999, 0]
    sink = randn(4, device=backend)
    check_varlen(backend, torch.float16, [1] * 6, keys, used=used, window=window, sink=sink)


@pytest.mark.parametrize("dtype", [*HALF_TYPES, torch.float32], ids=str)
@pytest.mark.parametrize("value_size", [8, 40, 128, 136, 256, 328])
def test_any_number_of_splits_is_combined(backend, dtype, value_size):
    """A warp takes 128 features of a row, and weighs 32 splits at a time."""
    for queries, keys in ((33, 700), (33, 1100), (3, 2200), (17, 4300), (1, 16_500)):
        qkv = make_qkv(backend, dtype, 1, queries, keys, 1, 1, 64, value_size)
        check_attention(*qkv)
        check_attention(*qkv, hide=torch.arange(keys, device=backend) < keys - 200, scale=4.0)
        check_attention(*qkv, window=(keys - 170, 0), sink=randn(1, device=backend))


@pytest.mark.parametrize("left", [1000, 2047, 2048, 5000])
@pytest.mark.parametrize("queries", [1, 200])
def test_a_window_anywhere_in_the_chunks(backend, left, queries):
    for keys in (9000, 9100, 9217):
        qkv = make_qkv(backend, torch.bfloat16, 1, queries, keys, 4, 1)
        check_attention(*qkv, window=(left, 0))


@pytest.mark.parametrize("size", [64, 192, 256])
def test_multiprocessors_can_be_left_free(backend, monkeypatch, size):
    count = torch.cuda.get_device_properties().multi_processor_count
    qkv = make_qkv(backend, torch.bfloat16, 2, 600, 600, 4, 2, size)
    for free in (8, count - 7, count - 1):
        monkeypatch.setenv("WARPMAX_FREE_MULTIPROCESSORS", str(free))
        check_attention(*qkv, causal=True)
        check_gradients(*qkv, causal=True)
    for wrong in ("-1", "many", "8 ", str(count)):
        monkeypatch.setenv("WARPMAX_FREE_MULTIPROCESSORS", wrong)
        with pytest.raises(RuntimeError, match=f"WARPMAX_FREE_MULTIPROCESSORS .* 0 to {count - 1}"):
            warpmax.attention(*qkv)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize(
    ("size", "value_size"), [(24, 32), (64, 64), (128, 96), (192, 128), (256, 256)]
)
@pytest.mark.parametrize(("queries", "group"), [(1, 1), (1, 16), (5, 3), (16, 1), (1, 17)])
def test_few_rows_against_many_keys(backend, dtype, size, value_size, queries, group):
    """Up to 16 rows of a key head take a kernel whose warps split each tile's keys."""
    for batch, keys in ((3, 65), (2, 3000), (300, 290)):
        heads = 2 * group
        qkv = make_qkv(backend, dtype, batch, queries, keys, heads, 2, size, value_size)
        lengths = torch.randint(keys + 1, (batch, 1, 1, 1), device=backend)
        check_attention(*qkv, causal=True)
        check_attention(*qkv, hide=torch.arange(keys, device=backend) >= lengths)
        check_attention(*qkv, hide=random_mask(heads, 1, keys, device=backend), scale=30.0)
        check_attention(*qkv, **every_option(backend, dtype, batch, heads, queries, keys))
