"""Attention with the rest of PyTorch: tracing, transforms, streams, graphs and memory."""

import contextlib

import pytest
import torch
from accuracy import randn, random_mask
from attention_accuracy import assert_attention, make_qkv
from attention_cases import each_gpu_kernel

import warpmax
from warpmax._attention import packing
from warpmax._ops.attention import ATTENTION, BACKWARD


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("ragged", [False, True])
def test_opcheck(device, ragged, dropout_p):
    def opcheck(op, **more):
        torch.library.opcheck(op.overload, op.in_order(given | more))

    qkv = [t.contiguous() for t in make_qkv(device, torch.float16, 2, 9, 9, 4, 2, 16)]
    given = {"sink": randn(4, device=device), "scale": 0.3, "right": 0, "wants_lse": True}
    given |= {"dropout_p": dropout_p, "seed": torch.tensor(7, device=device)}
    if ragged:
        qkv, offsets = [t.flatten(0, 1) for t in qkv], torch.tensor([0, 5, 18], device=device)
        given |= packing(qkv[0], offsets, offsets, 13, 13)
    given |= dict(zip("qkv", qkv, strict=True))
    opcheck(ATTENTION, wants_probs=not ragged)
    results = ATTENTION(given)
    opcheck(BACKWARD, **results, grad_out=results["out"], grad_lse=results["lse"])
    opcheck(ATTENTION, q=given["q"].requires_grad_())


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compile_with_dynamic_shapes(device, compiler):
    def both(q, k, v, hide, offsets):
        out, lse = warpmax.attention(q, k, v, hide=hide, causal=True, return_lse=True)
        flat = (t.flatten(0, 1) for t in (q, k, v))
        return out + 1, lse, warpmax.attention_varlen(*flat, offsets, offsets, *[q.shape[1]] * 2)

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend=compiler)
    for number, length in enumerate((20, 33, 150)):
        qkv = [t.contiguous() for t in make_qkv(device, torch.bfloat16, 2, length, length, 6, 3)]
        inputs = (
            *qkv,
            random_mask(length, length, device=device),
            torch.arange(3, device=device) * length,
        )
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert all(map(torch.equal, compiled(*inputs), both(*inputs)))


@pytest.mark.parametrize("in_dims", [(0, 0, 0, None), (1, None, None, None), (0, 0, 0, 0)])
def test_vmap(device, in_dims):
    def attend(q, k, v, bias):
        return warpmax.attention(q, k, v, bias=bias, causal=True, return_lse=True)

    shapes = [(2, 5, 2, 8)] * 3 + [(2, 5, 5)]
    inputs = [
        randn(*shape, device=device)
        if dim is None
        else randn(3, *shape, device=device).movedim(0, dim)
        for shape, dim in zip(shapes, in_dims, strict=True)
    ]
    results = torch.vmap(attend, in_dims)(*inputs)
    for sample in range(3):
        want = attend(
            *(t if d is None else t.select(d, sample) for t, d in zip(inputs, in_dims, strict=True))
        )
        torch.testing.assert_close([result[sample] for result in results], list(want))


def test_autocast_casts_as_for_pytorchs_attention(device):
    q, k, v = make_qkv(device, torch.float32, 1, 9, 9)
    bias = randn(9, 9, device=device)
    with torch.autocast(device, torch.bfloat16):
        out = warpmax.attention(q, k.half(), v, bias=bias)
        assert warpmax.attention(q.double(), k.double(), v.double()).dtype == torch.float64
    halves = q.bfloat16(), k.half().bfloat16(), v.bfloat16()
    assert torch.equal(out, warpmax.attention(*halves, bias=bias))


def test_inference_mode_and_unchanged_inputs(device):
    with torch.inference_mode():
        qkv = make_qkv(device, torch.float16, 2, 300, 300, size=20)
        before = [t.clone() for t in qkv]
        assert_attention((warpmax.attention(*qkv), None, None), *before)
        assert all(map(torch.equal, qkv, before))


