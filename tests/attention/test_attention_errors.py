"""Each of attention's messages names the argument, what it got and what it takes."""

import re

import pytest
import torch

import warpmax

Z = torch.zeros
DENSE = {"q": Z(2, 5, 4, 8), "k": Z(2, 7, 2, 8), "v": Z(2, 7, 2, 8)}
RAGGED = {
    **{name: tensor[0] for name, tensor in DENSE.items()},
    "cu_seqlens_q": torch.tensor([0, 2, 5]),
    "cu_seqlens_k": torch.tensor([0, 3, 7]),
    "max_seqlen_q": 3,
    "max_seqlen_k": 4,
}


def check(function, arguments, device, error, message):
    moved = {
        n: a.to(device) if torch.is_tensor(a) and not a.is_meta else a for n, a in arguments.items()
    }
    with pytest.raises(error, match=re.escape(message)):
        function(**moved)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": None}, TypeError, "q got NoneType; it takes a torch.Tensor"),
        ({"q": Z(2, 5, 4, 8).long()}, TypeError, "q got torch.int64; it takes torch.float16"),
        ({"v": Z(2, 7, 2, 8).half()}, TypeError, "v got torch.float16; it takes q's torch.float32"),
        ({"k": Z(2, 7, 2, 8, device="meta")}, ValueError, "k is on meta"),
        ({"q": Z(())}, ValueError, "q got shape []; it takes [batch, tokens, heads, size]"),
        ({"q": Z(2, 5, 4, 0)}, ValueError, "q got the head size 0; it takes 1 to 512"),
        ({"v": Z(2, 7, 2, 513)}, ValueError, "v got the head size 513; it takes 1 to 512"),
        ({"k": Z(2, 7, 2, 4)}, ValueError, "k got shape [2, 7, 2, 4]; it takes the batch and head"),
        ({"k": Z(1, 7, 2, 8)}, ValueError, "k got shape [1, 7, 2, 8]; it takes the batch and head"),
        ({"v": Z(2, 6, 2, 8)}, ValueError, "v got shape [2, 6, 2, 8]; but for the last dimension"),
        ({"q": Z(2, 5, 3, 8)}, ValueError, "k got 2 heads; it takes a number that divides q's 3"),
        ({"k": Z(2, 7, 0, 8), "v": Z(2, 7, 0, 8)}, ValueError, "k got 0 heads"),
        ({"hide": Z(2, 7).bool()}, ValueError, "pass hide[:, None, None, :]"),
        ({"hide": Z(7)}, TypeError, "Pass an additive mask as bias="),
        ({"hide": Z(7).long()}, TypeError, "1 = keep"),
        ({"bias": Z(7).half()}, TypeError, "bias got torch.float16"),
        ({"bias": Z(7, 5)}, ValueError, "must broadcast to the scores' shape [2, 4, 5, 7]"),
        ({"sink": Z(2)}, ValueError, "sink got shape [2]"),
        ({"scale": float("inf")}, ValueError, "scale got inf"),
        ({"softcap": 0}, ValueError, "softcap got 0"),
        ({"window": (-1, 0)}, ValueError, "window got the bound -1"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p got 1.5"),
        ({"return_lse": 1}, TypeError, "return_lse got int; it takes True or False"),
    ],
)
def test_dense(device, changes, error, message):
    check(warpmax.attention, DENSE | changes, device, error, message)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": DENSE["q"]}, ValueError, "it takes [tokens, heads, size]"),
        ({"cu_seqlens_q": [0, 2, 5]}, TypeError, "cu_seqlens_q got list; it takes a torch.Tensor"),
        ({"cu_seqlens_k": Z(3)}, TypeError, "cu_seqlens_k got torch.float32; it takes torch.int32"),
        ({"cu_seqlens_q": Z(1, 3).int()}, ValueError, "cu_seqlens_q got shape [1, 3]"),
        ({"cu_seqlens_q": Z(0).int()}, ValueError, "cu_seqlens_q got 0 offsets"),
        ({"cu_seqlens_k": Z(4).int()}, ValueError, "cu_seqlens_k got 4 offsets"),
        ({"seqused_k": Z(3).int()}, ValueError, "seqused_k got shape [3]"),
        ({"max_seqlen_q": -1}, ValueError, "max_seqlen_q got -1; it takes at least 0"),
        ({"max_seqlen_k": 4.0}, TypeError, "max_seqlen_k got float; it takes an int"),
        ({"alibi_slopes": Z(3, 4)}, ValueError, "[B, H] = [2, 4]"),
    ],
)
def test_ragged(device, changes, error, message):
    check(warpmax.attention_varlen, RAGGED | changes, device, error, message)


def test_too_many_tokens():
    k = Z(1, 1, 1, 8).expand(1, 2**29 + 1, 1, 8)
    with pytest.raises(ValueError, match="k got 536870913 tokens; it takes at most 536870912"):
        warpmax.attention(k[:, :1], k, k)
