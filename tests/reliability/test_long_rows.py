"""One key far above many others: the small weights must not vanish from any running sum."""

import pytest
import torch
from accuracy import check_softmax

import warpmax
from warpmax import _reference


def peaked(keys, place, gap, device):
    scores = torch.zeros(keys, device=device)
    scores[place] = gap
    return scores


each_peak = pytest.mark.parametrize(
    ("place", "gap"), [(0, 16.0), (-1, 16.0), (0, 20.8), (-1, 20.8)]
)


@each_peak
@pytest.mark.parametrize("keys", [16_384, 2**20])
def test_softmax(device, keys, place, gap):
    x = peaked(keys, place, gap, device)
    check_softmax(x, grad=torch.rand_like(x))


def assert_attention_to_fp32(scores):
    keys = len(scores)
    q = scores.new_ones(1, 1, 1, 1)
    inputs = q, scores.view(1, keys, 1, 1), torch.rand(1, keys, 1, 4, device=q.device) + 1
    inputs[2][0, scores.argmax()] = -1

    def results(attend, dtype):
        leaves = [t.detach().to(dtype).requires_grad_() for t in inputs]
        out, lse, *_ = attend(*leaves)
        return out, lse, torch.autograd.grad(lse, leaves[0])[0]

    got = results(lambda *qkv: warpmax.attention(*qkv, return_lse=True), torch.float32)
    want = results(_reference.attention, torch.float64)
    # What fp32 itself costs, by the documented rule.
    tolerance = 2**-21 * max(scores.abs().max().item(), 4)
    torch.testing.assert_close([t.double() for t in got], list(want), rtol=tolerance, atol=0)


@each_peak
@pytest.mark.parametrize("keys", [4096, 2**20])
def test_attention(device, keys, place, gap):
    assert_attention_to_fp32(peaked(keys, place, gap, device))


@pytest.mark.parametrize("slope", [1, -1])
def test_a_maximum_that_rises_in_every_tile(device, slope):
    scores = torch.linspace(0, 2, 2**20, device=device) * slope
    assert_attention_to_fp32(scores)
    check_softmax(scores)


@pytest.mark.parametrize("place", [0, -1])
def test_half_precision_lse(backend, place):
    """Enough queries that a GPU does not split the keys among blocks."""
    keys, heads = 2**17, 300 if backend == "cuda" else 1
    scores = peaked(keys, place, 17.0, backend)
    k = torch.nn.functional.pad(scores.half().view(1, keys, 1, 1), (0, 7)).expand(-1, -1, heads, -1)
    _, lse = warpmax.attention(k.new_ones(1, 1, heads, 8), k, k, scale=1.0, return_lse=True)
    assert (lse - scores.double().logsumexp(0)).abs().max() < 2**-13


def test_the_gradient_of_a_bias_that_many_queries_share():
    queries = 2**20
    bias = torch.tensor([0.3, -0.2], requires_grad=True)
    v = torch.tensor([1.0, 0.0]).view(1, 2, 1, 1)
    warpmax.attention(torch.zeros(1, queries, 1, 1), v, v, bias=bias).sum().backward()
    want = queries * bias.double().softmax(0).prod()
    assert abs(bias.grad[0] / want - 1) < 1e-4
