"""flash-attn's functions against the reference."""

import itertools

import numpy as np
import pytest
import torch
from attention_accuracy import assert_attention, make_qkv
from attention_gradient_accuracy import assert_gradients

from warpmax import _reference, flash_attn

# flash-attn's positional arguments after dropout_p, and what they mean.
OPTIONS = [
    ((), {}),
    ((0.3, True), {"scale": 0.3, "causal": True}),
    ((None, False, (4, -1)), {"window": (4, None)}),
    ((None, False, [-1, 2], 5.0), {"window": (None, 2), "softcap": 5.0}),
    ((None, True, (3, 3), 0), {"window": (3, 0)}),
]
QUERY_OFFSETS, KEY_OFFSETS = [0, 70, 70, 73, 100], [0, 90, 95, 96, 150]


def offsets(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def sequences():
    """Each sequence's queries and keys."""
    spans = ([slice(*p) for p in itertools.pairwise(o)] for o in (QUERY_OFFSETS, KEY_OFFSETS))
    return list(zip(*spans, strict=True))


def varlen(q, k, v, *arguments, **options):
    packing = offsets(QUERY_OFFSETS, q.device), offsets(KEY_OFFSETS, q.device), 70, 90
    return flash_attn.flash_attn_varlen_func(q[0], k[0], v[0], *packing, *arguments, **options)


@pytest.mark.parametrize(("arguments", "meaning"), OPTIONS)
def test_dense(device, arguments, meaning):
    q, k, v = make_qkv(device, torch.bfloat16, 2, 20, 33, heads=4, key_heads=2)
    out = flash_attn.flash_attn_func(q, k, v, 0.0, *arguments)
    assert_attention((out, None, None), q, k, v, **meaning)


@pytest.mark.parametrize(("arguments", "meaning"), OPTIONS)
def test_varlen(device, arguments, meaning):
    q, k, v = make_qkv(device, torch.bfloat16, 1, 100, 150, heads=4, key_heads=2)
    out, lse, probs = varlen(q, k, v, 0.0, *arguments, return_attn_probs=True)
    assert probs.numel() == 0
    for rows, keys in sequences():
        results = out[None, rows], lse[None, :, rows], None
        assert_attention(results, q[:, rows], k[:, keys], v[:, keys], **meaning)


@pytest.mark.parametrize("ragged", [False, True])
def test_stacked_forms_pass_on_every_argument(device, ragged):
    qkv = torch.randn(2, 9, 3, 2, 16, device=device, requires_grad=True)
    options = 0.25, 0.3, False, (4, 2), 5.0, torch.rand(2, device=device), True, True
    tokens, name, once, twice = qkv, "flash_attn", (), ()
    if ragged:
        tokens, name, starts = qkv.flatten(0, 1), "flash_attn_varlen", offsets([0, 7, 18], device)
        once, twice = (starts, torch.tensor(11)), (starts, starts, 11, 11)

    def results(form, *arguments):
        torch.manual_seed(1)
        out, lse, probs = getattr(flash_attn, f"{name}_{form}")(*arguments, *options)
        return out, lse, probs, torch.autograd.grad(out.square().sum(), qkv)

    q, k, v = tokens.unbind(-3)
    want = results("func", q, k, v, *twice)
    torch.testing.assert_close(results("kvpacked_func", q, tokens[..., 1:, :, :], *twice), want)
    torch.testing.assert_close(results("qkvpacked_func", tokens, *once), want)


def assert_signs_mark_dropout(out, lse, probs, q, k, v, **options):
    factor = (probs >= 0) / 0.75
    assert_attention((out, lse, None), q, k, v, factor, **options)
    assert_attention(
        (_reference.attention(q, k, v, **options)[0], None, probs.abs()), q, k, v, **options
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_signed_probs(backend, dtype):
    q, k, v = make_qkv(backend, dtype, 2, 70, 90)
    options = {"causal": True, "alibi_slopes": torch.rand(2, 2, device=backend) / 16}
    torch.manual_seed(1)
    results = flash_attn.flash_attn_func(q, k, v, 0.25, return_attn_probs=True, **options)
    assert_signs_mark_dropout(*results, q, k, v, **options)
    assert int((results[2] < 0).sum()) / int((results[2] != 0).sum()) == pytest.approx(
        0.25, abs=0.02
    )

    after = torch.rand(3, device=backend)
    torch.manual_seed(1)
    assert torch.equal(flash_attn.flash_attn_func(q, k, v, 0.25, **options), results[0])
    assert torch.equal(torch.rand(3, device=backend), after)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_signed_probs_of_a_ragged_batch(backend, dtype):
    q, k, v = make_qkv(backend, dtype, 1, 100, 150)
    slopes = torch.rand(4, 2, device=backend) / 16
    out, lse, probs = varlen(
        q, k, v, 0.25, causal=True, alibi_slopes=slopes, return_attn_probs=True
    )
    assert probs.shape == (4, 2, 70, 90)
    for index, (rows, keys) in enumerate(sequences()):
        own = probs[index, None, :, : rows.stop - rows.start, : keys.stop - keys.start]
        results, qkv = (
            (out[None, rows], lse[None, :, rows], own),
            (q[:, rows], k[:, keys], v[:, keys]),
        )
        assert_signs_mark_dropout(*results, *qkv, causal=True, alibi_slopes=slopes[index])
        assert probs[index].count_nonzero() == own.count_nonzero()


def test_compiles_whole():
    q, k, v = make_qkv("cpu", torch.float32, 2, 20, 33)
    compiled = torch.compile(flash_attn.flash_attn_func, fullgraph=True, backend="eager")
    assert_attention(
        (compiled(q, k, v, window_size=(4, -1)), None, None), q, k, v, window=(4, None)
    )


def test_bad_input():
    q, k, v = make_qkv("cpu", torch.float32, 1, 100, 150)
    with pytest.raises(ValueError, match=r"\[pages, page_size, heads, size\]"):
        varlen(q, k, v, block_table=torch.zeros(4, 1, dtype=torch.int32))
    with pytest.raises(TypeError, match="window_size got 4"):
        flash_attn.flash_attn_func(q, k, v, window_size=4)
    with pytest.raises(TypeError, match="softcap got str"):
        flash_attn.flash_attn_func(q, k, v, softcap="5")
    with pytest.raises(ValueError, match=r"takes \[batch, tokens, 3, heads, size\]"):
        flash_attn.flash_attn_qkvpacked_func(torch.zeros(1, 5, 2, 4, 8))
    with pytest.raises(ValueError, match=r"takes \[tokens, 2, heads, size\]"):
        flash_attn.flash_attn_varlen_kvpacked_func(q[0], k[0], None, None, 1, 1)


def test_takes_what_flash_attn_takes():
    q, k, v = make_qkv("cpu", torch.float32, 1, 20, 33)
    slopes = torch.rand(2, requires_grad=True)
    want = flash_attn.flash_attn_func(q, k, v, 0.0, 0.5, True, (7, 3), 9.0, slopes.detach())
    for window in (torch.tensor([7, 3]), np.array([7, 3]), [torch.tensor(7), np.int32(3)]):
        for causal in (1, np.True_, torch.tensor(True)):
            numbers = 0, torch.tensor(0.5), causal, window, np.float32(9)
            assert torch.equal(flash_attn.flash_attn_func(q, k, v, *numbers, slopes, None, 0), want)
    assert torch.equal(
        flash_attn.flash_attn_func(q, k, v, causal=None), flash_attn.flash_attn_func(q, k, v)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_dropout_divides_by_one_minus_the_given_rate(backend, dtype):
    q, k, v = (t.requires_grad_() for t in make_qkv(backend, dtype, 2, 70, 90))
    out, lse, probs = flash_attn.flash_attn_func(q, k, v, 0.17, return_attn_probs=True)
    factor = (probs > 0).double() / 0.83
    assert_attention((out, lse, None), q, k, v, factor)
    grad = torch.randn_like(out)
    got = dict(zip("qkv", torch.autograd.grad(out, (q, k, v), grad), strict=True))
    assert_gradients([got], [grad], q.detach(), k.detach(), v.detach(), factor)
