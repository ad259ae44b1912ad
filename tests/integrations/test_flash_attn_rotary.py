"""flash-attn's rotary embeddings, against products of complex numbers."""

import pytest
import torch

from warpmax.flash_attn.layers import rotary
from warpmax.flash_attn.ops.triton.rotary import apply_rotary

either_pairing = pytest.mark.parametrize("interleaved", [False, True])


def tables(device, dtype=torch.float32, angles=3):
    turns = torch.rand(20, angles, device=device) * 6
    return turns.cos().to(dtype), turns.sin().to(dtype)


def reference(x, cos, sin, positions, interleaved=False):
    """`positions` broadcasts to the dimensions of `x` before the heads."""
    half = cos.shape[1]
    real = torch.arange(half) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else half)
    out = x.double().clone()
    factors = torch.complex(cos.double(), sin.double())[positions].unsqueeze(-2)
    products = torch.complex(out[..., real], out[..., imaginary]) * factors
    out[..., real], out[..., imaginary] = products.real, products.imag
    return out.to(x.dtype)


def assert_same(function, want_function, x, in_place):
    """In results and gradients, and in what is left in the input."""
    leaf, given = x.clone().requires_grad_(), x.clone().requires_grad_()
    got, want = function(given), want_function(leaf)
    torch.testing.assert_close(got, want)
    assert torch.equal(given, got if in_place else x)
    grad = torch.randn_like(want)
    grads = torch.autograd.grad(got, given, grad), torch.autograd.grad(want, leaf, grad)
    torch.testing.assert_close(*grads)


def offsets_and_positions(device, offsets, tokens=5):
    positions = torch.tensor(offsets).view(-1, 1) + torch.arange(tokens)
    return torch.tensor(offsets, device=device) if isinstance(offsets, list) else offsets, positions


@either_pairing
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("offsets", [0, 15, [3, 11]], ids=str)
@pytest.mark.parametrize(("dtype", "angles"), [(torch.bfloat16, 3), (torch.float64, 4)])
def test_dense(device, dtype, angles, offsets, inplace, interleaved):
    cos, sin = tables(device, dtype, angles)
    offsets, positions = offsets_and_positions(device, offsets)
    assert_same(
        lambda x: rotary.apply_rotary_emb(x, cos, sin, interleaved, inplace, offsets),
        lambda x: reference(x, cos, sin, positions, interleaved),
        torch.randn(2, 5, 2, 8, dtype=dtype, device=device),
        inplace,
    )


@pytest.mark.parametrize(
    ("offsets", "positions"), [(2, [2, 3, 4, 2, 3]), ([1, 0, 9], [1, 2, 3, 9, 10])]
)
def test_packed(device, offsets, positions):
    """The first token and the last are in no sequence."""
    cos, sin = tables(device)
    packing = torch.tensor([1, 4, 4, 6], dtype=torch.int32, device=device), 3
    offsets, _ = offsets_and_positions(device, offsets)
    assert_same(
        lambda x: rotary.apply_rotary_emb(x, cos, sin, False, True, offsets, *packing),
        lambda x: torch.cat([x[:1], reference(x[1:6], cos, sin, torch.tensor(positions)), x[6:]]),
        torch.randn(7, 2, 8, device=device),
        in_place=True,
    )


def test_positions_past_the_table_do_not_turn(device):
    x, (cos, sin) = torch.randn(1, 5, 2, 8, device=device), tables(device)
    got = rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=torch.tensor([18], device=device))
    torch.testing.assert_close(got[:, :2], reference(x[:, :2], cos, sin, torch.tensor([18, 19])))
    assert torch.equal(got[:, 2:], x[:, 2:])


def test_in_place_on_the_parts_of_one_projection(device):
    x = torch.randn(2, 5, 3, 2, 8, device=device, requires_grad=True)
    cos, sin = tables(device)

    def gradient(inplace):
        q, k, v = (x * 2).unbind(2)
        squares = v.square()  # saves a view of the memory that is written next
        q, k = (rotary.apply_rotary_emb(t, cos, sin, inplace=inplace) for t in (q, k))
        return torch.autograd.grad((q * k.flip(1) * squares * v).sum(), x)

    torch.testing.assert_close(gradient(True), gradient(False))


def test_the_conjugate_undoes_it_in_the_same_tensor(device):
    x, (cos, sin) = torch.randn(2, 5, 2, 8, device=device), tables(device)
    turned = apply_rotary(x, cos, sin, 4)
    assert apply_rotary(turned, cos, sin, 4, inplace=True, conjugate=True) is turned
    torch.testing.assert_close(turned, x)


@either_pairing
def test_the_plain_forms(device, interleaved):
    x, (cos, sin) = torch.randn(2, 5, 2, 8, device=device), tables(device, angles=4)
    rows = torch.randint(20, (2, 5))
    want = reference(x, cos, sin, rows, interleaved)
    got = rotary.apply_rotary_emb_torch(x, cos[rows], sin[rows], interleaved)
    torch.testing.assert_close(got, want)
    right_angle = reference(x, cos * 0, sin * 0 + 1, rows, interleaved)
    assert torch.equal(rotary.rotate_half(x, interleaved), right_angle)


