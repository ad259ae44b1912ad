"""`ranges` and `hide_blocks`, against the reference."""

import random

import pytest
import torch
from accuracy import ALL_TYPES, random_mask
from attention_accuracy import assert_attention, check_attention, make_qkv
from attention_cases import every_option
from attention_gradient_accuracy import (
    assert_gradients,
    check_gradients,
    gradients,
    order_left_to_the_call,
)
from random_cases import random_ranges

import warpmax
from warpmax import _reference
from warpmax._derivatives import tiles

BF16 = torch.bfloat16


def ranges_for(device, rows, keys, seed=0, **choices):
    return random_ranges(random.Random(seed), rows, keys, **choices).to(device)


def blocks_for(device, planes, queries, keys, size=(64, 128)):
    shape = *planes, -(-queries // size[0]), -(-keys // size[1])
    return {"hide_blocks": random_mask(*shape, device=device), "block_size": size}


def check_both_passes(qkv, **options):
    check_attention(*qkv, **options)
    check_gradients(*qkv, **options)


def test_the_reference_reads_both_as_they_are_defined():
    ranges = torch.tensor([[[3, 2], [-9, 1], [4, 99]], [[1, 3], [2, 4], [0, 0]]])
    shown = _reference.scores(torch.zeros(2, 6), ranges=ranges) == 0
    assert shown.int().tolist() == [[1, 0, 0, 0, 1, 1], [0, 1, 1, 1, 0, 0]]
    blocks = torch.tensor([[True, False], [False, False]])
    hidden = _reference.scores(torch.zeros(70, 130), hide_blocks=blocks, block_size=(64, 128)) != 0
    assert hidden[:64, :128].all()
    assert hidden.sum() == 64 * 128


# Queries, keys, heads, key heads and head size: each kernel, packed heads, and both kinds of split.
SHAPES = [
    (300, 520, 2, 2, 64),
    (200, 300, 2, 1, 128),
    (130, 270, 1, 1, 256),
    (70, 140, 1, 1, 512),
    (49, 60, 2, 2, 32),
    (2, 1500, 6, 2, 64),
    (50, 900, 6, 2, 64),
    (520, 140, 4, 1, 96),
]


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("mask", ["ranges", "blocks", "both and hide"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_kernel(backend, shape, mask, per_head):
    queries, keys, heads = shape[:3]
    planes = (1, heads) if per_head else (2, 1)
    options = {} if mask == "ranges" else blocks_for(backend, planes, queries, keys)
    if mask != "blocks":
        options["ranges"] = ranges_for(backend, (*planes, queries), keys, seed=queries + per_head)
    if mask == "both and hide":
        options["hide"] = random_mask(2, 1, queries, keys, device=backend, share=0.1)
    check_both_passes(make_qkv(backend, BF16, 2, *shape), **options)


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
def test_with_every_other_option(backend, dtype):
    options = every_option(backend, dtype, 2, 2, 150, 272) | blocks_for(backend, (2,), 150, 272)
    options["ranges"] = ranges_for(backend, (2, 1, 150), 272, runs=8)
    qkv = make_qkv(backend, dtype, 2, 150, 272, 2, 1)
    check_attention(*qkv, **options, probs=True)
    check_gradients(*qkv, **options, through_lse=True)


LAYOUTS = {
    "int64 past int32": lambda r: r.long().where(r < 200, 2**40).where(r > 0, -(2**63)),
    "the ends of int32": lambda r: r.where(r < 200, 2**31 - 1).where(r > 0, -(2**31)),
    "begins apart from ends": lambda r: r.movedim(-1, 0).contiguous().movedim(0, -1),
    "every other run": lambda r: r.repeat_interleave(2, -2)[..., ::2, :],
    "odd address": lambda r: torch.cat([r.new_zeros(1), r.flatten()])[1:].view(r.shape),
    "expanded": lambda r: r.expand(2, 2, -1, -1, -1),
    "one for all queries": lambda r: r[:, :, 70:71],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_ranges(backend, layout):
    ranges = LAYOUTS[layout](ranges_for(backend, (1, 1, 140), 200, runs=3).int())
    check_both_passes(make_qkv(backend, BF16, 2, 140, 200), ranges=ranges)


@pytest.mark.parametrize("size", [(64, 64), (192, 64), (128, 320), (2**62, 64)], ids=str)
@pytest.mark.parametrize("layout", ["whole", "transposed", "keys alone", "queries alone"])
def test_layouts_of_blocks(backend, size, layout):
    blocks = blocks_for(backend, (), 270, 330, size)["hide_blocks"]
    blocks = {
        "whole": blocks.to(torch.uint8) * 128,
        "transposed": blocks.T.contiguous().T,
        "keys alone": blocks[0],
        "queries alone": blocks[:, :1],
    }[layout]
    check_both_passes(make_qkv(backend, BF16, 1, 270, 330, 1), hide_blocks=blocks, block_size=size)


@pytest.mark.parametrize("mask", ["ranges", "blocks"])
def test_hidden_tiles_are_not_read(backend, mask):
    """A tile that was multiplied would spread its values' NaN."""
    q, k, v = make_qkv(backend, BF16, 1, 260, 1024, 1)
    if mask == "ranges":
        options = {"ranges": torch.tensor([[[[[0, 256], [768, 1024]]]]], device=backend)}
    else:
        hidden = torch.tensor([False, True, True, False], device=backend)
        options = {"hide_blocks": hidden, "block_size": (64, 256)}

    def results():
        out = warpmax.attention(q, k, v, **options)
        grads = gradients(lambda **t: [warpmax.attention(**t, **options)], [out], q=q, k=k, v=v)
        return out, grads

    want = results()
    k[:, 256:768] = v[:, 256:768] = torch.nan
    torch.testing.assert_close(results(), want, rtol=0, atol=0)


@pytest.mark.parametrize(("queries", "keys"), [(0, 70), (70, 0)])
def test_no_scores(backend, queries, keys):
    ranges = torch.ones(1, 1, queries, 1, 2, dtype=torch.int64, device=backend)
    qkv = make_qkv(backend, BF16, 1, queries, keys)
    check_both_passes(qkv, ranges=ranges, **blocks_for(backend, (), queries, keys))


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("queries", [2, 130])
def test_runs_that_lie_far_apart(backend, queries, padded):
    """More tiles lie between them than a row of the GPU's summary has cells."""
    keys = 270_001
    q, k, v = make_qkv(backend, BF16, 1, queries, keys, 1, size=16)
    ends = keys - 3 * torch.arange(queries, device=backend).flip(0)
    first, middle = (ends.new_tensor(run).expand(queries, 2) for run in ([3, 7], [99_000, 99_700]))
    ranges = torch.stack([first, torch.stack([ends - 600, ends], 1), middle], 1)[None, None]
    hide = torch.arange(keys, device=backend) % 1000 < 200 if padded else None
    seen = torch.cat([torch.arange(*run) for run in ((0, 9), (98_999, 99_701), (keys - 999, keys))])
    seen = seen.to(backend)
    unseen = ((seen < ranges[..., :1]) | (seen >= ranges[..., 1:])).all(-2)
    unseen = unseen | hide[seen] if padded else unseen

    def both_passes(q, k, v, **options):
        def attend(**tokens):
            return [warpmax.attention(**tokens, **options)]

        with order_left_to_the_call():
            return attend(q=q, k=k, v=v)[0], gradients(attend, [q], q=q, k=k, v=v)

    want_out, want = both_passes(q.double(), k[:, seen].double(), v[:, seen].double(), hide=unseen)
    for deterministic in (False, True):
        out, got = both_passes(q, k, v, ranges=ranges, hide=hide, deterministic=deterministic)
        pairs = [
            (out, want_out),
            (got["q"], want["q"]),
            *((got[n][:, seen], want[n]) for n in "kv"),
        ]
        for ours, exact in pairs:
            assert (ours - exact).abs().max() <= 2 * torch.finfo(BF16).eps * exact.abs().max()
        assert not any(got[name].index_fill(1, seen, 0).any() for name in "kv")


@pytest.mark.cuda
def test_a_million_tokens_of_documents_take_memory_in_proportion():
    extra = []
    for tokens in (2**18, 2**20):
        q = torch.randn(1, tokens, 1, 32, device="cuda", dtype=BF16)
        ids = torch.arange(tokens, device="cuda") // 4001
        options = {"ranges": warpmax.masks.documents(ids[None]), "causal": True}
        leaves = [q.clone().requires_grad_() for _ in range(3)]
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = warpmax.attention(*leaves, **options, deterministic=True)
        got = out, *torch.autograd.grad(out, leaves, q)
        extra.append((torch.cuda.max_memory_allocated() - before) / tokens)
        for document in (0, 37, int(ids[-1])):
            own = [q[:, ids == document].double().requires_grad_() for _ in range(3)]
            alone = _reference.attention(*own, causal=True)[0]
            want = alone, *torch.autograd.grad(alone, own, own[0])
            for ours, exact in zip(got, want, strict=True):
                error = (ours[:, ids == document] - exact).norm()
                assert error <= 4 * torch.finfo(BF16).eps * exact.norm()
        del out, got, own, alone, want, ours, exact
    assert extra[1] <= 1.05 * extra[0]


@pytest.mark.parametrize("longest", [(200, 300), (40, 60), (2, 1100)], ids=str)
@pytest.mark.parametrize("heads", [1, 4])
def test_a_ragged_batch_counts_from_each_sequence(backend, longest, heads):
    lengths = [[most, 0, most // 2, 1, most - 1] for most in longest]
    offsets = [torch.tensor([0, *side], device=backend).cumsum(0) for side in lengths]
    q, k, v = (t[0] for t in make_qkv(backend, BF16, 1, *map(sum, lengths), 4, 2))
    ranges = ranges_for(backend, (heads, len(q)), longest[1], runs=3)

    def ours(**arguments):
        packing = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), offsets, strict=True))
        packing |= dict(zip(("max_seqlen_q", "max_seqlen_k"), longest, strict=True))
        return [warpmax.attention_varlen(**arguments, **packing, ranges=ranges)]

    out = ours(q=q, k=k, v=v)[0]
    with order_left_to_the_call():
        all_got = [gradients(ours, [q], q=q, k=k, v=v, deterministic=m) for m in (False, True)]
    for b in range(5):
        i, j = (slice(*side[b : b + 2].tolist()) for side in offsets)
        qkv, own = (q[None, i], k[None, j], v[None, j]), ranges[None, :, i]
        assert_attention((out[None, i], None, None), *qkv, ranges=own)
        parts = [{name: t[None, i if name == "q" else j] for name, t in g.items()} for g in all_got]
        assert_gradients(parts, [q[None, i]], *qkv, ranges=own)


@pytest.mark.parametrize("ragged", [False, True])
def test_higher_derivatives(device, monkeypatch, ragged):
    monkeypatch.setattr(tiles, "MOST_SCORES", 5000)  # so that tiles start inside blocks
    q, k, v = make_qkv(device, torch.float64, 2, 90, 140, size=4)
    options = {"ranges": ranges_for(device, (2, 2, 90), 140, runs=2), "window": (70, None)}
    if not ragged:
        options |= blocks_for(device, (2, 1), 90, 140, (64, 64))

    def ours(q):
        if not ragged:
            return warpmax.attention(q, k, v, **options)
        offsets = (torch.arange(3, device=device) * n for n in (90, 140))
        packed = options | {"ranges": options["ranges"].transpose(0, 1).flatten(1, 2)}
        tokens = (t.flatten(0, 1) for t in (q, k, v))
        return warpmax.attention_varlen(*tokens, *offsets, 90, 140, **packed).view(q.shape)

    def derivatives(attend):
        gradient = torch.func.grad(lambda q: attend(q).square().sum())
        return [torch.func.jvp(f, (q.clone(),), (q.flip(1),))[1] for f in (attend, gradient)]

    want = derivatives(lambda q: _reference.attention(q, k, v, **options)[0])
    torch.testing.assert_close(derivatives(ours), want)


@pytest.mark.parametrize("batch", [1, 2])
def test_vmap(device, batch):
    samples = torch.randn(3, 2, 70, 2, 8, device=device)
    ranges = ranges_for(device, (3, batch, 1, 70), 70)
    blocks = blocks_for(device, (batch, 1), 70, 70, (64, 64))

    def attend(q, ranges):
        return warpmax.attention(q, q, q, ranges=ranges, **blocks)

    want = torch.stack(list(map(attend, samples, ranges)))
    assert torch.equal(torch.vmap(attend)(samples, ranges), want)
    want = torch.stack([attend(q, ranges[0]) for q in samples])
    torch.testing.assert_close(torch.vmap(attend, (0, None))(samples, ranges[0]), want)


def test_one_compiled_graph_serves_every_length(device):
    def attend(q, ids, blocks):
        ranges = warpmax.masks.documents(ids)
        return warpmax.attention(q, q, q, ranges=ranges, hide_blocks=blocks, block_size=(64, 64))

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((150, "default"), (270, "fail_on_recompile")):
        q = torch.randn(2, tokens, 7, 16, device=device, requires_grad=True)
        ids = torch.arange(2 * tokens, device=device).view(2, -1).clone() // 100
        blocks = blocks_for(device, (), tokens, tokens, (64, 64))["hide_blocks"]
        with torch.compiler.set_stance(stance):
            outs = [function(q, ids, blocks) for function in (compiled, attend)]
        assert torch.equal(*outs)
        torch.testing.assert_close(*(torch.autograd.grad(out, q, q) for out in outs))


@pytest.mark.cuda
def test_a_cuda_graph_follows_new_ranges():
    q, k, v = (t.clone().requires_grad_() for t in make_qkv("cuda", BF16, 1, 300, 700))
    ranges = ranges_for("cuda", (1, 1, 300), 700, runs=2).long()

    def step():
        out = warpmax.attention(q, k, v, ranges=ranges, deterministic=True)
        return out.detach(), *torch.autograd.grad(out, (q, k, v), out)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = step()
    ranges.copy_(ranges_for("cuda", (1, 1, 300), 700, seed=1, runs=2))
    graph.replay()
    torch.testing.assert_close(got, step(), rtol=0, atol=0)


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


BLOCKS = {"hide_blocks": torch.zeros(2, 3, dtype=torch.bool), "block_size": (64, 64)}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ranges": [[0, 1]]}, TypeError, "ranges got list"),
        ({"ranges": torch.zeros(1, 1, 70, 1, 2)}, TypeError, "ranges got torch.float32"),
        ({"ranges": integers(70, 1, 2)}, ValueError, r"ranges got shape .*\[B, H, Sq, n, 2\]"),
        ({"ranges": integers(1, 1, 69, 1, 2)}, ValueError, "ranges got shape"),
        ({"ranges": integers(1, 1, 70, 1, 3)}, ValueError, "ranges got shape"),
        ({"ranges": integers(1, 1, 70, 0, 2)}, ValueError, "ranges got 0 runs"),
        ({"ranges": integers(1, 1, 70, 9, 2)}, ValueError, "ranges got 9 runs"),
        (BLOCKS | {"hide_blocks": integers(2, 3)}, TypeError, "hide_blocks got torch.int32"),
        (BLOCKS | {"block_size": (64, 128)}, ValueError, r"hide_blocks got shape .*2, 2\]"),
        (BLOCKS | {"block_size": None}, ValueError, "hide_blocks got no block_size"),
        (BLOCKS | {"hide_blocks": None}, ValueError, "block_size is given without"),
        (BLOCKS | {"block_size": 64}, TypeError, "block_size got 64"),
        (BLOCKS | {"block_size": (64, 64.0)}, TypeError, "block_size got float"),
        (BLOCKS | {"block_size": (64, 96)}, ValueError, "block_size got the side 96"),
        (BLOCKS | {"block_size": (0, 64)}, ValueError, "block_size got the side 0"),
    ],
)
def test_bad_masks_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        warpmax.attention(*make_qkv("cpu", BF16, 2, 70, 130), **options)


def test_a_ragged_batch_refuses_dense_ranges():
    q, offsets = torch.zeros(5, 2, 8), torch.tensor([0, 5])
    with pytest.raises(ValueError, match=r"it takes \[H, total_q, n, 2\]"):
        warpmax.attention_varlen(q, q, q, offsets, offsets, 5, 5, ranges=integers(1, 1, 5, 1, 2))
