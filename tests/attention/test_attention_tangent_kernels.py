"""The kernels for forward mode and the second derivative, against the float64 reference."""

import functools
import itertools
import random

import pytest
import torch
from accuracy import HALF_TYPES, SEED, randn
from attention_accuracy import assert_attention, dropout_factor, make_qkv
from attention_cases import OPTIONS, each_gpu_kernel, every_option
from derivative_accuracy import assert_within_the_bound, plain_attention
from random_cases import random_ranges
from torch.autograd import forward_ad
from torch.profiler import ProfilerActivity, profile

import warpmax
from warpmax import _reference
from warpmax._derivatives import by_tiles
from warpmax._derivatives.attention_op import DERIVATIVE
from warpmax._ops.attention import AND_TANGENTS

pytestmark = each_gpu_kernel

check = functools.partial(
    assert_within_the_bound, along="qkv", constants=("bias", "alibi_slopes"), ulps=1
)


@pytest.fixture
def no_tiles(monkeypatch):
    monkeypatch.setattr(by_tiles, "add_to", lambda *_: pytest.fail("PyTorch's ops took a call"))


def tokens(device, dtype, *sizes, **more):
    qkv = make_qkv(device, dtype, *sizes, **more)
    return {name: t.contiguous() for name, t in zip("qkv", qkv, strict=True)}


def with_lse(function):
    """`lse` becomes one more feature of the result."""

    def call(**arguments):
        out, lse = function(**arguments, return_lse=True)
        return torch.cat([out, lse.transpose(-1, -2)[..., None].to(out.dtype)], -1)

    return call


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (13, 50), (96, 72), (32, 128)], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_types_and_head_sizes(backend, no_tiles, dtype, sizes, causal):
    qkv = tokens(backend, dtype, 2, 200, 330, 4, 2, *sizes)
    check(qkv | {"causal": causal}, with_lse(warpmax.attention), with_lse(plain_attention))


@pytest.mark.parametrize("lengths", [(1, 1), (300, 1), (1, 300), (129, 65), (64, 2100)], ids=str)
@pytest.mark.parametrize("size", [64, 128])
def test_lengths(backend, no_tiles, lengths, size):
    check(tokens(backend, torch.bfloat16, 1, *lengths, 2, 1, size))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 16), (torch.bfloat16, 128)], ids=str)
def test_each_option(backend, request, name, dtype, size):
    options = OPTIONS[name](device=backend, dtype=dtype)
    if "softcap" not in options:
        request.getfixturevalue("no_tiles")
    check(tokens(backend, dtype, 2, 300, 272, 3, 3, size) | options)


@pytest.mark.parametrize("size", [64, 128])
def test_options_together(backend, no_tiles, size):
    options = every_option(backend, torch.bfloat16, 2, 4, 300, 272)
    options["hide"][0, 0, 200] = True
    del options["softcap"]
    arguments = tokens(backend, torch.bfloat16, 2, 300, 272, 4, 2, size) | options
    check(arguments, with_lse(warpmax.attention), with_lse(plain_attention))


@pytest.mark.parametrize("size", [64, 128])
def test_masks_that_hide_tiles(backend, no_tiles, size):
    qkv = tokens(backend, torch.bfloat16, 2, 400, 650, 4, 2, size)
    blocks = torch.rand(2, 4, 4, 6, device=backend) > 0.5
    hide = blocks.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :400, :650]
    check(qkv | {"hide": hide})
    check(qkv | {"hide_blocks": blocks, "block_size": (128, 128)})
    check(qkv | {"ranges": random_ranges(random.Random(0), (2, 4, 400), 650).to(backend)})


def test_an_additive_mask_that_is_large_enough_to_hide_tiles(backend, no_tiles):
    bias = torch.full((1030, 1030), torch.finfo(torch.bfloat16).min, device=backend).triu(1)
    bias[:200, -300:] = -torch.inf
    check(tokens(backend, torch.bfloat16, 16, 1030, 1030, 4, 2, 16) | {"bias": bias.bfloat16()})


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_tokens_that_share_a_large_part(backend, no_tiles, dtype, name):
    """The sums that the derivatives subtract from each other are then large too."""
    qkv = tokens(backend, dtype, 1, 300, 700)
    check(qkv | {name: qkv[name] + 4 * qkv[name][:, :1]})


def test_a_row_of_huge_scores_is_an_average(backend, no_tiles):
    bias = torch.zeros(70, 90, device=backend)
    bias[1], bias[2] = -torch.inf, torch.finfo(torch.bfloat16).min
    check(tokens(backend, torch.bfloat16, 1, 70, 90) | {"bias": bias})


@pytest.mark.parametrize("along", ["q", "k", "v"])
def test_one_input_varies(backend, no_tiles, along):
    check(tokens(backend, torch.float16, 2, 150, 140), along=along)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("options", [{}, {"causal": True, "dropout_p": 0.2}], ids=str)
