"""Hopper has three tiles for small heads, two of which only a call that fills the GPU takes."""

import pytest
import torch
from accuracy import HALF_TYPES, randn
from attention_accuracy import check_attention, make_qkv

pytestmark = pytest.mark.cuda

# Queries, keys, heads and key heads.
TALLER = [(190, 1300, 1, 1), (64, 1300, 3, 1), (27, 1300, 7, 1), (23, 1300, 8, 1)]
SIDE_BY_SIDE = [(100, 1270, 2, 2), (250, 577, 1, 1), (50, 1025, 4, 2), (35, 700, 7, 1)]


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("size", [16, 32, 40, 64])
@pytest.mark.parametrize(("queries", "keys", "heads", "key_heads"), TALLER + SIDE_BY_SIDE)
def test_a_full_gpu(dtype, size, queries, keys, heads, key_heads):
    batch = torch.cuda.get_device_properties().multi_processor_count
    qkv = make_qkv("cuda", dtype, batch, queries, keys, heads, key_heads, size)
    lengths = torch.randint(keys + 1, (batch, 1, 1, 1), device="cuda")
    check_attention(*qkv, hide=torch.arange(keys, device="cuda") >= lengths)
    check_attention(*qkv, causal=True, sink=randn(heads, device="cuda"))
