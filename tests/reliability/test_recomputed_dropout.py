"""However a forward pass is kept or repeated, backward uses the mask that made its result."""

import io

import pytest
import torch
from torch._functorch import config as functorch_config
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import warpmax

TOKENS = 32


def attention(q, v):
    """With the identity as values, the result is the probabilities that dropout left."""
    return warpmax.attention(q[None, :, None], q[None, :, None], v[None, :, None], dropout_p=0.5)[
        0, :, 0
    ]


def softmax(q, v):
    return warpmax.softmax(q @ q.T / 6, dropout_p=0.5) @ v


each_op = pytest.mark.parametrize("function", [attention, softmax])


def check(function, wrapped, device):
    q = torch.randn(TOKENS, TOKENS, device=device).mul(0.3).requires_grad_()
    v = torch.eye(TOKENS, device=device).requires_grad_()
    out = wrapped(q, v)
    grad = torch.randn_like(out)
    scale = 1 / 6 if function is softmax else TOKENS**-0.5
    want = (torch.softmax(q @ q.T * scale, -1) * (out != 0) * 2) @ v
    torch.testing.assert_close(out, want)
    torch.testing.assert_close(*(torch.autograd.grad(y, (q, v), grad) for y in (out, want)))


def keeping_our_ops():
    ours = [torch.ops.warpmax.attention.default, torch.ops.warpmax.softmax.default]
    return create_selective_checkpoint_contexts(ours)


@each_op
@pytest.mark.parametrize("compiler", [None, "inductor"])
def test_selective_checkpointing(device, function, compiler):
    options = {"use_reentrant": False, "preserve_rng_state": False, "context_fn": keeping_our_ops}

    def wrapped(q, v):
        return checkpoint(function, q, v, **options)

    torch.compiler.reset()
    check(function, torch.compile(wrapped, fullgraph=True) if compiler else wrapped, device)


@each_op
@pytest.mark.parametrize(
    ("compiler", "budget"),
    [
        *(("aot_eager_decomp_partition", b) for b in (0.0, 0.05, 0.3, 0.7)),
        ("inductor", 0.3),
        ("inductor", 0.0),
    ],
)
def test_a_memory_budget(device, function, compiler, budget):
    torch.compiler.reset()
    with functorch_config.patch(activation_memory_budget=budget):
        check(function, torch.compile(function, backend=compiler, fullgraph=True), device)


@each_op
def test_a_memory_budget_under_vmap_is_refused(function):
    torch.compiler.reset()
    compiled = torch.compile(
        torch.vmap(function, randomness="different"), backend="aot_eager", fullgraph=True
    )
    q, v = torch.randn(2, 3, TOKENS, TOKENS, requires_grad=True)
    with (
        functorch_config.patch(activation_memory_budget=0.3),
        pytest.raises(Exception, match="activation_memory_budget of 1"),
    ):
        compiled(q, v)


@each_op
def test_per_sample_gradients(device, function):
    q, v = torch.randn(3, TOKENS, TOKENS, device=device) * 0.3, torch.eye(TOKENS, device=device)

    def total(q, v):
        out = function(q, v)
        return out.sum(), out

    gradient = torch.func.grad(total, (0, 1), has_aux=True)
    (_, grad_v), out = torch.vmap(gradient, (0, None), randomness="different")(q, v)
    torch.testing.assert_close(grad_v[..., 0], out.sum(1))


@each_op
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program(device, function, strict):
    class Model(torch.nn.Module):
        def forward(self, q, v):
            return function(q, v)

    example = tuple(torch.randn(2, TOKENS, TOKENS, device=device))
    program = torch.export.export(Model(), example, strict=strict)
    torch.export.save(program, stored := io.BytesIO())
    check(function, torch.export.load(stored).module(), device)


@pytest.mark.cuda
@each_op
def test_cuda_graphs_of_the_compiler(function):
    torch.compiler.reset()
    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        check(function, compiled, "cuda")
