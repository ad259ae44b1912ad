"""Attention's derivative by each route through autograd: eager, traced and transformed."""

import itertools

import pytest
import torch
from accuracy import SEED, randn
from attention_accuracy import make_qkv
from attention_cases import every_option
from torch._dynamo import compiled_autograd
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import warpmax


def learnt_inputs(device):
    q, k, v = (t.contiguous() for t in make_qkv(device, torch.float32, 3, 20, 20))
    inputs = q, k, v, randn(20, 20, device=device), randn(2, device=device)
    return [t.requires_grad_() for t in inputs]


def loss(q, k, v, bias, sink):
    return warpmax.attention(q, k, v, bias=bias, sink=sink, causal=True).square().sum()


@pytest.mark.parametrize("ragged", [False, True])
def test_gradcheck(device, ragged):
    q, k, v = (t.contiguous() for t in make_qkv(device, torch.float64, 1, 5, 6, 2, 1, size=3))
    options = every_option(device, torch.float64, 1, 2, 5, 6)
    bias, sink = options.pop("bias"), options.pop("sink").double()
    offsets = torch.tensor([0, 2, 4], device=device), torch.tensor([1, 4, 6], device=device)

    def attend(q, k, v, sink, bias):
        torch.manual_seed(SEED)
        if not ragged:
            return warpmax.attention(q, k, v, sink=sink, bias=bias, return_lse=True, **options)
        return warpmax.attention_varlen(q[0], k[0], v[0], *offsets, 3, 3, sink=sink, dropout_p=0.3)

    assert torch.autograd.gradcheck(attend, [t.requires_grad_() for t in (q, k, v, sink, bias)])


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_and_transformed_gradients(device, compiler):
    inputs = [t.detach() for t in learnt_inputs(device)]
    q, k, v = inputs[:3]

    def by_autograd(function):
        leaves = [t.clone().requires_grad_() for t in inputs]
        return torch.autograd.grad(function(*leaves), leaves)

    want = by_autograd(loss)
    torch.compiler.reset()
    options = {"fullgraph": True, "dynamic": True, "backend": compiler}
    torch.testing.assert_close(by_autograd(torch.compile(loss, **options)), want)
    transformed = torch.func.grad(loss, (0, 1, 2, 3, 4))
    torch.testing.assert_close(transformed(*inputs), want)
    torch.testing.assert_close(torch.compile(transformed, **options)(*inputs), want)
    samples = torch.vmap(transformed, (0, 0, 0, None, None))(
        q[:, None], k[:, None], v[:, None], *inputs[3:]
    )
    torch.testing.assert_close((samples[0][:, 0], samples[3].sum(0)), (want[0], want[3]))


def test_an_eager_call_takes_a_tangent_in_its_backward_pass(device):
    q, k, v, *_ = learnt_inputs(device)
    out, step = warpmax.attention(q, k, v), torch.randn_like(q)
    (want,) = torch.autograd.grad(out, q, step, retain_graph=True)
    with forward_ad.dual_level():
        assert torch.equal(warpmax.attention(q, k, v), out)
        (got,) = torch.autograd.grad(out, q, forward_ad.make_dual(q.detach(), step))
        torch.testing.assert_close(forward_ad.unpack_dual(got).tangent, want)


@pytest.mark.parametrize(
    "roles", [*itertools.product(["absent", "fixed", "learnt"], repeat=2)], ids=str
)
def test_the_bias_and_the_sink_are_told_apart(device, roles):
    *qkv, bias, sink = learnt_inputs(device)
    for_role = [{"absent": None, "fixed": t.detach(), "learnt": t} for t in (bias, sink)]
    inputs = *qkv, *(forms[role] for forms, role in zip(for_role, roles, strict=True))
    learnt = tuple(i for i, t in enumerate(inputs) if t is not None and t.requires_grad)
    got = torch.autograd.grad(loss(*inputs), [inputs[i] for i in learnt])
    torch.testing.assert_close(got, torch.func.grad(loss, learnt)(*inputs))


def test_a_batch_of_incoming_gradients(device):
    q, k, v, *_ = learnt_inputs(device)
    out = warpmax.attention(q, k, v)
    grads = torch.randn(3, *out.shape, device=device)

    def gradient(grad, **options):
        return torch.autograd.grad(out, k, grad, retain_graph=True, **options)[0]

    torch.testing.assert_close(torch.vmap(gradient)(grads), torch.stack([*map(gradient, grads)]))


def test_saved_tensors_pass_through_autograds_hooks_and_checks(device):
    inputs = learnt_inputs(device)
    want = torch.autograd.grad(loss(*inputs), inputs)
    got = torch.autograd.grad(checkpoint(loss, *inputs, use_reentrant=False), inputs)
    torch.testing.assert_close(got, want)

    hide = torch.zeros(20, dtype=torch.bool, device=device)
    out = warpmax.attention(*inputs[:3], hide=hide)
    hide[0] = True
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_compiled_autograd_takes_an_eager_call(device):
    inputs = learnt_inputs(device)
    want = torch.autograd.grad(loss(*inputs), inputs)
    torch.compiler.reset()
    result = loss(*inputs)
    with compiled_autograd._enable(torch.compile(backend="aot_eager")):
        result.backward()
    torch.testing.assert_close([t.grad for t in inputs], list(want))
