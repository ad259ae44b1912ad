"""flash-attn's low-level forward and backward pass, as ring-flash-attn and diffusers call them."""

import inspect

import pytest
import torch
from attention_accuracy import assert_attention, make_qkv
from attention_gradient_accuracy import assert_gradients

from warpmax import flash_attn
from warpmax.flash_attn import flash_attn_interface as interface

PLAIN = {
    "dropout_p": 0,
    "softmax_scale": 0.2,
    "causal": False,
    "window_size_left": -1,
    "window_size_right": -1,
    "softcap": 0.0,
    "alibi_slopes": None,
}
SCORES = " ".join(PLAIN)
SIDES = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
TENSORS = "dout q k v out softmax_lse dq dk dv"


def packing(device):
    starts = torch.tensor([[0, 70, 70, 100], [0, 90, 95, 150]], dtype=torch.int32, device=device)
    return dict(zip(SIDES.split(), (*starts, 70, 90), strict=True))


def forward(q, k, v, **options):
    form = "varlen_forward" if q.dim() == 3 else "forward"
    arguments = PLAIN | {"return_softmax": False} | options
    return getattr(interface, f"_flash_attn_{form}")(q, k, v, **arguments)


def backward(dout, q, k, v, out, lse, **options):
    """The gradients by name, from buffers with gaps that hold NaN, and the returned rows."""
    form = "varlen_backward" if q.dim() == 3 else "backward"
    buffers = [
        t.new_full((2, *t.shape), torch.nan).movedim(0, -2).contiguous()[..., 0, :]
        for t in (q, k, v)
    ]
    arguments = dict(zip(TENSORS.split(), (dout, q, k, v, out, lse, *buffers), strict=True))
    arguments |= PLAIN | {"deterministic": True} | options
    rows = getattr(interface, f"_flash_attn_{form}")(**arguments)
    return dict(zip("qkv", buffers, strict=True)), rows


@pytest.mark.parametrize(
    ("form", "names"),
    [
        ("forward", f"q k v {SCORES} return_softmax"),
        (
            "varlen_forward",
            f"q k v {SIDES} {SCORES} return_softmax block_table leftpad_k seqused_k zero_tensors"
            " num_splits",
        ),
        ("backward", f"{TENSORS} {SCORES} deterministic rng_state"),
        ("varlen_backward", f"{TENSORS} {SIDES} {SCORES} deterministic rng_state zero_tensors"),
    ],
)
def test_signatures_as_ring_flash_attn_reads_them(form, names):
    for prefix in ("", "_wrapped"):
        function = getattr(interface, f"{prefix}_flash_attn_{form}")
        assert inspect.isfunction(function)
        assert inspect.getfullargspec(function).args == names.split()


