"""`return_max_logit`: each head's largest visible score."""

import pytest
import torch
from accuracy import ALL_TYPES, randn, widened
from attention_accuracy import assert_attention, make_qkv
from attention_cases import every_option
from torch.testing import assert_close

import warpmax
from warpmax import _reference


def plain_max_logit(q, k, sink=None, dropout_p=0.0, **options):
    options = {"scale": q.shape[-1] ** -0.5} | widened(options)
    return _reference.scores(_reference.products(q.double(), k.double()), **options).amax((0, 2, 3))


def assert_max_logit(got, q, k, **options):
    assert got.dtype == torch.promote_types(q.dtype, torch.float32)
    assert_close(got.double(), plain_max_logit(q, k, **options), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
@pytest.mark.parametrize(
    ("queries", "keys", "size"),
    [(300, 700, 64), (140, 900, 128), (30, 40, 32), (1, 3000, 64), (20, 200, 512)],
)
def test_with_and_without_options(backend, dtype, queries, keys, size):
    q, k, v = make_qkv(backend, dtype, 2, queries, keys, 4, 2, size)
    out, lse, largest = warpmax.attention(q, k, v, return_lse=True, return_max_logit=True)
    assert_attention((out, lse, None), q, k, v)
    assert_max_logit(largest, q, k)
    huge_sink = {"causal": True, "sink": torch.full((4,), 50.0, device=backend)}
    for options in (huge_sink, every_option(backend, dtype, 2, 4, queries, keys)):
        largest = warpmax.attention(q, k, v, **options, return_max_logit=True)[1]
        assert_max_logit(largest, q, k, **options)


@pytest.mark.parametrize("size", [32, 64, 128, 256])
@pytest.mark.parametrize("shift", [-30, -0.5, 0, 3])
def test_maxima_that_lag_behind_the_scores(backend, size, shift):
    """Hopper's kernel moves a maximum only when a score passes it by far. The scores here grow by
    less, in the order of its tiles, and `shift` puts them below zero, across it or above."""
    batch = 40 if backend == "cuda" else 1  # so that no keys are split
    q, k, v = make_qkv(backend, torch.bfloat16, batch, 130, 1500, 4, 4, size)
    q, k = q / 8, k / 8
    q[..., 0] = size**0.5
    k[..., 0] = shift + torch.linspace(1, 0, 1500, device=backend)[:, None]
    for options in ({}, {"causal": True}, {"softcap": 50.0}):
        out, largest = warpmax.attention(q, k, v, **options, return_max_logit=True)
        assert_max_logit(largest, q, k, **options)
        assert_attention((out[:1], None, None), q[:1], k[:1], v[:1], **options)


def test_a_ragged_batch_leaves_out_unused_tokens(backend):
    q, k, v = make_qkv(backend, torch.bfloat16, 1, 200, 200)
    q[:, 170:] = torch.nan
    offsets = torch.tensor([0, 100, 100, 170], device=backend)
    packed = q[0], k[0], v[0], offsets, offsets, 100, 100
    largest = warpmax.attention_varlen(*packed, return_max_logit=True)[1]
    documents = torch.arange(170, device=backend) // 100
    assert_max_logit(largest, q[:, :170], k[:, :170], hide=documents[:, None] != documents)


def test_heads_with_nothing_visible_or_a_nan(device):
    q, k, v = make_qkv(device, torch.float16, 1, 70, 90, heads=3)
    q[0, 5, 1, 0] = torch.nan
    hide = torch.tensor([True, False, False], device=device).view(3, 1, 1)
    largest = warpmax.attention(q, k, v, hide=hide, return_max_logit=True)[1]
    assert [largest[0] == -torch.inf, largest[1].isnan(), largest[2].isfinite()] == [True] * 3
    for empty in ((q[:, :0], k, v), (q, k[:, :0], v[:, :0]), (q[:0], k[:0], v[:0])):
        assert warpmax.attention(*empty, return_max_logit=True)[1].tolist() == [-torch.inf] * 3


def test_invariant_bits_do_not_change(device):
    q, k, v = make_qkv(device, torch.bfloat16, 1, 70, 600)
    out, largest = warpmax.attention(q, k, v, batch_invariant=True, return_max_logit=True)
    assert torch.equal(out, warpmax.attention(q, k, v, batch_invariant=True))
    assert_max_logit(largest, q, k)


def test_gradients_transforms_and_the_compiler(device):
    q, k, v = (randn(2, 20, 2, 8, device=device, dtype=torch.float64, spread=1) for _ in "qkv")

    def attend(q):
        return warpmax.attention(q, k, v, return_max_logit=True)

    q.requires_grad_()
    want = torch.autograd.grad(warpmax.attention(q, k, v).sum(), q)
    for call in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager")):
        results = call(q)
        assert not results[-1].requires_grad
        assert_max_logit(results[-1], q.detach(), k)
        assert_close(torch.autograd.grad(results[0].sum(), q), want)
    assert_close(torch.func.grad(lambda q: attend(q)[0].sum())(q), want[0])
    mapped = torch.vmap(attend)(torch.stack([q, 2 * q]))[1]
    assert_close(mapped[1], 2 * mapped[0])
