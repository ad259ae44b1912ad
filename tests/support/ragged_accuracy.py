"""Holds a ragged batch against each sequence run alone in float64."""

import itertools

import torch
from accuracy import SEED
from attention_accuracy import assert_attention, dropout_factor, make_qkv
from attention_gradient_accuracy import assert_gradients, gradients, order_left_to_the_call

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


def check_varlen_gradients(device, dtype, lengths_q, lengths_k, heads=(4, 2), size=64, **options):
    starts = offsets_of(lengths_q), offsets_of(lengths_k)
    q, k, v = (t[0] for t in make_qkv(device, dtype, 1, starts[0][-1], starts[1][-1], *heads, size))
    grad = torch.randn_like(q)
    packing = *(torch.tensor(s, device=device) for s in starts), max(lengths_q), max(lengths_k)

    def ours(q, k, v, deterministic):
        return [warpmax.attention_varlen(q, k, v, *packing, deterministic=deterministic, **options)]

    with order_left_to_the_call():
        all_got = [gradients(ours, [grad], q=q, k=k, v=v, deterministic=m) for m in (False, True)]
    for rows, keys in zip(*map(itertools.pairwise, starts), strict=True):
        i, j = slice(*rows), slice(*keys)
        own = [{name: got[name][None, i if name == "q" else j] for name in got} for got in all_got]
        assert_gradients(own, [grad[None, i]], q[None, i], k[None, j], v[None, j], **options)