@pytest.mark.parametrize("dropout_p", [0, 0.17])
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_passes_are_those_of_the_function(backend, dtype, ragged, dropout_p):
    qkv = make_qkv(backend, dtype, 1, 100, 150, heads=4, key_heads=2)
    qkv, sides = ([t[0] for t in qkv], packing(backend)) if ragged else (qkv, {})
    options = sides | {"dropout_p": dropout_p, "softmax_scale": 0.3, "softcap": 5.0}
    options |= {"causal": True, "alibi_slopes": torch.rand(4, device=backend) / 16}
    function = flash_attn.flash_attn_varlen_func if ragged else flash_attn.flash_attn_func
    leaves = [t.detach().requires_grad_() for t in qkv]
    torch.manual_seed(1)
    want = function(
        *leaves, window_size=(40, -1), deterministic=True, return_attn_probs=True, **options
    )
    torch.manual_seed(1)
    *got, rng_state = forward(*qkv, window_size_left=40, return_softmax=True, **options)
    torch.testing.assert_close(got, want, rtol=0, atol=0)

    out, lse, _ = got
    dout, generators = torch.randn_like(out), torch.get_device_module(backend)
    state = getattr(generators, "get_rng_state", torch.get_rng_state)
    before = state()
    grads, rows = backward(
        dout, *qkv, out, lse, window_size_left=40, rng_state=rng_state, **options
    )
    assert torch.equal(state(), before)
    for grad, exact in zip(grads.values(), torch.autograd.grad(want[0], leaves, dout), strict=True):
        atol = 16 * torch.finfo(torch.float32).eps + torch.finfo(dtype).eps
        torch.testing.assert_close(grad, exact, rtol=0, atol=atol * exact.abs().max().item())
    dots = (dout.float() * out).sum(-1).transpose(-1, -2)
    torch.testing.assert_close(rows, dots, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_blocks_of_keys_join_as_in_a_ring(backend, dtype):
    q, k, v = make_qkv(backend, dtype, 2, 70, 140, heads=4, key_heads=2)
    blocks = [(k[:, :70], v[:, :70], False), (k[:, 70:], v[:, 70:], True)]
    parts = [forward(q, keys, values, causal=causal)[:2] for keys, values, causal in blocks]
    lse = torch.logaddexp(*(part[1] for part in parts)).mT.contiguous().mT  # as a ring lays it out
    out = sum(own * (own_lse - lse).exp().mT[..., None] for own, own_lse in parts).to(dtype)
    dout = torch.randn_like(out)
    first, second = (backward(dout, q, *kv, out, lse, causal=causal)[0] for *kv, causal in blocks)
    got = {name: torch.cat([first[name], second[name]], 1) for name in "kv"}
    assert_gradients(
        [got | {"q": first["q"] + second["q"]}], [dout], q, k, v, scale=0.2, causal=True
    )


@pytest.mark.parametrize("used", [None, [60, 5, 50]])
def test_keys_between_leftpad_and_seqused(device, used):
    q, k, v = make_qkv(device, torch.float32, 1, 100, 150)
    options = packing(device) | {"leftpad_k": torch.tensor([7, 5, 20], device=device).int()}
    options |= {"seqused_k": used and torch.tensor(used, device=device).int(), "causal": True}
    out, lse, probs, _ = forward(q[0], k[0], v[0], dropout_p=0.25, return_softmax=True, **options)
    last_keys = (60, 145) if used else (90, 150)
    spans = (0, slice(70), slice(7, last_keys[0])), (2, slice(70, 100), slice(115, last_keys[1]))
    for index, rows, keys in spans:
        qkv = q[:, rows], k[:, keys], v[:, keys]
        factor = (probs[index, None, :, : qkv[0].shape[1], : qkv[1].shape[1]] > 0) / 0.75
        results = out[None, rows], lse[None, :, rows], None
        assert_attention(results, *qkv, factor, scale=0.2, causal=True)


def test_tokens_in_no_sequence_get_zeros(device):
    q, k, v = (t[0] for t in make_qkv(device, torch.float16, 1, 110, 160))
    options = packing(device) | {"zero_tensors": True}
    out, lse, _, _ = forward(q, k, v, **options)
    grads, rows = backward(torch.randn_like(out), q, k, v, out, lse, **options)
    assert not any(t[-10:].any() for t in (out, rows.T, *grads.values()))


def test_autocast_changes_neither_pass(device):
    qkv = make_qkv(device, torch.float16, 1, 9, 9)
    with torch.autocast(device, torch.bfloat16):
        out, lse, _, _ = forward(*qkv)
        got = backward(out, *qkv, out, lse, dk=None)[0]
    assert torch.equal(out, forward(*qkv)[0])
    assert torch.equal(got["q"], backward(out, *qkv, out, lse)[0]["q"])


def test_compiles_whole(device):
    def both(q, k, v):
        out, lse, _, rng_state = forward(q, k, v, dropout_p=0.25)
        return out, backward(out, q, k, v, out, lse, dropout_p=0.25, rng_state=rng_state)

    qkv = make_qkv(device, torch.float32, 2, 9, 12)
    out, (grads, _) = torch.compile(both, fullgraph=True, backend="aot_eager")(*qkv)
    # `out` is linear in v, so this holds only if both passes had one dropout mask.
    torch.testing.assert_close((grads["v"] * qkv[2]).sum(), out.square().sum())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dropout_p": 0.1}, ValueError, "rng_state got None"),
        ({"dropout_p": 0.1, "rng_state": torch.get_rng_state()}, ValueError, "rng_state got shape"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p got -0.1"),
        ({"dq": torch.zeros(2, 5, 2, 8)}, ValueError, r"dq got shape \[2, 5, 2, 8\]"),
        ({"dv": torch.zeros(1, 5, 2, 8).half()}, ValueError, "dv got .* torch.float16"),
        ({"softmax_lse": torch.zeros(1, 5, 2)}, ValueError, r"lse got shape \[1, 5, 2\]"),
        ({"softmax_lse": torch.zeros(1, 2, 5).long()}, TypeError, "softmax_lse got torch.int64"),
        ({"softmax_lse": None}, TypeError, "softmax_lse got NoneType"),
        ({"softmax_scale": None}, TypeError, "scale got NoneType"),
    ],
)
def test_bad_input_of_the_backward_pass(change, error, message):
    x = torch.zeros(1, 5, 2, 8)
    with pytest.raises(error, match=message):
        backward(x, x, x, x, x, torch.zeros(1, 2, 5), **change)


def test_the_backward_pass_refuses_to_be_differentiated():
    x = torch.randn(1, 5, 2, 8, requires_grad=True)
    dq = torch.empty_like(x)
    backward(x, x, x, x, x, torch.zeros(1, 2, 5), dq=dq)
    with pytest.raises(NotImplementedError, match="no derivative"):
        dq.sum().backward()


def test_bad_input_of_the_forward_pass():
    qkv = [t[0] for t in make_qkv("cpu", torch.float32, 1, 100, 150)]
    with pytest.raises(ValueError, match=r"\[pages, page_size, heads, size\]"):
        forward(*qkv, **packing("cpu"), block_table=torch.zeros(3, 1).int())
    with pytest.raises(ValueError, match=r"leftpad_k got shape \[2\]"):
        forward(*qkv, **packing("cpu"), leftpad_k=torch.zeros(2).int())
