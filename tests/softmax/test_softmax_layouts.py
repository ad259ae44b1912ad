"""Very short rows, and rows along other dimensions, which a GPU stages in shared memory."""

import functools
import math

import pytest
import torch
from accuracy import ALL_TYPES, HALF_TYPES, assert_probabilities, check_softmax, randn, random_mask
from dim_accuracy import check_log_softmax, check_softmax_along

import warpmax
from warpmax._ops.softmax import SOFTMAX

# Planes, keys and columns: whole planes in a tile, part of one, a cluster, and a stream.
LAYOUTS = [
    *((700, 2, 3), (37, 21, 49), (3, 5, 1024), (2, 32, 1001), (2, 17, 264), (1, 3, 2)),
    *((9, 33, 5), (5, 100, 49), (2, 64, 520), (2, 150, 333), (3, 1000, 2), (2, 2048, 72)),
    *((1, 5001, 67), (2, 20001, 40), (1, 300001, 2)),
]


def offset_by(tensor, elements):
    return tensor.new_zeros(tensor.numel() + elements)[elements:].view_as(tensor).copy_(tensor)


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
@pytest.mark.parametrize("keys", range(1, 34))
def test_short_rows(device, dtype, keys):
    x = randn(3, 131, keys, device=device, dtype=dtype)
    x[0, ::2, ::3] = -math.inf
    check_softmax(x, scale=0.7)
    check_softmax(offset_by(x, 3), grad=offset_by(torch.randn_like(x), 1))
    check_log_softmax(x, scale=0.7)
    if dtype in HALF_TYPES:
        check_softmax(x, dtype=torch.float32)
        check_log_softmax(x, dtype=torch.float32)


@pytest.mark.parametrize("keys", [2, 7, 16])
def test_several_short_rows_for_each_thread(device, keys):
    x = randn(2**19 + 5, keys, device=device, dtype=torch.bfloat16)
    y = check_softmax(x)
    assert torch.equal(warpmax.softmax_(x), y)


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
@pytest.mark.parametrize("shape", LAYOUTS, ids=str)
def test_columns(device, dtype, shape):
    x = randn(*shape, device=device, dtype=dtype)
    x[0, ::3, ::2] = -math.inf
    check_softmax_along(x, 1, scale=0.7)
    check_softmax_along(offset_by(x, 3), 1, grad=offset_by(torch.randn_like(x), 1))
    check_log_softmax(x, 1)
    hide = random_mask(*shape[1:], device=device)
    bias = randn(shape[0], shape[1], 1, device=device, dtype=dtype)
    check_softmax_along(x, 1, scale=-0.5, hide=hide, bias=bias)
    check_log_softmax(x, 1, hide=hide, bias=bias.float(), softcap=4.0)
    if dtype in HALF_TYPES:
        check_softmax_along(x, 1, dtype=torch.float32)


@pytest.mark.parametrize("dim", range(5))
def test_columns_among_five_dimensions(device, dim):
    x = randn(4, 3, 5, 2, 7, device=device, dtype=torch.float16)
    check_softmax_along(x, dim)
    check_softmax_along(x, dim, hide=random_mask(4, 1, 5, 1, 7, device=device))
    check_softmax_along(x.transpose(0, 3), dim, grad=x[:1, :, :, :1].expand_as(x).transpose(0, 3))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("shape", [(9, 5, 1), (2, 5, 9), (2, 3000, 70)], ids=str)
def test_a_broken_score_spoils_the_visible_keys_of_its_own_row(device, value, shape):
    x = torch.randn(shape, device=device)
    x[1, 3, 0], x[:, 1], x[0, :, 0] = value, -math.inf, -math.inf
    assert_probabilities(warpmax.softmax(x, 1).mT, x.mT)


@pytest.mark.parametrize("options", [{}, {"right": 0}, {"softcap": 3.0}], ids=str)
@pytest.mark.parametrize("keys_at", [-1, -2, -3])
def test_the_op_lays_its_results_out_as_asked(device, keys_at, options):
    x = randn(3, 4, 5, device=device).requires_grad_()
    y, want = (SOFTMAX({"x": x, **options, **own})["y"] for own in ({"keys_at": keys_at}, {}))
    got, exact = (torch.autograd.grad(result, x, x)[0] for result in (y, want))
    torch.testing.assert_close((y, got), (want, exact))
    assert y.movedim(-1, keys_at).is_contiguous()
    assert got.stride() == y.stride() == SOFTMAX.check({"x": x, "keys_at": keys_at})["y"].stride()


@pytest.mark.parametrize("keys_at", [0, -3])
def test_the_op_refuses_a_place_that_is_no_dimension(keys_at):
    with pytest.raises(ValueError, match=f"keys_at got {keys_at}"):
        SOFTMAX({"x": torch.zeros(2, 3), "keys_at": keys_at})


@pytest.mark.parametrize("function", [warpmax.softmax, warpmax.log_softmax])
def test_another_dimension_under_transforms(device, function):
    x = randn(3, 4, 5, device=device, dtype=torch.float64).requires_grad_()
    along = functools.partial(function, dim=-2)
    assert torch.autograd.gradgradcheck(along, x, check_fwd_over_rev=True)
    torch.testing.assert_close(torch.vmap(along)(x), along(x))
    compiled = torch.compile(along, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x, x) for f in (compiled, along)))


@pytest.mark.cuda
@pytest.mark.parametrize("function", [warpmax.softmax, warpmax.log_softmax])
def test_another_dimension_takes_no_copy(function):
    x = torch.randn(4, 32, 64, 64, device="cuda", requires_grad=True)
    allocated = "allocated_bytes.all.allocated"
    before = torch.cuda.memory_stats()[allocated]
    torch.autograd.grad(function(x, 1), x, x)
    assert torch.cuda.memory_stats()[allocated] - before == 2 * x.nbytes
