"""attention_cached against the reference, and what it does to its cache."""

import pytest
import torch
from accuracy import ALL_TYPES
from cache_cases import (
    assert_accurate,
    assert_same_bits,
    by_sequence,
    cached_call,
    check_cached,
    make_sequences,
)

import warpmax

both_kinds_of_kernel = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


@pytest.fixture
def device(backend):
    """Every test here runs on both of a GPU's kernels."""
    return backend


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
@pytest.mark.parametrize("page_size", [None, 16, 48, 256])
@pytest.mark.parametrize("appends", [False, True])
def test_decoding(device, dtype, page_size, appends):
    sequences = make_sequences(device, dtype, [1] * 5, [1, 16, 17, 700, 2100])
    check_cached(sequences, {"page_size": page_size, "appends": appends, "ragged": False})


@both_kinds_of_kernel
@pytest.mark.parametrize("sizes", [(8, 8), (64, 64), (80, 40), (128, 128), (192, 128), (256, 256)])
def test_prefill_beside_decoding(device, dtype, sizes):
    queries, keys = [1, 150, 0, 3, 70, 0], [1300, 150, 40, 65, 400, 0]
    check_cached(make_sequences(device, dtype, queries, keys, 4, 2, *sizes))


@pytest.mark.parametrize(("heads", "key_heads"), [(1, 1), (3, 3), (7, 1), (24, 2), (130, 1)])
def test_speculative_queries_of_grouped_heads(device, heads, key_heads):
    sequences = make_sequences(device, torch.float16, [5, 5], [5, 333], heads, key_heads, 32)
    check_cached(sequences, {"ragged": False})


OPTIONS = {
    "not causal": lambda _: {"causal": False},
    "window": lambda _: {"window": (100, None)},
    "both windows": lambda _: {"causal": False, "window": (0, 2)},
    "negative scale": lambda _: {"scale": -0.3},
    "softcap": lambda _: {"softcap": 1.5},
    "slopes": lambda device: {"alibi_slopes": torch.rand(3, 4, device=device) / 50},
    "sink": lambda device: {"sink": torch.randn(4, device=device)},
}


@both_kinds_of_kernel
@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("name", OPTIONS)
def test_options(device, dtype, page_size, name):
    sequences = make_sequences(device, dtype, [1, 40, 4], [1200, 300, 4])
    check_cached(sequences, {"page_size": page_size}, **OPTIONS[name](device))


@both_kinds_of_kernel
def test_queries_before_the_first_key_get_zeros(device, dtype):
    sequences = make_sequences(device, dtype, [3, 3], [0, 2])
    results = check_cached(sequences, {"appends": False, "ragged": False})
    assert not results[0][0].any()


def test_one_long_sequence_among_many(device):
    long = 70_000 if device == "cuda" else 5000
    check_cached(make_sequences(device, torch.bfloat16, [1] * 41, [30] * 40 + [long], 2, 1, 16))


def test_sequences_share_pages(device):
    first, second = make_sequences(device, torch.bfloat16, [1, 1], [70, 90])
    second.k[:64], second.v[:64] = first.k[:64], first.v[:64]
    arguments, _ = cached_call([first, second])
    arguments["page_table"][1, :4] = arguments["page_table"][0, :4]
    results = warpmax.attention_cached(**arguments, return_lse=True)
    assert_accurate([first, second], by_sequence([first, second], *results))


@both_kinds_of_kernel
def test_strided_arguments(device, dtype):
    sequences = make_sequences(device, dtype, [2, 2], [50, 20])
    arguments, after = cached_call(sequences, ragged=False)
    want = warpmax.attention_cached(**cached_call(sequences, ragged=False)[0])
    # Heads before tokens, with k and v in one tensor; and the others' last dimension strided.
    both = torch.stack([arguments.pop(f"{n}_cache").transpose(1, 2) for n in "kv"], 1)
    k_cache, v_cache = both.transpose(2, 3).unbind(1)
    strided = {name: torch.stack([t, t], -1)[..., 0] for name, t in arguments.items()}
    strided["lengths"] = strided["lengths"].long()
    assert torch.equal(warpmax.attention_cached(**strided, k_cache=k_cache, v_cache=v_cache), want)
    assert_same_bits(k_cache, after[0])
    assert_same_bits(v_cache, after[1])


