"""`warpmax.scaled_dot_product_attention` against PyTorch's."""

import pytest
import torch
from attention_accuracy import assert_attention, make_qkv
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import warpmax

ours = warpmax.scaled_dot_product_attention


def pytorchs(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*arguments, **options)


def inputs(device, query=(2, 4), key=(2, 4), value=None, queries=5, keys=7):
    shapes = (*query, queries, 8), (*key, keys, 8), (*(value or key), keys, 6)
    return [torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes]


def assert_like_pytorch(*arguments, **options):
    got, want = ours(*arguments, **options), pytorchs(*arguments, **options)
    torch.testing.assert_close(got, want)
    leaves, grad = [t for t in arguments if t.requires_grad], torch.randn_like(want)
    torch.testing.assert_close(*(torch.autograd.grad(out, leaves, grad) for out in (got, want)))


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 7), (7, 3), (1, 4)])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.7}], ids=str)
def test_options(device, queries, keys, options):
    assert_like_pytorch(*inputs(device, queries=queries, keys=keys), **options)


@pytest.mark.parametrize(
    ("query", "key", "value", "enable_gqa"),
    [
        ((), (), (), False),
        ((4,), (4,), (4,), False),
        ((3, 2, 4), (3, 2, 4), (3, 2, 4), False),
        ((2, 4), (1, 4), (2, 1), False),
        ((2, 4), (2, 1), (2, 1), False),
        ((1, 1), (2, 4), (2, 4), False),
        ((2, 4), (), (), False),
        ((0, 4), (0, 4), (0, 4), False),
        ((2, 4), (2, 2), (2, 2), True),
        ((2, 6), (2, 2), (1, 3), True),
        ((3, 2, 4), (2,), (2,), True),
    ],
)
def test_leading_dimensions(device, query, key, value, enable_gqa):
    assert_like_pytorch(*inputs(device, query, key, value), enable_gqa=enable_gqa)


@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        ((2, 4), (5, 7)),
        ((2, 4), (2, 1, 1, 7)),
        ((2, 4), (4, 5, 7)),
        ((4,), (4, 1, 7)),
        ((3, 2, 4), (3, 1, 1, 5, 7)),
        ((3, 2, 4), (2, 4, 1, 7)),
    ],
)
def test_masks(device, leading, shape):
    qkv = inputs(device, leading, leading)
    added = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    assert_like_pytorch(*qkv, added)
    assert_like_pytorch(*qkv, added > 0)
    assert_like_pytorch(*qkv, torch.zeros_like(added, dtype=torch.bool))


def test_an_expanded_mask_stays_small(attention_calls):
    keep = torch.rand(2, 1, 1, 7) > 0.3
    assert_like_pytorch(*inputs("cpu"), keep.expand(2, 4, 5, 7))
    assert attention_calls[0].hide.shape == keep.shape


def test_a_mask_and_the_causal_rule_combine(device):
    qkv, keep = inputs(device), torch.rand(5, 7, device=device) > 0.3
    torch.testing.assert_close(ours(*qkv, keep, is_causal=True), pytorchs(*qkv, keep.tril()))


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_causal_bias(device, bias, diagonal):
    qkv, keep = inputs(device), torch.ones(5, 7, dtype=torch.bool, device=device).tril(diagonal)
    torch.testing.assert_close(ours(*qkv, bias(5, 7)), pytorchs(*qkv, keep))


def test_half_precision(backend):
    q, k, v = make_qkv(backend, torch.bfloat16, 2, 130, 200, heads=4, key_heads=2)
    out = ours(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True, enable_gqa=True)
    assert_attention((out.transpose(1, 2), None, None), q, k, v, causal=True, align="top_left")


def test_dropout(device):
    qkv = inputs(device)
    torch.manual_seed(1)
    want = warpmax.attention(*(t.transpose(1, 2) for t in qkv), dropout_p=0.5).transpose(1, 2)
    torch.manual_seed(1)
    assert torch.equal(ours(*qkv, None, 0.5), want)


def test_compiles_whole():
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="eager")
    for leading in ((2, 4), (3, 2, 4)):
        qkv, keep = inputs("cpu", leading, leading), torch.rand(2, 1, 5, 7) > 0.3
        torch.testing.assert_close(compiled(*qkv, keep), pytorchs(*qkv, keep))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": [1.0]}, TypeError, "query got list"),
        ({"value": torch.zeros(6)}, ValueError, r"value got shape \[6\]"),
        ({"key": torch.zeros(2, 2, 7, 8)}, ValueError, "enable_gqa=True"),
        ({"key": torch.zeros(2, 3, 7, 8), "enable_gqa": True}, ValueError, "must divide"),
        ({"attn_mask": torch.ones(5, 7, dtype=torch.uint8)}, TypeError, "True = keep"),
        ({"attn_mask": torch.ones(2, 7)}, ValueError, r"attn_mask got shape \[2, 7\]"),
        ({"attn_mask": causal_upper_left(5, 5)}, ValueError, "CausalBias for the lengths"),
        ({"attn_mask": causal_upper_left(5, 7), "is_causal": True}, ValueError, "is_causal got"),
        ({"is_causal": 1}, TypeError, "is_causal got int"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p got 1.5"),
    ],
)
def test_bad_input(change, error, message):
    arguments = dict(zip(("query", "key", "value"), inputs("cpu"), strict=True))
    with pytest.raises(error, match=message):
        ours(**{**arguments, **change})


def test_takes_tensors_for_numbers_as_pytorch_does():
    q = torch.randn(1, 2, 5, 8)
    numbers = {"scale": torch.tensor(0.25), "dropout_p": torch.tensor(0.0)}
    want = torch.nn.functional.scaled_dot_product_attention(q, q, q, **numbers)
    torch.testing.assert_close(warpmax.scaled_dot_product_attention(q, q, q, **numbers), want)


@pytest.mark.parametrize("shape", [(2, 4, 4, 8), (4, 4, 8)])
def test_a_compiled_function_may_return_the_result_and_its_detached_twin(device, shape):
    def layer(q):
        out = warpmax.scaled_dot_product_attention(q, q, q)
        return out, out.detach()

    q = torch.randn(shape, device=device, requires_grad=True)
    torch.compiler.reset()
    got = torch.compile(layer, fullgraph=True, backend="aot_eager")(q)
    torch.testing.assert_close(got, layer(q))
