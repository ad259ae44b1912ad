"""`log_softmax` and the losses under higher derivatives, vmap, the compiler and export."""

import io

import pytest
import torch
from loss_accuracy import plain_loss, tokens
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import warpmax

CLASSES = 6


def every_option(x, target, **options):
    weight = torch.linspace(0.5, 2, CLASSES, device=x.device)
    options |= {"label_smoothing": 0.1, "scale": 0.8, "softcap": 4.0, "z_loss": 0.05}
    return warpmax.cross_entropy(x, target, weight=weight, reduction="none", **options)


def of_a_layer(reduction):
    def loss(x, target):
        layer = x.T @ x / 20
        return warpmax.linear_cross_entropy(
            x, layer, target, linear_bias=x[0], reduction=reduction, label_smoothing=0.1
        )

    return loss


FUNCTIONS = {
    "loss": warpmax.cross_entropy,
    "options": every_option,
    "entropy": lambda x, t: torch.stack(warpmax.log_probs(x, t, scale=0.7, return_entropy=True)),
    "log_softmax": lambda x, _: warpmax.log_softmax(x, scale=0.7),
    "log_softmax options": lambda x, _: warpmax.log_softmax(x, 0, bias=x[:, :1].cos(), softcap=3.0),
    "linear": of_a_layer("mean"),
    "linear by token": of_a_layer("none"),
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def inputs(device, *shape):
    logits, target = tokens(*shape, CLASSES, device=device, dtype=torch.float64)
    return logits.requires_grad_(), target


def with_gradient(function, logits, target):
    result = function(logits, target)
    return result, *torch.autograd.grad(result, logits, result.detach().cos())


@each_function
def test_both_modes_to_the_second_order(device, function):
    call = inputs(device, 3)
    assert torch.autograd.gradcheck(function, call, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, call, check_fwd_over_rev=True)


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
def test_the_third_order(device, outer):
    call = inputs(device, 2)
    got, want = (outer(torch.func.hessian(f))(*call) for f in (warpmax.cross_entropy, plain_loss))
    assert_close(got, want)


@each_function
def test_gradients_sample_by_sample(device, function):
    logits, target = inputs(device, 4, 3)
    gradient = torch.func.grad(lambda *call: function(*call).sin().sum())
    want = torch.stack([gradient(*sample) for sample in zip(logits, target, strict=True)])
    assert_close(torch.vmap(gradient, (1, 0))(logits.transpose(0, 1), target), want)
    assert_close(torch.vmap(gradient, (None, 0))(logits[0], target)[0], want[0])


@pytest.mark.parametrize("name", ["loss", "log_softmax"])
def test_the_backward_pass_of_an_eager_call_under_transforms(device, name):
    logits, target = inputs(device, 4)
    result = FUNCTIONS[name](logits, target)
    grads = torch.randn(3, *result.shape, device=device, dtype=result.dtype)

    def gradient(grad):
        return torch.autograd.grad(result, logits, grad, retain_graph=True)[0]

    want = torch.stack([gradient(grad) for grad in grads])
    assert_close(torch.vmap(gradient)(grads), want)
    with forward_ad.dual_level():
        dual = gradient(forward_ad.make_dual(grads[0], grads[1]))
        assert_close(forward_ad.unpack_dual(dual).tangent, want[1])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_plain_loss_by_every_route(device, reduction):
    """An eager call is one op, which a dispatch mode may record; a transform composes it."""

    def loss(logits, target):
        return warpmax.cross_entropy(logits, target, reduction=reduction, scale=0.7, softcap=3.0)

    call = inputs(device, 4)
    result, backward = torch.func.vjp(lambda logits: loss(logits, call[1]), call[0])
    want = result, *backward(result.detach().cos())
    assert_close(with_gradient(loss, *call), want)
    assert_close(with_gradient(make_fx(loss, tracing_mode="symbolic")(*call), *call), want)
    assert torch.autograd.gradgradcheck(loss, call)


@each_function
def test_one_graph_for_any_number_of_tokens(device, function):
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for count, stance in ((4, "default"), (7, "fail_on_recompile")):
        call = inputs(device, count)
        with torch.compiler.set_stance(stance):
            assert_close(with_gradient(compiled, *call), with_gradient(function, *call))


def test_inductor_leaves_the_logits(device):
    def total(x, target):
        own = every_option(x, target, inplace_backward=True)
        return own + FUNCTIONS["linear"](x, target) + warpmax.log_softmax(x).sum(-1)

    logits, target = inputs(device, 5)
    before = logits.detach().clone()
    got = with_gradient(torch.compile(total, fullgraph=True), logits, target)
    assert torch.equal(logits, before)
    want = with_gradient(lambda x, target: total(x.clone(), target), logits, target)
    assert got[0].isfinite().all()
    assert_close(got, want)


@each_function
def test_a_saved_program(device, function):
    class Model(torch.nn.Module):
        def forward(self, logits, target):
            return function(logits, target)

    call, file = inputs(device, 4), io.BytesIO()
    torch.export.save(torch.export.export(Model(), (call[0].detach(), call[1])), file)
    loaded = torch.export.load(file).module()
    assert_close(with_gradient(loaded, *call), with_gradient(function, *call))
