"""`warpmax.enable()`: what it takes, what it leaves, and that a call keeps PyTorch's meaning."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa  # before any switch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import warpmax

SDPA = "scaled_dot_product_attention"


def tokens(device, dtype=torch.float32, shape=(2, 3, 20, 8), order=(0, 1, 2)):
    return [
        torch.empty_permuted(shape, (*order, 3), device=device, dtype=dtype)
        .normal_()
        .requires_grad_()
        for _ in "qkv"
    ]


def with_gradients(function, inputs):
    out = function(*inputs)
    return out, *torch.autograd.grad(out, inputs, out.detach().cos())


def reasons(switch):
    return [reason for _, reason in switch.left]


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))], ids=str)
@pytest.mark.parametrize("kind", ["plain", "causal", "mask", "bias", "grouped"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_attention_has_pytorchs_results_and_layout(device, dtype, kind, order):
    inputs = tokens(device, dtype, (2, 4, 150, 64), order)
    options = {"is_causal": kind == "causal", "enable_gqa": kind == "grouped"}
    if kind == "mask":
        options["attn_mask"] = torch.rand(2, 1, 1, 150, device=device) > 0.3
    if kind == "bias":
        inputs.append(torch.randn(4, 150, 150, device=device, dtype=dtype, requires_grad=True))

    def attend(q, k, v, *bias):
        k, v = (t[:, :2] for t in (k, v)) if kind == "grouped" else (k, v)
        return sdpa(q, k, v, *bias, **options)

    want = with_gradients(attend, inputs)
    with warpmax.enable(force=True) as switch:
        got = with_gradients(attend, inputs)
    assert (switch.served, switch.left) == ({SDPA: 1}, {})
    assert got[0].stride() == want[0].stride()
    tolerance = 2e-5 if dtype == torch.float32 else 2e-2
    assert_close(got, want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: torch.softmax(x, -1),
        lambda x: x.softmax(1),
        lambda x: torch.special.softmax(x, 1),
        lambda x: torch.ops.aten.softmax.int(x, 1),
        lambda x: torch.softmax(x.half(), 1, torch.float32),
        torch.nn.Softmax(1),
    ],
)
def test_softmax_however_it_is_spelled(device, spelling):
    x = torch.randn(70, 5, device=device).T.requires_grad_()
    want = with_gradients(spelling, [x])
    with warpmax.enable(force=True) as switch:
        got = with_gradients(spelling, [x])
    assert switch.served == {"softmax": 1}
    assert got[0].is_contiguous()
    assert_close(got, want, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("training", [False, True])
def test_inside_pytorchs_modules(device, training):
    model = torch.nn.Transformer(16, 2, 1, 1, 32, dropout=0.0, batch_first=True, device=device)
    source, target = torch.randn(2, 3, 7, 16, device=device)
    mask = model.generate_square_subsequent_mask(7, device)
    model.train(training)

    def results():
        out = model(source, target, tgt_mask=mask, tgt_is_causal=True)
        return out, *torch.autograd.grad(out.sin().sum(), list(model.parameters()))

    want = results()
    with warpmax.enable(force=True) as switch:
        assert_close(results(), want, rtol=1e-4, atol=1e-4)
    assert switch.served == {SDPA: 3}


def test_the_math_back_end_lets_its_tensors_be_overwritten():
    def attend(*inputs):
        copies = [t * 1 for t in inputs]
        out = sdpa(*copies).mul_(2)
        for index in (0, 1, 3):
            copies[index].mul_(2)
        return out

    inputs = [*tokens("cpu"), torch.randn(20, 20, requires_grad=True)]
    want = with_gradients(attend, inputs)
    with warpmax.enable(force=True):
        assert_close(with_gradients(attend, inputs), want)


def test_a_result_is_no_view_and_its_change_is_noticed(device):
    q, k, v = tokens(device, torch.float16)
    with warpmax.enable(force=True):
        with torch.no_grad():
            frozen = sdpa(q, k, v)
        frozen += q
        assert not sdpa(q, k, v).detach_().requires_grad
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            sdpa(q, k, v).mul_(2).sum().backward()


def test_autocast_inference_mode_and_threads(device):
    q, k, v = tokens(device)

    def results():
        with torch.autocast(device, torch.bfloat16):
            cast = sdpa(q, k, v), q.bfloat16().softmax(-1)
        with torch.inference_mode():
            return *cast, sdpa(q, k, v), q.softmax(-1)

    want = results()
    with warpmax.enable(force=True) as switch, ThreadPoolExecutor(2) as pool:
        for got in [pool.submit(results) for _ in range(4)]:
            assert_close(got.result(), want, rtol=2e-2, atol=2e-2)
    assert switch.served == {SDPA: 8, "softmax": 8}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("setting", ["none", "back ends in the forward pass", "mode in the other"])
def test_checkpointing_draws_the_same_dropout(device, reentrant, setting):
    restricted = setting.startswith("back ends")
    back_ends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

    def gradient(run):
        torch.manual_seed(0)
        q, k, v = tokens(device)
        with sdpa_kernel(back_ends) if restricted else nullcontext():
            out = run(lambda q: sdpa(q, k, v, dropout_p=0.4), q)
        with FlopCounterMode(display=False) if setting.startswith("mode") else nullcontext():
            out.square().sum().backward()
        return q.grad

    with warpmax.enable(force=True) as switch:
        got = gradient(lambda f, q: checkpoint(f, q, use_reentrant=reentrant))
        assert_close(got, gradient(lambda f, q: f(q)))
    assert switch.served == ({} if restricted else {SDPA: 3})


def test_every_derivative_of_the_math_back_end(device):
    q, k, v = (t.detach() for t in tokens(device, torch.float64, (1, 2, 3, 2)))
    hessian = torch.func.hessian(lambda q: sdpa(q, k, v).softmax(-1).square().sum())
    with sdpa_kernel(SDPBackend.MATH):
        want = hessian(q)
    with warpmax.enable(force=True) as switch:
        assert_close(hessian(q), want)
    assert switch.served == {SDPA: 1, "softmax": 1}


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_attention_is_taken_and_softmax_is_left(device, dynamic):
    def layer(q, k, v):
        return sdpa(q, k, v, is_causal=True).view(-1, q.shape[3]).softmax(-1)

    def run(inputs):
        torch.compiler.reset()
        compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
        with torch.profiler.profile() as profiler:
            results = with_gradients(compiled, inputs)
        return results, {e.name for e in profiler.events() if e.name.startswith("warpmax::")}

    inputs = tokens(device, torch.float16)
    want, without = run(inputs)
    with warpmax.enable(force=True):
        assert "warpmax" in torch.compiler.config.cache_key_tag
        got, ours = run(inputs)
    assert_close(got, want, rtol=1e-2, atol=1e-2)
    assert (without, ours) == (set(), {"warpmax::attention", "warpmax::attention_backward"})
    assert "warpmax" not in torch.compiler.config.cache_key_tag


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "views",
    [
        lambda out: (out, out[:, 0]),
        lambda out: (out, out.transpose(1, 2), out.detach()),
        lambda out: (out[:, :, 0], out[:, :, 1:]),
        lambda out: (flat := out.transpose(1, 2).flatten(2), flat[:, 0]),
    ],
)
def test_a_compiled_function_may_return_several_views_of_the_result(device, views, dynamic):
    def layer(q, k, v):
        return views(sdpa(q, k, v))

    def run(function):
        results = function(*inputs)
        return *results, *torch.autograd.grad(sum(r.float().sin().sum() for r in results), inputs)

    # As many heads as tokens, so that a transpose too many would raise nothing.
    inputs = tokens(device, torch.float16, shape=(2, 4, 4, 8), order=(0, 2, 1))
    torch.compiler.reset()
    with warpmax.enable(force=True) as switch:
        got = run(torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager"))
    assert switch.served[SDPA]
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(got, run(layer), rtol=1e-2, atol=1e-2)


def test_a_compiled_result_may_be_changed_in_place(device):
    def layer(q):
        return sdpa(*[q.detach()] * 3).add_(q)

    q = tokens(device, torch.float16)[0]
    torch.compiler.reset()
    with warpmax.enable(force=True):
        got = torch.compile(layer, fullgraph=True, backend="aot_eager")(q).mul_(2)
    assert_close(got, 2 * layer(q), rtol=1e-2, atol=1e-2)


def test_a_compiled_transform_with_dynamic_shapes_is_left(device):
    def gradient(q, k):
        return torch.func.grad(lambda q: sdpa(q, k, k).square().sum())(q)

    inputs = torch.randn(2, 2, 3, 5, 8, device=device).unbind()
    torch.compiler.reset()
    with warpmax.enable(force=True) as switch:
        got = torch.compile(gradient, fullgraph=True, dynamic=True, backend="aot_eager")(*inputs)
    assert not switch.served
    assert_close(got, gradient(*inputs))


TRACES = """
import torch
import warpmax
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

