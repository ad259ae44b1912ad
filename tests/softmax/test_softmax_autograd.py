"""Derivatives against finite differences, and what autograd keeps."""

import functools

import pytest
import torch
from accuracy import randn, random_mask
from torch._dynamo import compiled_autograd
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import warpmax
from warpmax import _reference

OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "scale": -0.7},
    "window": {"window": (1, 1), "scale": 0.0},
    "softcap": {"softcap": 2.0, "scale": 1.3},
    "dropout": {"dropout_p": 0.4},
    "all": {"softcap": 2.0, "dropout_p": 0.4, "causal": True, "scale": 0.6},
}


def leaf(*shape, device):
    return randn(*shape, device=device, dtype=torch.float64, spread=1.0).requires_grad_()


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(
    ("bias_shape", "with_sink"),
    [(None, False), ((2, 1, 4), False), ((3, 4), True), ((3, 1), True)],
    ids=str,
)
def test_first_and_second_derivatives(device, name, bias_shape, with_sink):
    x = leaf(2, 3, 4, device=device)
    bias = leaf(*bias_shape, device=device) if bias_shape else None
    sink = leaf(2, device=device) if with_sink else None
    hide = random_mask(2, 3, 4, device=device, share=0.2)
    hide[0, 1] = True
    inputs = x, bias, sink, leaf(2, device=device)

    def function(x, bias, sink, slopes):
        torch.manual_seed(0)
        return warpmax.softmax(
            x, bias=bias, sink=sink, hide=hide, alibi_slopes=slopes, **OPTIONS[name]
        )

    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(function, inputs, fast_mode=device == "cuda")
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("shape", [(), (4,), (3, 4), (2, 3, 1), (2, 3, 2, 3, 4)], ids=str)
def test_the_slopes_and_the_sink_at_any_rank(device, shape):
    batch, heads = (1, 1, 1, 1, *shape)[-4:-2]
    inputs = [leaf(*each, device=device) for each in (shape, (batch, heads), (heads,))]

    def function(x, slopes, sink):
        return warpmax.softmax(x, alibi_slopes=slopes, sink=sink, align="top_left")

    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("modes", ["ff", "fr", "rf", "fff", "frf", "rrf", "rfrf"])
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0}], ids=str)
def test_torch_func_nests_in_any_order(device, modes, options):
    scores, slopes = leaf(2, 3, 4, device=device).detach(), torch.rand(2, device=device).double()

    def nested(softmax):
        def total(x):
            return softmax(scores * x[0], alibi_slopes=slopes * x[1], **options).sin().sum()

        for mode in reversed(modes):
            total = {"f": torch.func.jacfwd, "r": torch.func.jacrev}[mode](total)
        return total(torch.tensor([0.7, -0.4], device=device, dtype=torch.float64))

    want = nested(lambda x, **given: _reference.scores(x, **given).softmax(-1))
    torch.testing.assert_close(nested(warpmax.softmax), want)


def test_softmax_backward_is_differentiable(device):
    y = torch.softmax(leaf(3, 5, device=device), -1).detach().requires_grad_()
    inputs = (leaf(3, 5, device=device), y)
    function = functools.partial(warpmax.softmax_backward, scale=0.7)
    assert gradcheck(function, inputs, check_forward_ad=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_gradient_penalty_in_half_precision(device, dtype, softcap):
    x, weight = (
        randn(4, 9, device=device, dtype=torch.float16, spread=1.0),
        randn(4, 9, device=device),
    )

    def penalty_gradient(x, dtype):
        y = warpmax.softmax(x.requires_grad_(), dtype=dtype, softcap=softcap, causal=True)
        (first,) = torch.autograd.grad((y * weight).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0].double()

    want = penalty_gradient(x.double(), None)
    assert (penalty_gradient(x, dtype) - want).abs().max() < 2**-7 * want.abs().max()


@pytest.mark.parametrize("learned", ["bias", "sink"])
def test_only_an_option_needs_a_gradient(device, learned):
    x = leaf(2, 3, 21, device=device)
    options = {"bias": leaf(21, device=device), "sink": leaf(2, device=device)}
    grad = torch.randn_like(x)

    def gradient(x, **others):
        torch.manual_seed(0)
        y = warpmax.softmax(x, dropout_p=0.2, **{**others, learned: options[learned]})
        return torch.autograd.grad(y, options[learned], grad)[0]

    frozen = {name: value.detach() for name, value in options.items()}
    assert torch.equal(gradient(x.detach(), **frozen), gradient(x, **options))


def saved_by(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return call(), saved


def test_saves_only_y(device):
    x = leaf(2, 8, 8, device=device)
    y, saved = saved_by(lambda: warpmax.softmax(x, hide=x > 1, bias=x * 1, causal=True))
    assert [t.data_ptr() for t in saved] == [y.data_ptr()]


@pytest.mark.parametrize("options", [{"dropout_p": 0.1}, {"softcap": 3.0}], ids=str)
def test_saves_x_and_row_statistics(device, options):
    x = leaf(2, 8, 8, device=device)
    _, saved = saved_by(lambda: warpmax.softmax(x, **options))
    assert saved[0].data_ptr() == x.data_ptr()
    assert all(t.numel() <= 2 * 16 for t in saved[1:])


def test_a_hidden_tangent_is_not_read_and_none_is_dropped(device):
    x, hide = randn(3, 4, device=device), torch.arange(4, device=device) == 1
    step = torch.randn_like(x).masked_fill(hide, torch.nan)
    want = torch.func.jvp(lambda x: x.masked_fill(hide, -torch.inf).softmax(-1), (x,), (step,))[1]
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, step)
        got = forward_ad.unpack_dual(warpmax.softmax(dual, hide=hide)).tangent
        torch.testing.assert_close(got, want)
        with pytest.raises(ValueError, match="requires a gradient"):
            warpmax.softmax_(dual)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_compiled_autograd_takes_an_eager_call(device, order, softcap):
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 4), (4,)))

    def loss():
        total = warpmax.softmax(x, bias=bias, softcap=softcap).square().sum()
        if order == 1:
            return total
        return torch.autograd.grad(total, x, create_graph=True)[0].square().sum()

    want, result = torch.autograd.grad(loss(), (x, bias)), loss()
    torch.compiler.reset()
    with compiled_autograd._enable(torch.compile(backend="aot_eager")):
        result.backward()
    torch.testing.assert_close((x.grad, bias.grad), want)


def test_a_node_is_named_for_its_op():
    x = torch.randn(1, 2, 1, 4, requires_grad=True)
    assert "Softmax" in warpmax.softmax(x).grad_fn.name()
    assert "Attention" in warpmax.attention(x, x, x).grad_fn.name()