@either_pairing
@pytest.mark.parametrize("own_tables", [False, True])
@pytest.mark.parametrize(("heads", "queries"), [((3, 2), 2), ((8,), 4)])
def test_qkv(device, heads, queries, own_tables, interleaved):
    for_q = tables(device)
    for_k = tables(device) if own_tables else for_q
    offsets, positions = offsets_and_positions(device, [3, 11])
    options = *(for_k if own_tables else (None, None)), interleaved, offsets, queries

    def want(qkv):
        q, k, v = qkv.flatten(2, -2).split([queries, 2, 2], 2)
        q, k = (reference(t, *own, positions, interleaved) for t, own in ((q, for_q), (k, for_k)))
        return torch.cat([q, k, v], 2).view_as(qkv)

    qkv = torch.randn(2, 5, *heads, 8, device=device)
    assert_same(lambda x: rotary.apply_rotary_emb_qkv_(x, *for_q, *options), want, qkv, True)


@either_pairing
@pytest.mark.parametrize("scale_base", [None, 32])
def test_the_module(device, scale_base, interleaved):
    """It was cast to bf16, which must not round the angles."""
    module = rotary.RotaryEmbedding(6, 100, interleaved, scale_base).to(device, torch.bfloat16)
    assert not module.state_dict()
    features = torch.arange(0, 6, 2, device=device).double()
    places = torch.arange(305, device=device)[:, None]
    angles = places * 100 ** (-features / 6)
    scale = ((features + 2.4) / 8.4) ** ((places - 152) / scale_base) if scale_base else 1
    qkv, positions = torch.randn(2, 5, 3, 2, 8, device=device), torch.arange(300, 305)
    q, k = (
        reference(qkv[:, :, i], angles.cos() * s, angles.sin() * s, positions, interleaved)
        for i, s in enumerate((scale, 1 / scale))
    )
    want, tolerance = torch.stack([q, k, qkv[:, :, 2]], 2), {"rtol": 1e-3, "atol": 1e-3}
    module(qkv.clone())  # its tables then have to grow
    torch.testing.assert_close(module(qkv.clone(), seqlen_offset=300), want, **tolerance)
    apart = module(qkv[:, :, 0], qkv[:, :, 1:], torch.tensor([300, 300], device=device))
    torch.testing.assert_close(apart, (q, want[:, :, 1:]), **tolerance)
    torch.testing.assert_close(qkv, want, **tolerance)


def test_the_module_trains_after_inference():
    module, x = rotary.RotaryEmbedding(8), torch.randn(1, 5, 3, 2, 8, requires_grad=True)
    with torch.inference_mode():
        module(x.clone())
    module(x.clone()).square().sum().backward()
    torch.testing.assert_close(x.grad, 2 * x)  # turning keeps lengths


def test_compiles_whole(device):
    module, x = rotary.RotaryEmbedding(6, device=device), torch.randn(2, 5, 3, 2, 8, device=device)

    def results(qkv):
        qkv = qkv * 2
        q, k, _ = module(qkv).unbind(2)
        cos, sin = module._cos_cached, module._sin_cached
        return torch.stack(
            [qkv[:, :, 0].detach(), q, rotary.apply_rotary_emb(k, cos, sin, inplace=True)]
        )

    assert_same(torch.compile(results, fullgraph=True, backend="aot_eager"), results, x, False)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(5, 2, 8)}, ValueError, r"x got shape \[5, 2, 8\]"),
        ({"x": torch.zeros(2, 5, 2, 4)}, ValueError, "half of the head size 4"),
        ({"x": torch.zeros(2, 5, 2, 8).int()}, TypeError, "x got torch.int32"),
        ({"sin": torch.zeros(20, 2)}, ValueError, "cos and sin got the shapes"),
        ({"seqlen_offsets": 16}, ValueError, "cos got 20 positions.*at least 21"),
        ({"seqlen_offsets": -1}, ValueError, "seqlen_offsets got -1"),
        ({"seqlen_offsets": torch.tensor([1])}, ValueError, "each of 2 sequences"),
        ({"x": torch.zeros(5, 2, 8), "cu_seqlens": torch.tensor([0, 5])}, ValueError, "max_seqlen"),
    ],
)
def test_bad_input(change, error, message):
    cos, sin = tables("cpu")
    with pytest.raises(error, match=message):
        rotary.apply_rotary_emb(**{"x": torch.zeros(2, 5, 2, 8), "cos": cos, "sin": sin} | change)


def test_bad_input_of_the_stacked_forms():
    x = torch.zeros(2, 5, 7, 8)
    for heads in (None, 4, 9):
        with pytest.raises(ValueError, match=f"num_heads_q={heads}"):
            rotary.apply_rotary_emb_qkv_(x, *tables("cpu"), num_heads_q=heads)
    with pytest.raises(ValueError, match="kv got shape"):
        rotary.apply_rotary_emb_kv_(x, *tables("cpu"))
    with pytest.raises(ValueError, match="max_seqlen got None"):
        rotary.RotaryEmbedding(8)(x, seqlen_offset=torch.tensor([0, 1]), num_heads_q=3)


def test_a_write_in_place_keeps_tangents_and_outer_gradients(device):
    x, step = torch.randn(2, 1, 4, 2, 4, device=device)
    angles = torch.randn(4, 2, device=device)

    def derivatives(inplace):
        def turn(x):
            return rotary.apply_rotary_emb(x * 1, angles.cos(), angles.sin(), inplace=inplace)

        def inner(x):
            return torch.func.grad(lambda weight: (turn(x) * weight).sin().sum())(step).sum()

        return torch.func.jvp(turn, (x,), (step,)), torch.func.grad(inner)(x)

    torch.testing.assert_close(derivatives(True), derivatives(False))
