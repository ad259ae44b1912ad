"""Results and gradients against `torch.softmax` in float64, over lengths, options and layouts."""

import pytest
import torch
from accuracy import ALL_TYPES, HALF_TYPES, TUNED_TYPES, check_softmax, randn, random_mask

import warpmax

# Around the capacity of every warp, block and cluster shape, and past them all.
LENGTHS = [
    *(1, 2, 7, 8, 9, 24, 32, 33, 64, 65, 72, 96, 128, 136, 192, 197, 256, 264, 384, 512, 520, 768),
    *(781, 1024, 1032, 1500, 2048, 4096, 4099, 8192, 16384, 16392, 50257, 131072, 262144, 270001),
]


def option_sets(b, h, q, k, dtype, device):
    hide = random_mask(b, 1, q, k, device=device)
    bias = randn(1, h, q, k, device=device, dtype=dtype)
    return {
        "scaled": {"scale": 0.125},
        "causal": {"scale": 0.7, "causal": True},
        "hide": {"hide": hide},
        "bias and dropout": {"bias": bias, "dropout_p": 0.1},
        "hide, key bias and window": {"hide": hide, "bias": bias[0, :, :1], "window": (k // 3, 1)},
        "softcap": {"softcap": 4.0, "causal": True},
        "ALiBi and hide": {"alibi_slopes": torch.rand(h, device=device) / k, "hide": hide},
        "bias": {"bias": bias},
        "everything": {
            "scale": -0.5,
            "softcap": 4.0,
            "bias": bias.float(),
            "alibi_slopes": torch.rand(b, h, device=device) / k,
            "hide": hide,
            "causal": True,
            "window": (k // 2, None),
            "sink": randn(h, device=device),
            "dropout_p": 0.25,
        },
    }


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
@pytest.mark.parametrize("keys", LENGTHS)
def test_lengths(device, dtype, keys):
    shape = (2, 3, 5, keys) if keys <= 4099 else (2, 1, 2, keys)
    x = randn(*shape, device=device, dtype=dtype)
    for options in option_sets(*shape, dtype, device).values():
        check_softmax(x, **options)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("keys", [5, 64, 197, 512, 1500, 16392, 140001])
def test_half_in_float_out(device, dtype, keys):
    x = randn(2, 2, 3, keys, device=device, dtype=dtype)
    for options in option_sets(*x.shape, dtype, device).values():
        check_softmax(x, dtype=torch.float32, **options)


@pytest.mark.parametrize("source", ALL_TYPES, ids=str)
@pytest.mark.parametrize("target", ALL_TYPES, ids=str)
def test_any_result_type(device, source, target):
    x = randn(3, 70, device=device, dtype=source).requires_grad_()
    y = warpmax.softmax(x, dtype=target, bias=x.detach()[0])
    want = torch.softmax(x.double() + x.detach()[0].double(), -1)
    assert y.dtype == target
    rtol = {torch.float64: 1e-13, torch.float32: 2e-5}.get(target, torch.finfo(target).eps)
    torch.testing.assert_close(y.double(), want, rtol=rtol, atol=torch.finfo(target).tiny)
    assert torch.autograd.grad(y[0, 0], x)[0].dtype == source


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 40), (40, 1), (13, 70), (70, 13), (130, 130)])
@pytest.mark.parametrize(
    "band",
    [
        {"causal": True},
        {"window": (0, 0)},
        {"window": (9, None)},
        {"window": (None, 9)},
        {"window": (3, 20), "causal": True},
        {"window": (2**62, 2**62)},
    ],
    ids=str,
)
def test_bands(device, align, queries, keys, band):
    x = randn(2, queries, keys, device=device, dtype=torch.bfloat16)
    check_softmax(x, align=align, **band)
    check_softmax(x, align=align, alibi_slopes=torch.tensor([0.5, 0.01], device=device), **band)


@pytest.mark.parametrize("scale", [0.0, -1.5, 1e-30, 1e4, 1 / 3, 2])
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
def test_scales_keep_minus_infinity_hidden(device, dtype, scale):
    x = randn(4, 50, device=device, dtype=dtype, spread=1.0)
    x[:, ::3] = -torch.inf
    check_softmax(x, scale=scale)


@pytest.mark.parametrize("keys", [24, 197, 4104])
@pytest.mark.parametrize("pattern", range(16))
def test_every_broadcast_pattern(device, keys, pattern):
    full = (3, 2, 37, keys)
    shape = [size if pattern >> dim & 1 else 1 for dim, size in enumerate(full)]
    x = randn(*full, device=device, dtype=torch.float16)
    bias = randn(*shape, device=device, dtype=torch.float16)
    check_softmax(x, bias=bias, hide=random_mask(*shape, device=device), scale=0.5)
    check_softmax(x, bias=bias, causal=True, scale=0.0)
    check_softmax(x, bias=bias.float(), sink=randn(2, device=device), causal=True, scale=0.0)


