"""The ops under opcheck, torch.compile, vmap, torch.func, autocast and inference mode."""

import functools

import pytest
import torch
from accuracy import randn, random_mask
from torch.library import opcheck

import warpmax
from warpmax._ops.softmax import BACKWARD, BACKWARD_INTO, IN_PLACE, SOFTMAX


def op_options(kind, device):
    hide = random_mask(2, 1, 5, 7, device=device)
    bias = randn(3, 1, 7, device=device).requires_grad_()
    options = {"hide": hide, "bias": bias, "scale": 0.5, "right": 1}
    if kind == "from x":
        options |= {"alibi_slopes": torch.rand(3, device=device), "softcap": 4.0, "left": 3}
        options |= {"sink": randn(3, device=device).requires_grad_()}
        options |= {"seed": torch.tensor(7, device=device), "dropout_p": 0.2}
    return options


@pytest.mark.parametrize("kind", ["from y", "from x"])
def test_opcheck_softmax_and_backward(device, kind):
    x = randn(2, 3, 7, 5, device=device).transpose(-1, -2).requires_grad_()
    given = {"x": x, **op_options(kind, device)}
    opcheck(SOFTMAX.overload, SOFTMAX.in_order(given))

    results = SOFTMAX(given)
    given |= {"saved": x, "stats": results.get("stats"), "wants_x": True, "bias_shape": (3, 1, 7)}
    given["grad"] = torch.randn_like(x, requires_grad=True)
    if kind == "from y":
        given |= {"saved": results["y"].detach().requires_grad_(), "hide": None, "bias": None}
    opcheck(BACKWARD.overload, BACKWARD.in_order(given))


def test_opcheck_in_place_ops(device):
    x, y = randn(2, 3, 5, 7, device=device), torch.rand(2, 3, 5, 7, device=device)
    opcheck(IN_PLACE.overload, (x, y > 0.5, y[0], 0.5, 2, 0, False))
    opcheck(BACKWARD_INTO.overload, (x, y, 0.5, torch.zeros_like(x)))


@pytest.fixture
def compiled_once():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield functools.partial(torch.compile, fullgraph=True)


@pytest.mark.parametrize("extra", [{}, {"softcap": 5.0}], ids=str)
def test_compiles_once_for_all_shapes(device, compiled_once, extra):
    def function(x, hide, bias):
        window = (x.shape[-1] // 2, None)
        return warpmax.softmax(
            x, scale=0.5, hide=hide, bias=bias, causal=True, window=window, **extra
        )

    compiled = compiled_once(function, dynamic=True)
    for b, h, q, k in [(2, 3, 5, 17), (4, 6, 9, 40)]:
        x, bias = (randn(*s, device=device).requires_grad_() for s in ((b, h, q, k), (h, q, k)))
        hide, grad = random_mask(b, 1, 1, k, device=device), torch.randn_like(x)
        got, want = (
            (y := f(x, hide, bias), *torch.autograd.grad(y, (x, bias), grad))
            for f in (compiled, function)
        )
        assert all(map(torch.equal, got, want))


def test_compiled_dropout_draws_for_each_call(device, compiled_once):
    @compiled_once
    def twice(x, sink):
        return [warpmax.softmax(x, dropout_p=0.5, sink=sink) for _ in range(2)]

    x, sink = (torch.zeros(s, device=device, requires_grad=True) for s in ((2, 9, 64), 2))
    first, second = twice(x, sink)
    assert not torch.equal(first, second)
    assert not torch.equal(first, twice(x, sink)[0])
    grad_x, grad_sink = torch.autograd.grad(first.sum(), (x, sink))
    assert torch.equal(grad_x > grad_x.mean(-1, keepdim=True), first != 0)
    torch.testing.assert_close(grad_sink, -first.sum((1, 2)) / 65)


def test_compiled_in_place_forms_and_other_dim(device, compiled_once):
    def function(x, grad):
        y = warpmax.softmax_(x, causal=True)
        return warpmax.softmax(warpmax.softmax_backward(grad, y, out=grad), 0, scale=2)

    inputs = [randn(6, 6, device=device) for _ in range(2)]
    copies = [tensor.clone() for tensor in inputs]
    got = compiled_once(function, dynamic=True)(*inputs)
    torch.testing.assert_close([got, *inputs], [function(*copies), *copies])


def test_export(device):
    class Model(torch.nn.Module):
        def forward(self, x):
            return warpmax.softmax(x, causal=True)

    x = randn(2, 5, 5, device=device)
    assert torch.equal(torch.export.export(Model(), (x,)).module()(x), Model()(x))


def mapped_by_loop(function, in_dims, *inputs):
    size = next(t.shape[d] for t, d in zip(inputs, in_dims, strict=True) if d is not None)
    pairs = list(zip(inputs, in_dims, strict=True))
    results = [
        function(*(t if d is None else t.select(d, i) for t, d in pairs)) for i in range(size)
    ]
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


@pytest.mark.parametrize("shape", [(6,), (5, 6), (2, 5, 6), (3, 2, 5, 6)], ids=str)
@pytest.mark.parametrize(
    "in_dims",
    [
        (0, None, None, None),
        (1, 0, 1, None),
        (None, 0, None, None),
        (None, None, 0, None),
        (0, None, None, 0),
    ],
    ids=str,
)
@pytest.mark.parametrize("with_sink", [False, True])
def test_vmap_of_values_and_gradients(device, shape, in_dims, with_sink):
    heads = shape[-3] if len(shape) >= 3 else 1

    def make(sample, dim):
        return (
            randn(*sample, device=device)
            if dim is None
            else randn(4, *sample, device=device).movedim(0, dim)
        )

    x, hide, bias, sink = map(make, (shape, shape[-2:], shape[-1:], (heads,)), in_dims)
    slopes, weight = torch.rand(heads, device=device), randn(*shape, device=device)

    def loss(x, hide, bias, sink):
        sink = sink if with_sink else None
        y = warpmax.softmax(x, hide=hide, bias=bias, sink=sink, alibi_slopes=slopes, causal=True)
        return (y * weight).sum(), y

    def by_autograd(x, hide, bias, sink):
        x, bias, sink = (t.detach().requires_grad_() for t in (x, bias, sink))
        value, y = loss(x, hide, bias, sink)
        return *torch.autograd.grad(value, (x, bias, sink), materialize_grads=True), y

    inputs = (x, hide > 1, bias, sink)
    gradients, y = torch.vmap(torch.func.grad(loss, (0, 2, 3), has_aux=True), in_dims)(*inputs)
    torch.testing.assert_close([*gradients, y], mapped_by_loop(by_autograd, in_dims, *inputs))


def test_backward_through_vmap(device):
    x, bias = (randn(*s, device=device).requires_grad_() for s in ((4, 5, 6), (6,)))
    grad = torch.randn_like(x)
    mapped = torch.vmap(lambda sample: warpmax.softmax(sample, bias=bias, softcap=3.0))(x)
    whole = warpmax.softmax(x, bias=bias, softcap=3.0)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, bias), grad) for y in (mapped, whole)))


