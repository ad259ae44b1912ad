"""flash-attn's functions over a cache, against the reference."""

import inspect

import pytest
import torch
from cache_cases import (
    Sequence,
    assert_accurate,
    assert_same_bits,
    by_sequence,
    cached_call,
    make_sequences,
    offsets_of,
    run_alone,
)

import warpmax
from warpmax.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from warpmax.flash_attn.flash_attn_interface import _flash_attn_varlen_forward


def call(sequences, **layout):
    arguments, after = cached_call(sequences, ragged=False, **layout)
    names = {"lengths": "cache_seqlens", "page_table": "block_table"}
    return {names.get(name, name): value for name, value in arguments.items()}, after


def attend(sequences, arguments, **options):
    results = flash_attn_with_kvcache(**arguments, **options, return_softmax_lse=True)
    return by_sequence(sequences, *results)


def test_the_signature_is_flash_attns():
    assert " ".join(inspect.signature(flash_attn_with_kvcache).parameters) == (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
        "block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes "
        "num_splits return_softmax_lse"
    )


@pytest.mark.parametrize("size", [32, 59])
@pytest.mark.parametrize("page_size", [None, 256])
@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({}, {"causal": False}),
        ({"causal": True, "softmax_scale": 0.3, "softcap": 5.0}, {"scale": 0.3, "softcap": 5.0}),
        ({"window_size": (20, 1)}, {"causal": False, "window": (20, 1)}),
    ],
)
def test_options(device, size, page_size, options, meaning):
    sequences = make_sequences(device, torch.float16, [3, 3], [300, 3], size=size)
    arguments, after = call(sequences, page_size=page_size)
    assert_accurate(sequences, attend(sequences, arguments, **options), **meaning)
    assert_same_bits(arguments["k_cache"], after[0])
    assert_same_bits(arguments["v_cache"], after[1])


@pytest.mark.parametrize("new", [0, 1, 9])
def test_rows_left_padding_and_any_number_of_new_keys(device, new):
    rows, padding, lengths = [2, 0], [70, 0], [200, 30]
    sequences = make_sequences(device, torch.bfloat16, [4, 4], lengths)
    caches = [t.new_full((3, 300, 2, 64), torch.nan) for t in sequences[0][1:]]
    after = [cache.clone() for cache in caches]
    for row, first, sequence in zip(rows, padding, sequences, strict=True):
        for cache, later, tokens in zip(caches, after, sequence[1:], strict=True):
            later[row, first : first + len(tokens)] = tokens
            cache[row, first : first + len(tokens) - new] = tokens[: len(tokens) - new]

    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    arguments = {
        "q": torch.stack([s.q for s in sequences]),
        "k_cache": caches[0],
        "v_cache": caches[1],
        "k": torch.stack([s.k[len(s.k) - new :] for s in sequences]),
        "v": torch.stack([s.v[len(s.v) - new :] for s in sequences]),
        "cache_seqlens": integers(lengths) + integers(padding) - new,
        "cache_batch_idx": integers(rows),
        "cache_leftpad": integers(padding),
    }
    slopes = torch.rand(2, 4, device=device) / 20
    results = attend(sequences, arguments, causal=True, alibi_slopes=slopes)
    assert_accurate(sequences, results, alibi_slopes=slopes)
    assert_same_bits(caches[0], after[0])


