"""The kernels and merges of a split sequence, with the ranks run in turn on one device."""

import pytest
import torch
from attention_accuracy import assert_attention
from attention_gradient_accuracy import assert_gradients
from split_sequences import Case, random_case
from torch.testing import assert_close

from benchmarks.attention.ranks_in_turn import RanksInTurn
from warpmax._attention import packing


def in_turn(case):
    """What `case.whole()` gives, put together from the ranks' results."""
    ranks = range(case.ranks)
    parts = [[case.part(name, case.tensors[name], rank) for name in "qkv"] for rank in ranks]
    ragged = {}
    if case.packing:
        offsets, used = case.packing["cu_seqlens"], case.packing.get("seqused")
        longest = case.packing.get("max_seqlen", len(case.tensors["q"]))
        ragged = packing(parts[0][0], offsets, offsets, longest, longest, used, used)
    work = RanksInTurn(
        parts, case.layout, case.options | {"sink": case.tensors.get("sink")}, ragged
    )
    sums, found = work.zero_sums(), []
    for rank in ranks:
        results = work.forward(rank)
        grads = dict(zip(("grad_out", "grad_lse"), case.grads_of(rank), strict=True))
        found.append(results | work.backward(rank, results | grads, sums))
    order = torch.cat([case.held(rank) for rank in ranks]).argsort().to(parts[0][0].device)

    def whole(tensors, dim=-3):
        return torch.cat(tensors, dim).index_select(dim, order)

    got = {"out": whole([f["out"] for f in found]), "lse": whole([f["lse"] for f in found], -1)}
    got["q"] = whole([f["grad_q"] for f in found])
    for i, name in enumerate("kv"):
        got[name] = whole([pair[i] for pair in sums]).to(got["q"].dtype)
    if "sink" in case.tensors:
        got["sink"] = whole([f["sink_rows"] for f in found], -1).movedim(-2, 0).flatten(1).sum(1)
    return got


def dense_case(device, dtype, layout, ranks, tokens, size=64, **options):
    q, k, v, grad = (torch.randn(2, tokens, h, size, device=device).to(dtype) for h in (4, 2, 2, 4))
    grad_lse = torch.randn(2, 4, tokens, device=device).to(torch.promote_types(dtype, torch.float))
    return Case(layout, ranks, {"q": q, "k": k, "v": v}, options, {}, (grad, grad_lse))


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_random_cases_equal_one_call(device, ranks):
    for seed in range(100 * ranks, 100 * ranks + 480 // ranks):
        case = random_case(seed, ranks, device)
        assert_close(
            in_turn(case), case.whole(), rtol=1e-10, atol=1e-10, msg=f"{seed}: {{}}".format
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_random_cases_in_half_precision(backend, dtype):
    """Packed pieces too, on the tuned kernels."""
    for seed in range(40):
        case = random_case(seed, 3, backend, dtype)
        got, want = in_turn(case), case.whole()
        for name, tensor in want.items():
            largest = max(tensor.nan_to_num(0, 0, 0).abs().max().item(), 1)
            tolerance = 4 * torch.finfo(dtype).eps * largest
            assert_close(got[name], tensor, rtol=0, atol=tolerance, msg=f"{seed}: {{}}".format)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("layout", "ranks", "options"),
    [
        ("zigzag", 8, {"causal": True}),
        ("contiguous", 4, {"softcap": 3.0}),
        ("zigzag", 2, {"window": (130, 70), "alibi_slopes": [0.8, 0.2, 0.01, 0.0]}),
        ("contiguous", 2, {"alibi_slopes": [0.8, 0.2, 0.01, 0.0]}),
    ],
)
def test_accuracy_bounds_hold(backend, dtype, layout, ranks, options):
    if "alibi_slopes" in options:
        options = options | {"alibi_slopes": torch.tensor(options["alibi_slopes"], device=backend)}
    case = dense_case(backend, dtype, layout, ranks, 400, **options)
    got = in_turn(case)
    assert_attention((got["out"], got["lse"], None), **case.tensors, **options)
    assert_gradients([got], case.grads, **case.tensors, **options)


def test_huge_equal_scores_are_weighted_by_their_number(device):
    """Each chunk's rounded lse is just that score, however many keys the chunk shows."""
    case = dense_case(device, torch.float32, "zigzag", 2, 16, size=1, causal=True)
    case.tensors["q"].fill_(2.0**50)
    case.tensors["k"].fill_(2.0**50)
    got, want = in_turn(case), case.whole()
    means = case.tensors["v"].cumsum(1) / torch.arange(1, 17, device=device)[:, None, None]
    assert_close(got["out"], means.repeat_interleave(2, 2))
    assert_close(got["v"], want["v"])


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
@pytest.mark.parametrize("alibi", [False, True])
def test_dropout_is_independent_everywhere_and_backward_uses_the_same_mask(device, layout, alibi):
    options = {"alibi_slopes": torch.zeros(4, device=device)} if alibi else {}
    case = dense_case(device, torch.float64, layout, 4, 256, size=256, dropout_p=0.5, **options)
    case.tensors["q"].zero_()
    case.tensors["v"].copy_(torch.eye(256)[:, None])  # so that out holds the probabilities
    got = in_turn(case)
    probs = got["out"]
    kept = probs != 0
    assert_close(probs, kept.double() * 2 / 256)
    blocks = (2.0 * kept - 1).view(2, 8, 32, 4, 8, 32).permute(0, 3, 1, 4, 2, 5).reshape(-1, 1024)
    assert abs(blocks.mean()) < 0.01
    assert (blocks @ blocks.T / 1024).triu(1).abs().max() < 0.2
    grad_v = torch.einsum("bqhk,bqhd->bkhd", probs, case.grads[0])
    assert_close(got["v"], grad_v.unflatten(2, (2, 2)).sum(3))


@pytest.mark.parametrize(
    ("layout", "options", "calls"),
    [
        ("zigzag", {"causal": True}, 8 * 8),
        ("contiguous", {"causal": True}, 8 * 9 // 2),
        ("contiguous", {"causal": True, "window": (3, None)}, 8 + 7),
    ],
)
def test_hidden_chunks_are_skipped(attention_calls, layout, options, calls):
    in_turn(dense_case("cpu", torch.float32, layout, 8, 64, **options))
    assert len(attention_calls) == calls