def test_vmap_randomness(device):
    def mapped(randomness):
        x = torch.zeros(2, 8, 64, device=device)
        return torch.vmap(lambda t: warpmax.softmax(t, dropout_p=0.5), randomness=randomness)(x)

    assert torch.equal(*mapped("same"))
    assert not torch.equal(*mapped("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        mapped("error")


def test_vmap_of_in_place_forms(device):
    x, grad, bias = (
        randn(5, 3, 5, device=device),
        randn(5, 3, 5, device=device),
        randn(3, 5, device=device),
    )
    y = warpmax.softmax(x.transpose(0, 1), causal=True, bias=bias[:, None]).transpose(0, 1)
    torch.vmap(lambda t, b: warpmax.softmax_(t, causal=True, bias=b), (1, 0))(x, bias)
    torch.testing.assert_close(x, y)
    want = warpmax.softmax_backward(grad, y)
    torch.vmap(lambda g, y: warpmax.softmax_backward(g, y, out=g))(grad, y)
    torch.testing.assert_close(grad, want)


def test_jacobian_and_hessian_by_reverse_mode(device):
    x = randn(5, device=device, dtype=torch.float64)
    ours, theirs = (
        torch.func.jacrev(lambda t, f=f: f(t, -1)) for f in (warpmax.softmax, torch.softmax)
    )
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(torch.func.jacrev(ours)(x), torch.func.jacrev(theirs)(x))


def test_compiled_func_grad(device, compiled_once):
    gradient = torch.func.grad(lambda t: warpmax.softmax(t, causal=True).square().sum())
    x = randn(4, 4, device=device)
    torch.testing.assert_close(compiled_once(gradient)(x), gradient(x))


def test_inference_mode(device):
    weight = randn(6, device=device).requires_grad_()
    with torch.inference_mode():
        x = randn(4, 6, device=device)
        y = warpmax.softmax(x, bias=weight)
        assert torch.equal(warpmax.softmax_(x, bias=weight), y)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_autocast_leaves_the_type_alone(device, dtype):
    with torch.autocast(device, torch.bfloat16):
        assert warpmax.softmax(torch.zeros(4, device=device, dtype=dtype)).dtype == dtype


def test_tensor_subclass_is_kept(device):
    class Tagged(torch.Tensor):
        pass

    assert type(warpmax.softmax(torch.zeros(4, device=device).as_subclass(Tagged))) is Tagged
