"""Forward mode, second derivatives, and the gradients of the slopes and through `probs`."""

import pytest
import torch
from accuracy import SEED, randn, widened
from attention_accuracy import dropout_factor, make_qkv
from attention_cases import OPTIONS, every_option
from derivative_accuracy import assert_within_the_bound
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import warpmax
from warpmax import _reference
from warpmax._derivatives import tiles
from warpmax._derivatives.attention_op import DERIVATIVE
from warpmax._derivatives.names import INPUTS
from warpmax._ops.attention import DROPOUT_FACTORS


@pytest.fixture(params=["whole", "in tiles"])
def tiling(request, monkeypatch):
    if request.param == "in tiles":
        monkeypatch.setattr(tiles, "MOST_SCORES", 48)


def small_qkv(device, dtype=torch.float64, batch=2):
    qkv = make_qkv(device, dtype, batch, 5, 6, 4, 2, size=3)
    return {name: t.contiguous() for name, t in zip("qkv", qkv, strict=True)}


def of_inputs(function, arguments, **flags):
    """The function of its differentiable arguments alone, and those."""
    names = [name for name in INPUTS if name in arguments]

    def call(*inputs):
        torch.manual_seed(SEED)
        return function(**arguments | dict(zip(names, inputs, strict=True)), **flags)

    return call, tuple(arguments[name].detach().requires_grad_() for name in names)