class Layer(torch.nn.Module):
    def forward(self, q, x, target):
        out = scaled_dot_product_attention(q, q, q)
        return out, x.softmax(-1), x.log_softmax(-1), cross_entropy(x, target)

def graphs():
    inputs = torch.randn(2, 3, 20, 8), torch.randn(4, 6), torch.arange(4)
    program = torch.export.export(Layer(), inputs)
    forms = [program, program.run_decompositions({}), program.run_decompositions()]
    with torch.inference_mode():
        forms.append(make_fx(Layer(), tracing_mode="symbolic")(*inputs))
    return [[node.target for node in form.graph.nodes] for form in forms]

want = graphs()
with warpmax.enable(force=True):
    assert graphs() == want
assert graphs() == want
"""


def test_an_exported_program_is_pytorchs_own():
    """In a process of its own, as the switch's kernels stay once they are installed."""
    subprocess.run([sys.executable, "-c", TRACES], check=True)


@pytest.mark.parametrize("with_mode", ["forward", "backward"])
def test_a_checkpointed_loss_keeps_its_route(device, with_mode):
    x, target = torch.randn(4, 6, device=device, requires_grad=True), torch.arange(4, device=device)
    loss = torch.nn.functional.cross_entropy
    want = torch.autograd.grad(loss(x, target), x)
    with warpmax.enable(force=True):
        with FlopCounterMode(display=False) if with_mode == "forward" else nullcontext():
            out = checkpoint(loss, x, target, use_reentrant=False)
        with FlopCounterMode(display=False) if with_mode == "backward" else nullcontext():
            assert_close(torch.autograd.grad(out, x), want)


