"""Sequences of up to 64 tokens, several of which share a block of a GPU."""

import pytest
import torch
from accuracy import HALF_TYPES, randn, random_mask
from attention_accuracy import check_attention, make_qkv
from attention_cases import every_option
from attention_gradient_accuracy import check_gradients, gradients
from ragged_accuracy import check_varlen, check_varlen_gradients

import warpmax

LENGTHS = [(1, 1), (16, 16), (3, 17), (32, 32), (33, 9), (49, 49), (1, 64), (64, 64), (64, 65)]
LENGTHS += [(150, 1), (129, 32)]  # with options, their forward pass takes the same kernel

half_and_fp32 = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def check_both_passes(qkv, **options):
    check_attention(*qkv, **options)
    check_gradients(*qkv, through_lse=True, **options)


@pytest.mark.parametrize("dtype", [*HALF_TYPES, torch.float32], ids=str)
@pytest.mark.parametrize(("size", "value_size"), [(8, 8), (32, 32), (64, 40), (72, 128)])
@pytest.mark.parametrize(("queries", "keys"), LENGTHS)
def test_lengths_and_sizes(device, dtype, size, value_size, queries, keys):
    for heads, key_heads in ((3, 3), (6, 2)):
        qkv = make_qkv(device, dtype, 3, queries, keys, heads, key_heads, size, value_size)
        check_both_passes(qkv)
        check_both_passes(qkv, causal=True)
        check_both_passes(qkv, hide=random_mask(3, 1, 1, keys, device=device))
        check_both_passes(qkv, **every_option(device, dtype, 3, heads, queries, keys))


@pytest.mark.parametrize("length", [10, 49])
@pytest.mark.parametrize("shape", ["HQK", "1QK", "H1K"])
@pytest.mark.parametrize("softcap", [None, 3.0])
@half_and_fp32
def test_the_gradient_of_a_bias_that_a_large_batch_shares(device, dtype, length, shape, softcap):
    batch = 40_001 // length if device == "cuda" else 11
    qkv = make_qkv(device, dtype, batch, length, length, 3, size=32)
    sizes = [{"H": 3, "1": 1}.get(axis, length) for axis in shape]
    check_gradients(*qkv, bias=randn(*sizes, device=device), softcap=softcap)


@pytest.mark.parametrize("longest", [16, 30, 64])
@pytest.mark.parametrize("size", [24, 128])
def test_packed(device, longest, size):
    lengths_q, lengths_k = ([0, 5, longest, *torch.randint(longest, (12,)).tolist()] for _ in "qk")
    lengths_k[:2] = 4, 0
    for options in ({}, {"causal": True}):
        check_varlen(device, torch.float16, lengths_q, lengths_k, size=size, **options)
        for dtype in (torch.float16, torch.float32):
            check_varlen_gradients(device, dtype, lengths_q, lengths_k, size=size, **options)
    check_varlen(device, torch.bfloat16, lengths_q, lengths_k, size=size, dropout_p=0.2)


@pytest.mark.parametrize("length", [5, 16, 20])
@half_and_fp32
def test_a_sequence_cannot_poison_its_neighbours(device, dtype, length):
    qkv = dict(zip("qkv", make_qkv(device, dtype, 4, length, length, 1), strict=True))
    grad = torch.randn_like(qkv["q"])

    def others():
        found = gradients(lambda **given: [warpmax.attention(**given)], [grad], **qkv)
        return torch.stack([warpmax.attention(**qkv), *found.values()])[:, [0, 2, 3]]

    want = others()
    for tensor in (grad, *qkv.values()):
        tensor[1] = torch.nan
    assert torch.equal(others(), want)