def test_a_ragged_batch(backend, no_tiles, size, options):
    starts = [2, 140, 140, 141, 338, 345], [1, 150, 159, 300, 300, 380]
    qkv = {n: t[0] for n, t in tokens(backend, torch.bfloat16, 1, 350, 390, 4, 2, size).items()}
    for name, offsets in zip("qkv", (starts[0], starts[1], starts[1]), strict=True):
        qkv[name][: offsets[0]] = qkv[name][offsets[-1] :] = torch.nan
    packing = *(torch.tensor(offsets, device=backend) for offsets in starts), 200, 150
    factor = dropout_factor((5, 4, 200, 150), options.get("dropout_p", 0), backend)

    def ours(q, k, v):
        return warpmax.attention_varlen(q, k, v, *packing, **options)

    def plain(q, k, v):
        out = torch.zeros_like(q)
        for b, spans in enumerate(zip(*map(itertools.pairwise, starts), strict=True)):
            i, j = (slice(*span) for span in spans)
            own = factor if factor is None else factor[b, :, : len(q[i]), : len(k[j])]
            out[i] = _reference.attention(
                q[None, i], k[None, j], v[None, j], causal=bool(options), dropout_factor=own
            )[0][0]
        return out

    check(qkv, ours, plain)


def test_the_results_beside_their_tangents(backend, no_tiles):
    """The inputs are views into NaN. The gradient takes the `lse` and the seed of that one pass."""
    q, k, v = (t.requires_grad_() for t in make_qkv(backend, torch.bfloat16, 2, 300, 272, 4, 2))
    options = every_option(backend, torch.bfloat16, 2, 4, 300, 272)
    torch.manual_seed(SEED)
    (out, lse), _ = torch.func.jvp(
        lambda step: warpmax.attention(q + step, k, v, return_lse=True, **options),
        (torch.zeros_like(q),),
        (q.detach(),),
    )
    torch.manual_seed(SEED)
    alone = warpmax.attention(q, k, v, **options)
    assert_near(*(torch.autograd.grad(result, (q, k, v), q.detach()) for result in (out, alone)))
    factor = dropout_factor((2, 4, 300, 272), options.pop("dropout_p"), backend)
    with torch.no_grad():
        assert_attention((out, lse, None), q, k, v, factor, **options)


def test_a_hidden_key_may_hold_nan(backend, no_tiles):
    q, k, v = tokens(backend, torch.float16, 1, 100, 100).values()
    k[:, 70:] = torch.nan
    for options in ({"causal": True}, {"hide": torch.arange(100, device=backend) >= 70}):
        attend = functools.partial(warpmax.attention, **options)
        assert torch.func.jvp(attend, (q, k, v), (q, k, v))[1][:, :70].isfinite().all()


def test_a_jvp_is_one_kernel(backend):
    qkv = tuple(t.requires_grad_() for t in tokens(backend, torch.bfloat16, 1, 200, 200).values())
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        torch.func.jvp(warpmax.attention, qkv, qkv)
        torch.cuda.synchronize()
    (name,) = (event.name for event in profiler.events() if "warpmax::attention::" in event.name)
    assert "tangents::forward_kernel" in name


@pytest.mark.parametrize("flag", ["batch_invariant", "return_probs", "return_max_logit"])
def test_results_that_only_the_ordinary_pass_gives(backend, flag):
    qkv = tuple(tokens(backend, torch.bfloat16, 1, 150, 150).values())
    attend = functools.partial(warpmax.attention, return_lse=True, **{flag: True})
    results, tangents = torch.func.jvp(attend, qkv, qkv)
    assert all(map(torch.equal, results, attend(*qkv)))
    assert_near(tangents[:1], torch.func.jvp(warpmax.attention, qkv, qkv)[1:])


def test_the_results_graph_leaves_out_the_tangents(backend):
    q, k, v = (t.requires_grad_() for t in tokens(backend, torch.bfloat16, 1, 70, 70).values())
    step = q * 2
    step.grad_fn.register_prehook(lambda _: pytest.fail("the tangent's graph was run"))
    torch.func.jvp(lambda q: warpmax.attention(q, k, v), (q,), (step,))[0].sum().backward()
    assert q.grad.any()


def assert_near(got, want):
    """For ways of differentiating. A term that is missing shows in the norm."""
    for own, exact in zip(got, want, strict=True):
        assert (own - exact).double().norm() <= 2**-6 * exact.double().norm()


def forward_over_reverse(attend, q, k, v):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(q.clone().requires_grad_(), v)
        (first,) = torch.autograd.grad(attend(dual, k, v).square().sum(), dual)
        return forward_ad.unpack_dual(first).tangent


def reverse_over_forward(attend, q, k, v):
    with forward_ad.dual_level():
        out = attend(forward_ad.make_dual(q.requires_grad_(), v), k, v)
        return torch.autograd.grad(forward_ad.unpack_dual(out).tangent.square().sum(), q)[0]


def nested(modes):
    def differentiate(attend, q, k, v):
        def function(q):
            return attend(q, k + q, v).square()

        for mode in modes:
            function = {"f": by_jvp, "r": by_vjp}[mode](function, v)
        return function(q)

    def by_jvp(function, step):
        return lambda q: torch.func.jvp(function, (q,), (step,))[1]

    def by_vjp(function, grad):
        return lambda q: torch.func.vjp(function, q)[1](grad)[0]

    return differentiate