def test_other_back_ends_keep_their_kernels_in_inference_mode():
    rows = [torch.randn(2, 3), torch.randn(1, 3)]
    with warpmax.enable(force=True) as switch, torch.inference_mode():
        assert torch.empty(2, 3, device="meta").softmax(-1).is_meta
        got = torch.nested.nested_tensor(rows).softmax(-1).unbind()
    assert not switch.served
    assert_close(got, [row.softmax(-1) for row in rows])


def test_the_programs_own_cache_tag_is_kept():
    with torch.compiler.config.patch(cache_key_tag="my warpmax run"):
        warpmax.enable().disable()
        assert torch.compiler.config.cache_key_tag == "my warpmax run"


def test_what_is_left_even_when_forced():
    q, k, v = tokens("cpu")
    with warpmax.enable(softmax=False, force=True) as switch:
        with FlopCounterMode(display=False):
            sdpa(q, k, v)
        sdpa(torch._neg_view(q), k, v)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            sdpa(q, k, v)
        sdpa(q[0], k[0], v[0])
        torch.compiler.reset()
        torch.compile(lambda q: sdpa(q, k, v, dropout_p=0.1), backend="aot_eager")(q)
    assert switch.served == {}
    assert reasons(switch) == [
        "traced, exported or under a dispatch mode",
        "a tensor subclass, or a special kind of tensor",
        "sdpa_kernel has chosen the back ends",
        "arguments that warpmax does not serve",
        "dropout under torch.compile",
    ]