def assert_against_differences(call, inputs):
    assert gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(call, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_every_option_against_finite_differences(device, tiling):
    options = widened(every_option(device, torch.float64, 2, 4, 5, 6)) | {"window": (3, None)}
    options["hide"][0, 0, 1] = True
    arguments = small_qkv(device) | options
    flags = {"return_lse": True, "return_probs": True}
    assert_against_differences(*of_inputs(warpmax.attention, arguments, **flags))


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
def test_a_ragged_batch_against_finite_differences(device, tiling, align):
    def integers(*values):
        return torch.tensor(values, device=device)

    arguments = {name: t.flatten(0, 1) for name, t in small_qkv(device).items()} | {
        "cu_seqlens_q": integers(1, 4, 4, 5, 10),
        "cu_seqlens_k": integers(0, 5, 7, 7, 12),
        "seqused_k": integers(3, 2, 0, 9),
        "max_seqlen_q": 4,
        "max_seqlen_k": 4,
        "alibi_slopes": torch.rand(4, 4, device=device, dtype=torch.float64),
        "sink": randn(4, device=device, dtype=torch.float64),
    }
    options = {"causal": True, "align": align, "softcap": 3.0, "dropout_p": 0.3}
    assert_against_differences(*of_inputs(warpmax.attention_varlen, arguments, **options))


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_against_the_reference(device, name, monkeypatch):
    monkeypatch.setattr(tiles, "MOST_SCORES", 272 * 110)
    qkv = make_qkv(device, torch.float32, 2, 300, 272, 3, 3, size=8)
    options = OPTIONS[name](device=device, dtype=torch.float32)
    assert_within_the_bound({n: t.contiguous() for n, t in zip("qkv", qkv, strict=True)} | options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_against_the_reference(device, dtype):
    qkv = make_qkv(device, dtype, 2, 70, 90, 4, 2, size=16)
    arguments = {name: t.contiguous() for name, t in zip("qkv", qkv, strict=True)}
    assert_within_the_bound(arguments | every_option(device, dtype, 2, 4, 70, 90))


def test_a_tile_has_the_kernels_dropout_mask(device):
    want = dropout_factor((3, 2, 50, 200), 0.3, device)
    torch.manual_seed(SEED)
    seed = torch.randint(2**63 - 1, (), device=device)
    tile = {"first": [1, 1, 7, 61], "size": [2, 1, 42, 133], "dtype": torch.float64}
    got = DROPOUT_FACTORS.dispatch({"seed": seed, "dropout_p": 0.3, **tile})["factors"]
    torch.testing.assert_close(got, want[1:, 1:, 7:49, 61:194])


def reference(q, k, v, **options):
    return _reference.attention(q, k, v, **options)[0]


@pytest.mark.parametrize(
    "modes", ["ff", "fr", "rf", "rr", "rrr", "frr", "rfr", "ffr", "rrf", "fff", "rff"]
)
def test_torch_func_nests_in_any_order(device, modes):
    q, k, v = small_qkv(device, batch=1).values()
    sink = randn(4, device=device, dtype=torch.float64)

    def nested(attend):
        def function(x):
            return attend(q * x[0], k + x[1] * k.flip(1), v * x[0], sink=sink * x[1], causal=True)

        def total(x):
            return function(x).sin().sum()

        for mode in reversed(modes):
            total = {"f": torch.func.jacfwd, "r": torch.func.jacrev}[mode](total)
        return total(torch.tensor([0.7, -0.4], device=device, dtype=torch.float64))

    torch.testing.assert_close(nested(warpmax.attention), nested(reference))


def test_the_fifth_derivative(device):
    q, k, v = small_qkv(device, batch=1).values()

    def fifth(attend):
        result = attend(q.requires_grad_(), k, v)
        for _ in range(5):
            (result,) = torch.autograd.grad(result.sum(), q, create_graph=True)
        return result

    torch.testing.assert_close(fifth(warpmax.attention), fifth(reference))


def test_a_vectorised_hessian_by_the_sink(device):
    q, k, v = small_qkv(device).values()
    sink = randn(4, device=device, dtype=torch.float64)
    got, want = (
        torch.autograd.functional.hessian(
            lambda sink, attend=attend: attend(q, k, v, sink=sink).sin().sum(), sink, vectorize=True
        )
        for attend in (warpmax.attention, reference)
    )
    torch.testing.assert_close(got, want)


def test_hidden_rows_and_huge_scores(device):
    """A row of `finfo.min` is an average, though its `lse` rounds to that number."""
    q, k, v = small_qkv(device, torch.float32).values()
    bias = torch.zeros(5, 6, device=device)
    bias[1], bias[2] = -torch.inf, torch.finfo(torch.float32).min
    step = torch.ones_like(bias).index_fill(0, bias.new_ones(1).long(), torch.nan)
    _, (out, lse) = torch.func.jvp(
        lambda bias: warpmax.attention(q, k, v, bias=bias, return_lse=True), (bias,), (step,)
    )
    assert out.abs().max() < 1e-5
    torch.testing.assert_close(lse, step[:, 0].nan_to_num().expand_as(lse))


@pytest.mark.parametrize("shape", [(0, 5, 6), (2, 0, 6), (2, 5, 0)], ids=str)
def test_empty_calls(device, shape):
    q, k, v = make_qkv(device, torch.float64, *shape, 2, 1, size=3)
    sink = randn(2, device=device, dtype=torch.float64)
    _, (out, lse) = torch.func.jvp(
        lambda sink: warpmax.attention(q, k, v, sink=sink, return_lse=True), (sink,), (sink,)
    )
    torch.testing.assert_close((out, lse), (torch.zeros_like(q), sink[:, None].expand_as(lse)))


def test_sequences_keep_their_nans_to_themselves(device):
    q, k, v = (t.flatten(0, 1) for t in small_qkv(device).values())
    k[6:], v[6:] = torch.nan, torch.nan
    offsets = torch.tensor([0, 5, 8], device=device), torch.tensor([0, 6, 12], device=device)
    _, tangent = torch.func.jvp(
        lambda q: warpmax.attention_varlen(q, k, v, *offsets, 5, 6), (q,), (q,)
    )
    assert tangent[:5].isfinite().all()
    assert tangent[5:8].isnan().all()
    assert not tangent[8:].any()


def test_no_tensor_grows_with_the_square(device, monkeypatch):
    monkeypatch.setattr(tiles, "MOST_SCORES", 2**16)
    q = randn(1, 1024, 1, 8, device=device).requires_grad_()
    sizes, run = [], DERIVATIVE.overload

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, keywords=None):
            if op is run:  # with this mode, which would otherwise see only the whole op
                with self:
                    return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments)
            result = op(*arguments, **keywords or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    with Sizes():
        out = warpmax.attention(q, q, q, dropout_p=0.1)
        (first,) = torch.autograd.grad(out.sum(), q, create_graph=True)
        first.square().sum().backward()
    assert max(sizes) == 2**16


def test_checkpointing_and_autocast_leave_it_alone(device):
    q, k, v = (t.requires_grad_() for t in small_qkv(device, torch.bfloat16).values())

    def loss(q):
        with forward_ad.dual_level():
            out = warpmax.attention(forward_ad.make_dual(q, q.detach()), k, v, dropout_p=0.2)
            return forward_ad.unpack_dual(out).tangent.float().square().sum()

    torch.manual_seed(SEED)
    want = torch.autograd.grad(loss(q), (q, k, v))
    torch.manual_seed(SEED)
    with torch.autocast(device, torch.bfloat16):
        got = torch.autograd.grad(checkpoint(loss, q, use_reentrant=False), (q, k, v))
    assert all(map(torch.equal, got, want))


def test_compiled(device):
    q, k, v = small_qkv(device, torch.float32).values()
    slopes = torch.rand(4, device=device, requires_grad=True)

    def loss(q, slopes):
        out, probs = warpmax.attention(q, k, v, alibi_slopes=slopes, return_probs=True)
        return out.square().sum() + probs.square().sum()

    def tangent(q):
        def layer(q):
            return warpmax.softmax(q) + warpmax.attention(q, k, v, causal=True)

        return torch.func.jvp(layer, (q,), (q,))[1]

    torch.compiler.reset()
    options = {"fullgraph": True, "backend": "aot_eager"}
    torch.testing.assert_close(torch.compile(tangent, **options)(q), tangent(q))
    inputs = q.requires_grad_(), slopes
    got = torch.autograd.grad(torch.compile(loss, dynamic=True, **options)(*inputs), inputs)
    torch.testing.assert_close(got, torch.autograd.grad(loss(*inputs), inputs))


def test_opcheck(device):
    arguments = {name: t.requires_grad_() for name, t in small_qkv(device).items()}
    arguments |= {
        "wanted": "out k",
        "along_q": torch.randn_like(arguments["q"])[None],
        "grad_out": arguments["q"],
    }
    torch.library.opcheck(DERIVATIVE.overload, DERIVATIVE.in_order(arguments))


@pytest.mark.parametrize("drop_in", ["sdpa", "flash_attn"])
def test_through_a_drop_in(device, drop_in):
    def sdpa(q, k, v):
        heads_first = (t.transpose(1, 2) for t in (q, k, v))
        return warpmax.scaled_dot_product_attention(*heads_first, None, 0.3, True, enable_gqa=True)

    def flash_attn(q, k, v):
        return warpmax.flash_attn.flash_attn_func(q, k, v, 0.3, causal=True)

    function = {"sdpa": sdpa, "flash_attn": flash_attn}[drop_in]
    assert_against_differences(*of_inputs(function, small_qkv(device)))