def test_shared_rows_are_visited_in_runs(device):
    """Large enough for the GPU to reorder rows, with a last run that is not full."""
    x = randn(2, 3, 701, 1100, device=device, dtype=torch.bfloat16)
    check_softmax(x, hide=random_mask(2, 1, 701, 1100, device=device))
    check_softmax(x, bias=x[:1].clone(), dropout_p=0.1, causal=True)


@pytest.mark.parametrize("shape", [(), (9,), (4, 9), (2, 3, 2, 4, 9), (2, 3, 4, 2, 3, 9)], ids=str)
def test_ranks(device, shape):
    x = randn(*shape, device=device)
    alternate = [
        size if dim % 2 == len(shape) % 2 - 1 or dim == len(shape) - 1 else 1
        for dim, size in enumerate(shape)
    ]
    others = [1 if dim == 1 else size for dim, size in enumerate(shape)]
    heads = shape[-3] if len(shape) >= 3 else 1
    check_softmax(x)
    check_softmax(
        x,
        hide=random_mask(*alternate, device=device),
        bias=randn(*others, device=device),
        sink=randn(heads, device=device),
        alibi_slopes=torch.rand(heads, device=device),
        dropout_p=0.3,
    )


@pytest.mark.parametrize("shape", [(0,), (0, 5), (5, 0), (2, 0, 3, 4), (0, 2, 3, 4)], ids=str)
def test_empty(device, shape):
    x = torch.empty(shape, device=device)
    heads = shape[-3] if len(shape) >= 3 else 1
    check_softmax(x, causal=True)
    check_softmax(x, bias=randn(shape[-1], device=device), sink=randn(heads, device=device))
    assert warpmax.softmax_(x) is x


@pytest.mark.parametrize("keys", [64, 197, 2048])
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
def test_every_alignment(device, dtype, keys):
    def shifted(tensor, by):
        storage = tensor.new_zeros(tensor.numel() + by)
        return storage[by:].view_as(tensor).copy_(tensor)

    x, bias, grad = (randn(3, 5, keys, device=device, dtype=dtype) for _ in range(3))
    hide = random_mask(5, keys, device=device)
    want = check_softmax(x, bias=bias, hide=hide, grad=grad)
    for by in range(1, 8):
        for moved in ((shifted(x, by), bias, hide), (x, shifted(bias, by), shifted(hide, 8 - by))):
            y = check_softmax(moved[0], bias=moved[1], hide=moved[2], grad=shifted(grad, by))
            torch.testing.assert_close(y, want)


@pytest.mark.parametrize("dim", [0, 1, 2, 3, -2, -4])
def test_other_dimensions(device, dim):
    x = randn(3, 4, 5, 6, device=device, dtype=torch.float64).requires_grad_()
    bias = randn(4, 1, 6, device=device, dtype=torch.float64).requires_grad_()
    hide = torch.eye(5, 6, device=device).bool() & random_mask(3, 4, 1, 1, device=device, share=0.1)
    y = warpmax.softmax(x, dim, scale=0.3, hide=hide, bias=bias)
    want = torch.softmax((x * 0.3 + bias).masked_fill(hide, -torch.inf), dim)
    assert y.is_contiguous()
    torch.testing.assert_close(y, want)
    grad = torch.randn_like(y)
    torch.testing.assert_close(*(torch.autograd.grad(out, (x, bias), grad) for out in (y, want)))


def test_uint8_hides_on_any_nonzero_value(device):
    hide = torch.randint(0, 256, (7, 203), device=device, dtype=torch.uint8)
    check_softmax(randn(7, 203, device=device), hide=hide * random_mask(7, 203, device=device))


def test_shorthands(device):
    x = randn(2, 3, 20, 20, device=device, dtype=torch.float16).requires_grad_()
    mask = random_mask(2, 1, 20, 20, device=device)
    for y, options in [
        (warpmax.scaled_softmax(x, 0.5), {}),
        (warpmax.scaled_masked_softmax(x, mask, 0.5), {"hide": mask}),
        (warpmax.scaled_upper_triang_masked_softmax(x, 0.5), {"causal": True}),
    ]:
        assert y.requires_grad
        assert torch.equal(y, check_softmax(x, scale=0.5, **options))


@pytest.mark.parametrize("keys", [197, 50257])
def test_bitwise_repeatable(device, keys):
    x = randn(4, 2, 9, keys, device=device).requires_grad_()
    bias, sink = (randn(size, device=device).requires_grad_() for size in (keys, 2))
    grad = torch.randn_like(x)

    def run():
        torch.manual_seed(1)
        y = warpmax.softmax(x, bias=bias, sink=sink, dropout_p=0.1)
        return y, *torch.autograd.grad(y, (x, bias, sink), grad)

    first = run()
    for _ in range(5):
        assert all(map(torch.equal, run(), first))
