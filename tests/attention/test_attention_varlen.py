"""Ragged batches against each sequence run alone in float64."""

import pytest
import torch
from accuracy import ALL_TYPES, randn
from attention_accuracy import make_qkv
from ragged_accuracy import check_varlen

import warpmax

LENGTHS_Q = [130, 0, 1, 64, 300, 7, 128, 5]
LENGTHS_K = [130, 9, 200, 65, 170, 0, 384, 5]


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
@pytest.mark.parametrize("size", [20, 64, 128, 256])
def test_mixed_lengths(backend, dtype, size):
    for options in ({}, {"causal": True}, {"window": (40, 3), "align": "top_left"}):
        check_varlen(backend, dtype, LENGTHS_Q, LENGTHS_K, size=size, **options)


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
def test_every_option(backend, dtype):
    check_varlen(
        backend, dtype, LENGTHS_Q, LENGTHS_K, index_type=torch.int64, causal=True, softcap=4.0,
        alibi_slopes=torch.rand(8, 4, device=backend) / 9, sink=randn(4, device=backend),
        dropout_p=0.2,
    )  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_padded_slots_and_cut_sequences(backend, dtype):
    used = [100, 0, 1, 0, 999, 3, 127, 5], [17, 9, 129, 65, 0, 0, 256, 999]
    check_varlen(backend, dtype, LENGTHS_Q, LENGTHS_K, used=used, causal=True)
    check_varlen(backend, dtype, LENGTHS_Q, LENGTHS_K, longest=(100, 150), causal=True)
    check_varlen(backend, dtype, LENGTHS_Q, LENGTHS_K, longest=(2**40, 2**40))


@pytest.mark.parametrize(
    ("slots_q", "slots_k"),
    [
        ([0, 1, 0, 1], [0, 1, 0, 1]),
        ([], []),
        ([0, 0], [4, 4]),
        ([4, 4], [0, 0]),
        ([1, 2], [6000, 900]),
    ],
)
def test_empty_sequences_and_decoding(backend, slots_q, slots_k):
    check_varlen(backend, torch.float16, slots_q, slots_k, heads=(8, 2), causal=True)


def test_many_sequences(backend):
    lengths = torch.randint(300, (60,)).tolist()
    check_varlen(backend, torch.bfloat16, lengths, lengths, causal=True)


def test_one_sequence_cannot_poison_another(backend):
    q, k, v = (t[0] for t in make_qkv(backend, torch.bfloat16, 1, 90, 90))
    offsets = torch.tensor([0, 30, 60, 90], device=backend)
    want = warpmax.attention_varlen(q, k, v, offsets, offsets, 30, 30)
    v[30:60] = torch.nan
    out = warpmax.attention_varlen(q, k, v, offsets, offsets, 30, 30)
    assert torch.equal(out[:30], want[:30])
    assert torch.equal(out[60:], want[60:])