def test_the_cpu_is_left_to_pytorch_bit_for_bit():
    q, k, v = tokens("cpu")
    want = sdpa(q, k, v), q.softmax(-1)
    with warpmax.enable() as switch:
        assert all(map(torch.equal, (sdpa(q, k, v), q.softmax(-1)), want))
    assert reasons(switch) == ["not known to be faster on this device"] * 2


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ((4, 16, 1024, 64), torch.bfloat16, None),
        ((4, 16, 1024, 128), torch.float32, None),
        ((512, 16, 49, 64), torch.float32, None),
        ((512, 16, 49, 128), torch.float32, "not known to be faster at this shape"),
        ((4, 16, 1024, 256), torch.float32, "not known to be faster at this shape"),
        ((4, 16, 1024, 64), torch.float64, "not known to be faster in this type"),
        ((1, 1, 4096, 512), torch.bfloat16, None),
        ((512, 16, 49, 64), torch.bfloat16, None),
        ((64, 16, 70, 64), torch.bfloat16, "not known to be faster at this shape"),
        ((1, 2, 1024, 64), torch.bfloat16, "too little work to fill the GPU"),
    ],
)
def test_the_speed_rules(shape, dtype, reason):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    with warpmax.enable() as switch:
        sdpa(*tokens("cuda", dtype, shape))
    assert (switch.served, switch.left) == (
        ({}, {(SDPA, reason): 1}) if reason else ({SDPA: 1}, {})
    )


@pytest.mark.cuda
def test_the_speed_rules_know_the_options():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    q, k, v = tokens("cuda", torch.float32, (4, 16, 1024, 64))
    with warpmax.enable() as switch:
        sdpa(q, k, v, is_causal=True)
        sdpa(q, k, v, q.new_zeros(1024, 1024))
        assert switch.served == {SDPA: 1}
        torch.use_deterministic_algorithms(True)  # conftest.py turns it off again
        sdpa(q, k, v, q.new_zeros(1024, 1024))
    assert switch.served == {SDPA: 1}
    assert len(set(reasons(switch))) == 2


def test_switches_nest_and_stop_counting():
    x = torch.zeros(3)
    with warpmax.enable(force=True) as outer:
        with warpmax.enable(softmax=False) as inner:
            x.softmax(0)
        x.softmax(0)
        x[None].softmax(0)
    outer.disable()
    with warpmax.enable(force=True):
        x.softmax(0)
    assert (inner.served, inner.left) == ({}, {})
    assert outer.report().splitlines() == [
        "Function  Calls  Ran on",
        "softmax       1  warpmax",
        "softmax       1  PyTorch: arguments that warpmax does not serve",
    ]


def test_bad_input_changes_nothing():
    with pytest.raises(TypeError, match="force got int"):
        warpmax.enable(force=1)
    assert torch.full((2,), -torch.inf).softmax(0).isnan().all()


def test_attention_in_forward_mode_is_taken_unforced(device):
    q, k, v = torch.randn(3, 1, 2, 5, 8, device=device, dtype=torch.float64)

    def derivatives():
        tangent = torch.func.jvp(lambda q: sdpa(q, k, v), (q,), (v,))[1]
        return tangent, torch.func.hessian(lambda q: sdpa(q, k, v).square().sum())(q)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        want = derivatives()
    with warpmax.enable() as switch:
        torch.testing.assert_close(derivatives(), want)
    assert switch.served["scaled_dot_product_attention"] == 2


def test_gradients_lie_as_the_result_does(device):
    """So that `nn.MultiheadAttention`, whose tokens come first, need not copy them."""
    leaves = torch.randn(3, 9, 2, 4, 8, device=device, dtype=torch.bfloat16, requires_grad=True)
    qkv = [t.permute(1, 2, 0, 3) for t in leaves]
    grad = torch.randn_like(qkv[0])
    want = torch.autograd.grad(sdpa(*qkv), qkv, grad)
    with warpmax.enable(force=True):
        out = sdpa(*qkv)
    got = torch.autograd.grad(out, qkv, grad)
    assert_close(got, want, atol=0.05, rtol=0.02)
    assert [t.stride() for t in got] == [out.stride()] * 3 == [grad.stride()] * 3


def test_a_taken_call_is_one_node_of_the_graph(device):
    """Each further node would cost the host several microseconds."""
    q, k, v = tokens(device, torch.float16)
    with warpmax.enable(force=True):
        node = sdpa(q, k, v).grad_fn
    assert "Attention" in node.name()
    leaves = [before.variable for before, _ in node.next_functions if before is not None]
    assert list(map(id, leaves)) == [id(q), id(k), id(v)]
