"""flash-attn's `bert_padding`."""

import sys
from types import SimpleNamespace

import pytest
import torch

import warpmax
from warpmax.flash_attn import bert_padding, flash_attn_varlen_qkvpacked_func

MASK = [[1, 1, 1, 0], [0, 0, 0, 0], [0, 1, 0, 1]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_unpadded_attention_is_masked_attention(device, dtype):
    qkv = torch.randn(3, 4, 3, 2, 8, device=device, requires_grad=True)
    mask = torch.tensor(MASK, dtype=dtype, device=device)
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(qkv, mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 3, 3, 5], 3, [3, 0, 2])
    assert offsets.dtype == used.dtype == torch.int32
    out = flash_attn_varlen_qkvpacked_func(tokens, offsets, longest)
    got = bert_padding.pad_input(out, indices, 3, 4)
    hide = mask[:, None, :, None] * mask[:, None, None, :] == 0
    want = warpmax.attention(*qkv.unbind(2), hide=hide)
    torch.testing.assert_close(got, want)
    grad = torch.randn_like(want)
    torch.testing.assert_close(*(torch.autograd.grad(each, qkv, grad) for each in (got, want)))


def test_unused_slots_are_packed_and_not_counted(device):
    ids, mask = torch.arange(12, device=device).view(3, 4), torch.tensor(MASK, device=device)
    tokens, _, offsets, longest, used = bert_padding.unpad_input(ids, mask, (ids == 3) | (ids == 4))
    assert tokens.tolist() == [0, 1, 2, 3, 4, 9, 11]
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 4, 5, 7], 4, [3, 0, 2])


def test_concatenated_sequences(device):
    ids = torch.arange(12, device=device).view(3, 4)
    lengths = torch.tensor([[1, 2, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]], device=device)
    unpadded = bert_padding.unpad_input_for_concatenated_sequences(ids, lengths)
    tokens, indices, offsets, longest = unpadded
    assert tokens.tolist() == indices.tolist() == [0, 1, 2, 8, 9, 10, 11]
    assert (offsets.tolist(), offsets.dtype, longest) == ([0, 1, 3, 7], torch.int32, 4)


def test_both_results_of_the_residual_form_have_gradients(device):
    x = torch.ones(3, 1, device=device, requires_grad=True)
    rows, whole = bert_padding.index_first_axis_residual(x, torch.tensor([2], device=device))
    (10 * rows.sum() + whole.sum()).backward()
    assert x.grad.flatten().tolist() == [1, 1, 11]


def test_einops_can_be_imported_from_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "einops", einops := SimpleNamespace(rearrange=object()))
    assert bert_padding.rearrange is einops.rearrange
    assert not hasattr(bert_padding, "reduce")


def test_bad_input():
    x = torch.zeros(3, 4, 8)
    with pytest.raises(ValueError, match=r"attention_mask got shape \[4, 3\]"):
        bert_padding.unpad_input(x, torch.ones(4, 3))
    with pytest.raises(TypeError, match="attention_mask got NoneType"):
        bert_padding.unpad_input(x, None)
    with pytest.raises(ValueError, match="one index for each row"):
        bert_padding.pad_input(x, torch.tensor([0, 1]), 2, 4)
    with pytest.raises(ValueError, match=r"indices got shape \[3\] and torch.bool"):
        bert_padding.index_first_axis(x, torch.ones(3, dtype=torch.bool))