def turned(x, angles, interleaved):
    """By complex numbers. `angles` is `[tokens, pairs]`."""
    size = 2 * angles.shape[-1]
    first, second = (
        (slice(0, size, 2), slice(1, size, 2))
        if interleaved
        else (slice(size // 2), slice(size // 2, size))
    )
    product = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles[:, None])
    x = x.clone()
    x[..., first], x[..., second] = product.real, product.imag
    return x


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("band", [{}, {"causal": True}, {"window_size": (30, -1)}])
def test_rotary(device, interleaved, band):
    sequences = make_sequences(device, torch.float64, [3, 3], [40, 9], size=32)
    angles = 6 * torch.rand(50, 8, dtype=torch.float64, device=device)
    tables = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    arguments, _ = call(sequences, page_size=None)
    got = attend(sequences, arguments, **tables, **band, rotary_interleaved=interleaved)

    def rotate(q, k, v):
        own = angles[len(k) - 3 : len(k)]
        keys = torch.cat([k[:-3], turned(k[-3:], own, interleaved)])
        return Sequence(turned(q, own if band else own[:1], interleaved), keys, v)

    rotated = [rotate(*sequence) for sequence in sequences]
    plain, after = call(rotated, page_size=None)
    torch.testing.assert_close(got, attend(rotated, plain, **band))
    torch.testing.assert_close(arguments["k_cache"], after[0], equal_nan=True)


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("cache_seqlens", [None, 32])
def test_one_length_for_all(device, page_size, cache_seqlens):
    sequences = make_sequences(device, torch.float32, [1, 1], [32, 32])
    arguments, _ = call(sequences, page_size=page_size, appends=False, spare=0)
    if page_size is not None:
        arguments["block_table"] = arguments["block_table"][:, :2]
    assert_accurate(sequences, attend(sequences, arguments | {"cache_seqlens": cache_seqlens}))


@pytest.mark.parametrize("num_splits", [1, 4])
def test_a_number_of_splits_gives_the_bits_of_training(device, num_splits):
    sequences = make_sequences(device, torch.bfloat16, [1, 1], [2500, 300])
    got = attend(sequences, call(sequences)[0], num_splits=num_splits)
    torch.testing.assert_close(got, run_alone(sequences, batch_invariant=True), rtol=0, atol=0)


def test_the_sequences_that_pad_transformers_batches_get_zeros(device):
    sequences = make_sequences(device, torch.bfloat16, [1, 1], [40, 1])
    arguments, _ = call(sequences)
    arguments["cache_seqlens"][1] = arguments["block_table"][1] = -1
    results = attend(sequences, arguments)
    assert_accurate(sequences[:1], results[:1])
    assert not results[1][0].any()
    assert results[1][1].isneginf().all()


def test_inputs_may_require_a_gradient_and_it_compiles():
    sequences = make_sequences("cpu", torch.float32, [2, 2], [40, 9])
    arguments, after = call(sequences)
    arguments["q"].requires_grad_()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    results = compiled(**arguments, causal=True, return_softmax_lse=True)
    assert not results[0].requires_grad
    assert_accurate(sequences, by_sequence(sequences, *results))
    assert_same_bits(arguments["k_cache"], after[0])


def test_a_flat_cache_may_have_more_rows_than_the_batch(device):
    sequences = make_sequences(device, torch.float16, [3] * 4, [300, 3, 20, 20])
    arguments, after = call(sequences, page_size=None)
    after[0][2:] = arguments["k_cache"][2:]
    arguments |= {name: arguments[name][:2] for name in ("q", "k", "v", "cache_seqlens")}
    assert_accurate(sequences[:2], attend(sequences[:2], arguments, causal=True))
    assert_same_bits(arguments["k_cache"], after[0])


@pytest.mark.parametrize("size", [64, 128])
def test_left_padding_that_makes_every_run_cross_a_page(backend, size):
    padding, length = 21, 3000
    [padded] = make_sequences(backend, torch.bfloat16, [3], [padding + length], size=size)
    padded.k[:padding] = padded.v[:padding] = torch.nan
    arguments, _ = call([padded])
    first = torch.tensor([padding], dtype=torch.int32, device=backend)
    got = flash_attn_with_kvcache(**arguments, cache_leftpad=first, causal=True, num_splits=1)
    tokens = padded.q[None], padded.k[None, padding:], padded.v[None, padding:]
    assert_same_bits(got, warpmax.attention(*tokens, causal=True, batch_invariant=True))


def paged_varlen(sequences):
    given, _ = cached_call(sequences, appends=False)
    keys = [s.k for s in sequences]
    packing = given["cu_seqlens_q"], offsets_of(keys), given["max_seqlen_q"], max(map(len, keys))
    return (given["q"], given["k_cache"], given["v_cache"], *packing), given["page_table"]


def test_varlen_with_a_block_table(device):
    sequences = make_sequences(device, torch.bfloat16, [70, 0, 1, 9], [90, 5, 400, 4])
    arguments, table = paged_varlen(sequences)
    arguments[0].requires_grad_()
    out, lse, _ = flash_attn_varlen_func(
        *arguments, causal=True, return_attn_probs=True, block_table=table
    )
    assert_accurate(sequences, by_sequence(sequences, out.detach(), lse))
    with pytest.raises(NotImplementedError, match="block_table has no derivative"):
        out.sum().backward()
    with pytest.raises(ValueError, match=r"dropout_p got 0\.1"):
        flash_attn_varlen_func(*arguments, 0.1, block_table=table)


def test_the_low_level_pass_fixes_its_splits(device):
    sequences = make_sequences(device, torch.bfloat16, [7, 1], [3000, 40])
    arguments, table = paged_varlen(sequences)
    out = _flash_attn_varlen_forward(*arguments, 0.0, 0.125, True, block_table=table, num_splits=1)
    alone = warpmax.attention(*(t[None] for t in sequences[0]), causal=True, batch_invariant=True)
    assert_same_bits(out[0][:7], alone[0])
    with pytest.raises(RuntimeError, match="num_splits > 1"):
        _flash_attn_varlen_forward(*arguments, 0.0, 0.125, True, block_table=table, num_splits=2)


def test_the_low_level_pass_takes_a_block_table_with_both_ends(device):
    sequences = make_sequences(device, torch.bfloat16, [7, 1], [90, 40])
    arguments, table = paged_varlen(sequences)
    first, end = torch.tensor([[20, 0], [80, 33]], dtype=torch.int32, device=device)
    out, lse, *_ = _flash_attn_varlen_forward(
        *arguments, 0.0, 0.125, True, block_table=table, leftpad_k=first, seqused_k=end
    )
    cut = [
        Sequence(q, k[a:b], v[a:b]) for (q, k, v), a, b in zip(sequences, first, end, strict=True)
    ]
    assert_accurate(cut, by_sequence(cut, out, lse))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cache_seqlens": None}, ValueError, "cache_seqlens got None"),
        ({"cache_seqlens": torch.zeros(3).int()}, ValueError, "cache_seqlens got shape"),
        ({"cache_leftpad": torch.zeros(3).int()}, ValueError, "cache_leftpad got shape"),
        ({"cache_batch_idx": torch.zeros(2).int()}, ValueError, "cache_batch_idx got a value"),
        ({"rotary_cos": torch.zeros(99, 8)}, TypeError, "rotary_sin got NoneType"),
        ({"rotary_cos": torch.zeros(99, 8), "k": None}, ValueError, "k got None"),
        ({"v": None}, ValueError, "v got None"),
        ({"q": torch.zeros(2, 4, 64)}, ValueError, "q got shape"),
        ({"block_table": [[0]]}, TypeError, "block_table got list"),
        ({"block_table": torch.zeros(2, 1).long()}, TypeError, "block_table got torch.int64"),
        ({"num_splits": "2"}, TypeError, "num_splits got str"),
    ],
)
def test_bad_input(change, error, message):
    arguments, _ = call(make_sequences("cpu", torch.float32, [1, 1], [9, 9]))
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(**arguments | change)