@both_kinds_of_kernel
def test_tokens_in_no_sequence_get_zeros_and_are_not_appended(device, dtype):
    sequences = make_sequences(device, dtype, [2, 1], [20, 9])
    arguments, after = cached_call(sequences)
    for name in "qkv":
        arguments[name] = torch.nn.functional.pad(arguments[name], (0, 0, 0, 0, 0, 2), value=1)
    del arguments["max_seqlen_q"]
    out, lse = warpmax.attention_cached(**arguments, return_lse=True)
    assert_accurate(sequences, by_sequence(sequences, out[:3], lse[:, :3]))
    assert not out[3:].any()
    assert lse[:, 3:].isneginf().all()
    assert_same_bits(arguments["k_cache"], after[0])


def set_entry(entry, page):
    return lambda arguments: arguments["page_table"][1, entry].fill_(page)


def set_length(length):
    return lambda arguments: arguments["lengths"][1].fill_(length)


FAULTS = {
    "a negative page": (16, set_entry(0, -1)),
    "the page after the last": (16, set_entry(40, 3 * 82)),
    "no page for the new keys": (16, set_entry(81, 2**31 - 1)),
    "one key too many for the table": (16, set_length(82 * 16 - 1)),
    "one key too many for the slots": (None, set_length(1302)),
    "the largest length": (None, set_length(2**31 - 1)),
    "a negative length": (16, set_length(-1)),
}


@both_kinds_of_kernel
@pytest.mark.parametrize("fault", FAULTS)
def test_a_sequence_that_does_not_fit_gets_nan_and_writes_nothing(device, dtype, fault):
    page_size, spoil = FAULTS[fault]
    sequences = make_sequences(device, dtype, [2, 2, 2], [600, 1300, 5])
    arguments, after = cached_call(sequences, page_size)
    for page in [1] if page_size is None else arguments["page_table"][1].tolist():
        after[0][page], after[1][page] = arguments["k_cache"][page], arguments["v_cache"][page]
    spoil(arguments)
    results = by_sequence(sequences, *warpmax.attention_cached(**arguments, return_lse=True))
    assert all(result.isnan().all() for result in results[1])
    assert_accurate(sequences[::2], results[::2])
    assert_same_bits(arguments["k_cache"], after[0])
    assert_same_bits(arguments["v_cache"], after[1])


@both_kinds_of_kernel
def test_a_sequence_with_more_queries_than_the_bound_is_refused(device, dtype):
    sequences = make_sequences(device, dtype, [2, 5], [600, 40])
    arguments, after = cached_call(sequences, None)
    after[0][1] = arguments["k_cache"][1]
    results = warpmax.attention_cached(**arguments | {"max_seqlen_q": 2}, return_lse=True)
    fitting, refused = by_sequence(sequences, *results)
    assert_accurate(sequences[:1], [fitting])
    assert refused[0][:2].isnan().all()
    assert_same_bits(arguments["k_cache"], after[0])


@pytest.mark.parametrize("page_size", [None, 16])
def test_a_sequence_may_fill_its_last_slot(device, page_size):
    sequences = make_sequences(device, torch.bfloat16, [3], [64])
    arguments, _ = cached_call(sequences, page_size, spare=0)
    if page_size is not None:
        arguments["page_table"] = arguments["page_table"][:, :4]
    results = warpmax.attention_cached(**arguments, return_lse=True)
    assert_accurate(sequences, by_sequence(sequences, *results))


@both_kinds_of_kernel
@pytest.mark.parametrize(
    ("batch", "queries", "slots", "heads"), [(0, 1, 8, 2), (2, 0, 8, 2), (2, 1, 0, 2), (2, 1, 8, 0)]
)
def test_empty_sizes(device, dtype, batch, queries, slots, heads):
    q = torch.ones(batch, queries, heads, 8, dtype=dtype, device=device)
    cache = q.new_ones(batch, slots, heads, 8)
    lengths = torch.zeros(batch, dtype=torch.int32, device=device)
    assert torch.equal(warpmax.attention_cached(q, cache, cache, lengths), torch.zeros_like(q))