@each_gpu_kernel
def test_the_switch_picks_the_kernel(backend, request):
    qkv = make_qkv(backend, torch.float16, 1, 200, 200)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        warpmax.attention(*qkv)
        torch.cuda.synchronize()
    wanted = f"attention::{request.node.callspec.params['backend']}::forward_kernel"
    assert any(wanted in event.name for event in profiler.events())


@contextlib.contextmanager
def no_host_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@each_gpu_kernel
def test_graph_replays_follow_the_mask_and_draw_anew(backend):
    qkv = make_qkv(backend, torch.bfloat16, 8, 600, 600, heads=8)
    hide = torch.zeros(600, dtype=torch.bool, device=backend)
    with no_host_synchronisation():
        warpmax.attention(*qkv, hide=hide, dropout_p=0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        masked = warpmax.attention(*qkv, hide=hide, causal=True)
        dropped = warpmax.attention(*qkv, dropout_p=0.5)
    graph.replay()
    first = dropped.clone()
    hide[100:400] = True
    graph.replay()
    assert not torch.equal(dropped, first)
    assert torch.equal(masked, warpmax.attention(*qkv, hide=hide, causal=True))


@pytest.mark.parametrize("causal", [False, True])
@each_gpu_kernel
def test_a_kernel_that_starts_early_waits_for_its_input(backend, causal):
    """Each call's keys are the last one's result, in memory that an earlier one has used."""

    def chain(between):
        x = first
        for _ in range(6):
            between()
            x = warpmax.attention(first, x, first, causal=causal)
        return x

    first = randn(3, 1000, 7, 64, device=backend, dtype=torch.bfloat16)
    want = chain(torch.cuda.synchronize)
    torch.use_deterministic_algorithms(False)  # or a kernel would fill each result first
    torch.cuda._sleep(20_000_000)  # until all are queued
    assert torch.equal(chain(lambda: None), want)


@each_gpu_kernel
def test_recycled_workspace(backend):
    qkv = make_qkv(backend, torch.bfloat16, 2, 1, 8000, 8, 2)
    hide = torch.arange(8000, device=backend) % 3000 > 500
    torch.cuda.empty_cache()
    poison = [torch.full((2**power,), torch.nan, device=backend) for power in range(8, 22)]
    del poison
    assert_attention((warpmax.attention(*qkv, hide=hide), None, None), *qkv, hide=hide)


@pytest.mark.parametrize("length", [16_384, 160_000])
@each_gpu_kernel
def test_memory_is_linear_in_the_length(backend, length):
    q, k, v = make_qkv(backend, torch.bfloat16, 1, length, length)
    hide = torch.arange(length, device=backend) % 1000 > 900
    options = {"hide": hide, "causal": True, "bias": randn(length, device=backend, dtype=q.dtype)}
    torch.cuda.reset_peak_memory_stats()
    out = warpmax.attention(q, k, v, **options)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 64 * length
    assert_attention((out[:, -40:], None, None), q[:, -40:], k, v, **options)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("lengths", "ragged"),
    [([1] * 8300, False), ([4] * 50_000, True), ([0] * 4000 + [3000], True), ([197] * 64, False)],
    ids=["one token", "four tokens", "empty slots", "odd length"],
)
@each_gpu_kernel
def test_the_backward_workspace_is_bounded_by_the_tokens(backend, lengths, ragged, deterministic):
    torch.use_deterministic_algorithms(False)
    tokens, heads, size = sum(lengths), 16, 128
    q = torch.randn(tokens, heads, size, device=backend, dtype=torch.bfloat16, requires_grad=True)
    if ragged:
        offsets, longest = torch.tensor([0, *lengths], device=backend).cumsum(0), max(lengths)
        packed = offsets, offsets, longest, longest
        out = warpmax.attention_varlen(q, q, q, *packed, deterministic=deterministic)
    else:
        q = q.unflatten(0, (len(lengths), -1))
        out = warpmax.attention(q, q, q, deterministic=deterministic)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    (grad,) = torch.autograd.grad(out, q, q.detach())
    workspace = torch.cuda.max_memory_allocated() - before - 3 * q.nbytes
    rounding = 8 * 2**20  # by the allocator
    assert workspace <= heads * (tokens * (4 * size + 29) + 32 * len(lengths)) + rounding
    assert grad.isfinite().all()
