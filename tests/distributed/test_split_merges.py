"""The merge of a split sequence's pieces, which takes several of them in one pass."""

import pytest
import torch
from cache_cases import assert_same_bits
from merge_calls import merged, merged_plainly
from torch.testing import assert_close

from benchmarks.attention.ranks_in_turn import RanksInTurn
from benchmarks.attention.split_sequence import peak_bytes
from warpmax._ops.attention import MERGE

TOKENS = 50


def pieces(count, device, dtype=torch.float32, size=8, batch=(2,)):
    outs = torch.randn(count, *batch, TOKENS, 3, size, device=device).to(dtype)
    lses = 5 * torch.randn(count, *batch, 3, TOKENS, device=device)
    lses = lses.to(torch.promote_types(dtype, torch.float32))
    return outs, lses, torch.zeros_like(lses)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("size", "batch"), [(1, (2,)), (35, ()), (64, ()), (512, (2,))])
@pytest.mark.parametrize("count", [1, 4, 5, 8, 13])
def test_pieces_of_any_runs_are_rounded_once(device, dtype, size, batch, count):
    outs, lses, residuals = pieces(count, device, dtype, size, batch)
    runs = torch.randint(TOKENS + 1, (count, 2)).sort().values.tolist()
    got = merged(outs, lses, residuals, runs)
    out, lse = merged_plainly(outs, lses, runs)
    noise = 32 * torch.finfo(lses.dtype).eps
    assert got["out"].dtype == dtype
    assert_close(got["out"].double(), out, rtol=torch.finfo(dtype).eps / 2, atol=noise)
    assert_close(got["lse"].double() + got["lse_residual"], lse, rtol=0, atol=1e-12)


def test_a_residual_of_any_size_counts_beside_a_huge_lse(device):
    outs, lses, _ = pieces(6, device)
    residuals, runs = lses - 30_000, [(0, TOKENS)] * 6
    got = merged(outs, torch.full_like(lses, 2.0**40), residuals, runs)
    assert_close(got["out"].double(), merged_plainly(outs, residuals, runs)[0], rtol=0, atol=0.01)


@pytest.mark.parametrize("where", [0, 5])
def test_nan_stays_in_its_row(device, where):
    outs, lses, residuals = pieces(6, device)
    lses[where, 1, 2, 7] = torch.nan
    got = merged(outs, lses, residuals, [(0, TOKENS)] * 6)
    assert got["lse"].isnan().nonzero().tolist() == [[1, 2, 7]]
    assert torch.equal(got["out"].isnan().all(-1), got["lse"].isnan().mT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"starts": [1]}, "lies outside"),
        ({"starts": [-1]}, "lies outside"),
        ({"starts": [0, 0]}, "same number"),
        ({"lses": [torch.zeros(2, 3, 49)]}, "lse got shape"),
        ({"outs": [torch.zeros(2, TOKENS, 3, 8).half()]}, "out got torch.float16"),
        ({"earlier": [torch.zeros(1)]}, "3 results"),
    ],
)
def test_pieces_that_do_not_fit_are_refused(change, message):
    (out,), lses, residuals = map(list, pieces(1, "cpu"))
    fitting = {"q": out, "v": out, "outs": [out], "lses": lses, "residuals": residuals}
    with pytest.raises((ValueError, TypeError), match=message):
        MERGE.dispatch(fitting | {"starts": [0], "earlier": []} | change)


def split_sequence(ranks):
    parts = torch.randn(ranks, 3, 1, 512, 4, 64, device="cuda", dtype=torch.bfloat16)
    return RanksInTurn(parts, "zigzag", {"causal": True}, {})


@pytest.mark.cuda
def test_memory_does_not_grow_with_the_ranks():
    few, many = split_sequence(9), split_sequence(32)
    assert peak_bytes(lambda: many.forward(31)) == peak_bytes(lambda: few.forward(8))


@pytest.mark.cuda
def test_a_cuda_graph_holds_the_merges():
    turns = split_sequence(6)
    turns.forward(2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = turns.forward(2)
    turns.parts.normal_()
    graph.replay()
    for name, want in turns.forward(2).items():
        assert_same_bits(got[name], want)
