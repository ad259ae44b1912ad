"""Caches for tests, in which all that a call must not read is NaN or out of range."""

import itertools
from typing import NamedTuple

import torch
from attention_accuracy import assert_attention
from torch import Tensor

import warpmax

WILD_PAGES = torch.tensor([-1, 2**31 - 1, -(2**31), 10**6], dtype=torch.int32)


class Sequence(NamedTuple):
    """`[tokens, heads, size]` each. The queries are the last tokens'."""

    q: Tensor
    k: Tensor
    v: Tensor

    def up_to(self, end, queries):
        """Its first `end` tokens, of which the last have queries."""
        last = len(self.q) - (len(self.k) - end)
        return Sequence(self.q[last - queries : last], self.k[:end], self.v[:end])


def make_sequences(device, dtype, queries, keys, heads=4, key_heads=2, size=64, value_size=None):
    def tokens(*shape):
        return torch.randn(shape, device=device).to(dtype)

    return [
        Sequence(
            tokens(rows, heads, size),
            tokens(length, key_heads, size),
            tokens(length, key_heads, value_size or size),
        )
        for rows, length in zip(queries, keys, strict=True)
    ]


def offsets_of(tensors):
    offsets = [0, *itertools.accumulate(map(len, tensors))]
    return torch.tensor(offsets, dtype=torch.int32, device=tensors[0].device)


def cached_call(sequences, page_size=16, appends=True, ragged=True, left=None, spare=3):
    """The arguments of `attention_cached`, and what both caches are to hold after it.

    A `page_size` of None makes a flat cache. Keys that a window of `left` has passed are gone.
    """
    device = sequences[0].q.device
    slots = max(len(s.k) for s in sequences) + spare
    width = 1 if page_size is None else slots // page_size + 1
    shape = (len(sequences), slots) if page_size is None else (len(sequences) * width, page_size)
    pages = torch.arange(shape[0]) if page_size is None else torch.randperm(shape[0])
    pages = pages.view(len(sequences), width)
    table = WILD_PAGES[torch.randint(len(WILD_PAGES), pages.shape)]
    before = [t.new_full((*shape, *t.shape[1:]), torch.nan) for t in sequences[0][1:]]
    after = [cache.clone() for cache in before]
    lengths = [len(s.k) - len(s.q) * appends for s in sequences]
    for index, (q, *tokens) in enumerate(sequences):
        end = len(tokens[0])
        first = 0 if left is None else max(end - len(q) - left, 0)
        entries, places = (
            torch.arange(first, end) // shape[1],
            torch.arange(first, end) % shape[1],
        )
        table[index, entries] = pages[index, entries].int()
        where = pages[index, entries].to(device), places.to(device)
        old = max(lengths[index] - first, 0)
        for cache, later, values in zip(before, after, tokens, strict=True):
            later[where] = values[first:]
            cache[where[0][:old], where[1][:old]] = values[first : first + old]

    join = torch.cat if ragged else torch.stack
    arguments = {"q": join([s.q for s in sequences]), "k_cache": before[0], "v_cache": before[1]}
    arguments["lengths"] = torch.tensor(lengths, dtype=torch.int32, device=device)
    if page_size is not None:
        arguments["page_table"] = table.to(device)
    if appends:
        arguments["k"] = join([s.k[len(s.k) - len(s.q) :] for s in sequences])
        arguments["v"] = join([s.v[len(s.v) - len(s.q) :] for s in sequences])
    if ragged:
        arguments["cu_seqlens_q"] = offsets_of([s.q for s in sequences])
        arguments["max_seqlen_q"] = max(len(s.q) for s in sequences)
    return arguments, after


def by_sequence(sequences, out, lse):
    """A pair of `[queries, heads, size]` and `[heads, queries]` for each."""
    if out.dim() == 4:
        return list(zip(out, lse, strict=True))
    queries = [len(s.q) for s in sequences]
    return list(zip(out.split(queries), lse.split(queries, 1), strict=True))


def own_options(options, index):
    slopes = options.get("alibi_slopes")
    return (
        options
        if slopes is None or slopes.dim() == 1
        else options | {"alibi_slopes": slopes[index]}
    )


def assert_same_bits(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    words = {2: torch.int16, 4: torch.int32, 8: torch.int64}[got.element_size()]
    differs = got.view(words) != want.view(words)
    assert not differs.any(), (
        f"{differs.sum()} differ, the first at {differs.nonzero()[0].tolist()}"
    )


def run_cached(sequences, layout, **options):
    """Each sequence's results. The caches must get the new keys and nothing else."""
    left = options.get("window", (None, None))[0]
    arguments, after = cached_call(sequences, left=left, **layout)
    lengths = arguments["lengths"].clone()
    results = warpmax.attention_cached(**arguments, **options, return_lse=True)
    assert_same_bits(arguments["k_cache"], after[0])
    assert_same_bits(arguments["v_cache"], after[1])
    assert torch.equal(arguments["lengths"], lengths)
    return by_sequence(sequences, *results)


def assert_accurate(sequences, results, causal=True, batch_invariant=False, **options):
    for index, (sequence, (out, lse)) in enumerate(zip(sequences, results, strict=True)):
        tokens = (tensor[None] for tensor in sequence)
        own = own_options(options, index)
        assert_attention((out[None], lse[None], None), *tokens, causal=causal, **own)


def check_cached(sequences, layout=None, **options):
    results = run_cached(sequences, layout or {}, **options)
    assert_accurate(sequences, results, **options)
    return results


def run_alone(sequences, **options):
    """Each in a call of `attention` of its own."""
    calls = (
        warpmax.attention(*(t[None] for t in sequence), **own_options(options, i), return_lse=True)
        for i, sequence in enumerate(sequences)
    )
    return [(out[0], lse[0]) for out, lse in calls]


def run_packed(sequences, **options):
    q, k, v = zip(*sequences, strict=True)
    packing = offsets_of(q), offsets_of(k), max(map(len, q)), max(map(len, k))
    tokens = (torch.cat(tensors) for tensors in (q, k, v))
    results = warpmax.attention_varlen(*tokens, *packing, **options, return_lse=True)
    return by_sequence(sequences, *results)


def assert_same_rows(whole, whole_results, parts, part_results):
    """Each of `parts` is some sequence of `whole` up to a token."""
    for sequence, (out, lse), part, got in zip(
        whole, whole_results, parts, part_results, strict=True
    ):
        end = len(sequence.q) - (len(sequence.k) - len(part.k))
        assert_same_bits(got[0], out[end - len(part.q) : end])
        assert_same_bits(got[1], lse[:, end - len(part.q) : end])
