"""Ragged batches against each sequence run alone in float64."""

import itertools

import pytest
import torch
from accuracy import ALL_TYPES, SEED, randn
from attention_accuracy import assert_attention, dropout_factor, make_qkv

import warpmax


def offsets_of(lengths, start=0):
    return list(itertools.accumulate(lengths, initial=start))


def check_varlen(
    device, dtype, slots_q, slots_k, *, used=(None, None), longest=None, heads=(4, 2), size=64,
    index_type=torch.int32, dropout_p=0.0, **options,
):  # fmt: skip
    """Tokens that are in no sequence hold NaN."""
    longest = longest or (max(slots_q, default=0), max(slots_k, default=0))
    offsets = offsets_of(slots_q, start=3), offsets_of(slots_k, start=1)
    spans = [
        [
            slice(start, start + min(slot, most, slot if shorter is None else shorter[b]))
            for b, (start, slot) in enumerate(zip(starts, slots, strict=False))
        ]
        for starts, slots, shorter, most in zip(
            offsets, (slots_q, slots_k), used, longest, strict=True
        )
    ]
    q, k, v = (
        t[0]
        for t in make_qkv(device, dtype, 1, offsets[0][-1] + 2, offsets[1][-1] + 2, *heads, size)
    )
    unused = [torch.ones(len(t), dtype=torch.bool, device=device) for t in (q, k)]
    for flags, side in zip(unused, spans, strict=True):
        for span in side:
            flags[span] = False
    q[unused[0]] = k[unused[1]] = v[unused[1]] = torch.nan

    def integers(values):
        return None if values is None else torch.tensor(values, dtype=index_type, device=device)

    factor = dropout_factor((len(slots_q), heads[0], *longest), dropout_p, device)
    torch.manual_seed(SEED)
    out, lse = warpmax.attention_varlen(
        q, k, v, *map(integers, offsets), *longest, seqused_q=integers(used[0]),
        seqused_k=integers(used[1]), dropout_p=dropout_p, return_lse=True, **options,
    )  # fmt: skip
    assert not out[unused[0]].any()
    assert (lse[:, unused[0]] == -torch.inf).all()
    slopes = options.pop("alibi_slopes", None)
    for b, (rows, keys) in enumerate(zip(*spans, strict=True)):
        inputs = q[None, rows], k[None, keys], v[None, keys]
        own = factor if factor is None else factor[b, :, : inputs[0].shape[1], : inputs[1].shape[1]]
        results = out[None, rows], lse[None, :, rows], None
        assert_attention(
            results, *inputs, own, alibi_slopes=slopes if slopes is None else slopes[b], **options
        )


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