def hessian(attend, q, k, v):
    return torch.func.hessian(lambda x: attend(q * x[0], k, v * x[1]).square().sum())(q.new_ones(2))


def mapped_jvp(attend, q, k, v):
    def tangent(q):
        return torch.func.jvp(attend, (q, k, v), (k, v, q))[1]

    return torch.vmap(tangent)(torch.stack([q, v]))


def vectorised_jacobian(attend, q, k, v):
    return torch.autograd.functional.jacobian(
        lambda x: attend(q * x[0], k, v * x[1]),
        q.new_ones(2),
        vectorize=True,
        strategy="forward-mode",
    )


WAYS = {way.__name__: way for way in (forward_over_reverse, reverse_over_forward, hessian)}
WAYS |= {way.__name__: way for way in (mapped_jvp, vectorised_jacobian)}
WAYS |= {modes: nested(modes) for modes in ("ff", "fr", "rf", "rr", "frr", "rfr", "ffr")}


@pytest.mark.parametrize("way", WAYS)
def test_ways_of_differentiating(backend, request, way):
    """Against the same way in float64, which is held against finite differences elsewhere."""
    qkv = [t / 2 for t in tokens(backend, torch.float16, 1, 70, 70, size=16).values()]
    differentiate = functools.partial(WAYS[way], functools.partial(warpmax.attention, causal=True))
    want = differentiate(*(t.double() for t in qkv))
    if way not in ("ff", "frr", "rfr", "ffr"):  # which have two directions
        request.getfixturevalue("no_tiles")
    assert_near([differentiate(*qkv)], [want])


@pytest.mark.parametrize("route", ["sdpa", "flash_attn", "switch"])
def test_through_a_drop_in(backend, no_tiles, route):
    def ours(q, k, v, causal):
        if route == "flash_attn":
            return warpmax.flash_attn.flash_attn_func(q, k, v, causal=causal)
        owner = warpmax if route == "sdpa" else torch.nn.functional
        heads_first = (t.transpose(1, 2).contiguous() for t in (q, k, v))
        return owner.scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(1, 2)

    with warpmax.enable(attention=route == "switch", softmax=False, force=True):
        check(tokens(backend, torch.bfloat16, 2, 150, 150) | {"causal": True}, ours)


@pytest.mark.parametrize("length", [90, 0])
def test_a_longest_sequence_that_depends_on_data(backend, length):
    x = tokens(backend, torch.bfloat16, 1, 90, 90)["q"][0]

    def with_tangent(x, offsets):
        longest = offsets.diff().max().item()
        return torch.func.jvp(
            lambda x: warpmax.attention_varlen(x, x, x, offsets, offsets, longest, longest),
            (x,),
            (x,),
        )

    offsets = torch.tensor([0, length], device=backend)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        got = torch.compile(with_tangent, fullgraph=True, backend="aot_eager")(x, offsets)
    for result, want in zip(got, with_tangent(x, offsets), strict=True):
        assert torch.equal(result, want)
        assert result.any() == (length > 0)


def test_compiled_and_in_a_cuda_graph(backend, no_tiles):
    qkv = tuple(t[0] for t in tokens(backend, torch.bfloat16, 1, 150, 150).values())
    offsets = torch.tensor([0, 90, 150], device=backend)

    def attend(q, k, v):
        return warpmax.attention_varlen(q, k, v, offsets, offsets, 90, 90)

    def both(*qkv):
        return torch.func.jvp(attend, qkv, qkv)

    want = both(*qkv)
    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(*qkv), want))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = both(*qkv)
    graph.replay()
    assert all(map(torch.equal, got, want))


def test_opcheck(backend, no_tiles):
    qkv = {n: t.requires_grad_() for n, t in tokens(backend, torch.float16, 1, 20, 30).items()}
    step = torch.randn_like(qkv["q"])
    one_pass = qkv | {"tangent_q": step, "wants_lse": True, "scale": 0.1}
    torch.library.opcheck(AND_TANGENTS.overload, AND_TANGENTS.in_order(one_pass))
    second = qkv | {"wanted": "out lse k", "along_q": step[None], "grad_out": step, "scale": 0.1}
    utilities = ("test_schema", "test_faketensor")
    torch.library.opcheck(DERIVATIVE.overload, DERIVATIVE.in_order(second), test_utils=utilities)


def test_64k_tokens_take_linear_memory(backend, no_tiles):
    q = randn(1, 2**16, 1, 64, device=backend, dtype=torch.bfloat16, spread=1).requires_grad_()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    tangent = torch.func.jvp(warpmax.attention, (q, q, q), (q, q, q))[1]
    tangent.backward(q.detach())
    assert torch.cuda.max_memory_allocated() - before < 24 * q.nbytes
    last, wide = q.detach()[:, -9:].double(), q.detach().double()
    want = torch.func.jvp(plain_attention, (last, wide, wide), (last, wide, wide))[1]
    assert_near([tangent[:, -9:]], [want])
    assert q.grad.isfinite().all()
