"""Attention's gradients against float64, with the sums added in any order and in a fixed one."""

import math

import pytest
import torch
from accuracy import ALL_TYPES, HALF_TYPES, randn, random_mask
from attention_accuracy import make_qkv
from attention_cases import OPTIONS, every_option
from attention_gradient_accuracy import assert_gradients, check_gradients, gradients
from random_cases import TUNED_SIZES, unused_tokens

import warpmax

every_type = pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)


@pytest.fixture(autouse=True)
def _order_is_ours_to_choose(_seeded_and_poisoned):
    torch.use_deterministic_algorithms(False)


@every_type
@pytest.mark.parametrize(
    ("size", "value_size"),
    [*TUNED_SIZES, (160, 160), (136, 72), (72, 136), (13, 50), (1, 1)],
)
def test_head_sizes(backend, dtype, size, value_size):
    qkv = make_qkv(backend, dtype, 2, 150, 272, 4, 2, size, value_size)
    check_gradients(*qkv)
    check_gradients(*qkv, causal=True)
    check_gradients(*qkv, through_lse=True, **every_option(backend, dtype, 2, 4, 150, 272))


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("length", [1, 31, 33, 63, 64, 65, 127, 128, 129, 257])
def test_lengths_around_tile_edges(backend, size, length):
    for queries, keys in ((length, 100), (100, length)):
        qkv = make_qkv(backend, torch.bfloat16, 1, queries, keys, size=size)
        check_gradients(*qkv, causal=True)
        check_gradients(*qkv, hide=random_mask(queries, keys, device=backend))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(backend, dtype, name):
    qkv = make_qkv(backend, dtype, 2, 300, 272, heads=3)
    check_gradients(*qkv, **OPTIONS[name](device=backend, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("pattern", range(16))
def test_every_broadcast_of_the_bias(backend, dtype, pattern):
    shape = [full if pattern >> axis & 1 else 1 for axis, full in enumerate((2, 4, 70, 136))]
    qkv = make_qkv(backend, dtype, 2, 70, 136, 4, 2, size=128)
    bias, sink = randn(*shape, device=backend, dtype=dtype), randn(4, device=backend)
    check_gradients(*qkv, bias=bias, sink=sink, through_lse=True)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(("queries", "keys"), [(192, 384), (141, 300), (69, 131), (7, 3)])
def test_a_bias_whose_rows_are_aligned_at_any_length(backend, size, queries, keys):
    """TMA loads it, whether or not its gradient's rows are aligned too."""
    qkv = make_qkv(backend, torch.bfloat16, 2, queries, keys, size=size)
    bias = randn(2, queries, 384, device=backend, dtype=torch.bfloat16)[..., :keys]
    check_gradients(*qkv, bias=bias)
    check_gradients(*qkv, bias=bias[:, :1], window=(None, 5), dropout_p=0.1)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("dropout_p", [0.5, 0.1, 0.01, 0.001])
def test_dropout_with_each_number_of_digits(backend, size, dropout_p):
    check_gradients(*make_qkv(backend, torch.float16, 1, 200, 400, size=size), dropout_p=dropout_p)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("dropout_p", [0.3, 0.99, 1.0])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_dropout_scales_the_weights_but_not_lse(backend, size, dropout_p, softcap):
    qkv = make_qkv(backend, torch.float16, 1, 200, 400, size=size)
    check_gradients(*qkv, dropout_p=dropout_p, softcap=softcap, through_lse=True)


@pytest.mark.cuda
@pytest.mark.parametrize("size", [40, 64, 128])
@pytest.mark.parametrize("window", [None, (None, 0), (300, 0)], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_long_run_of_items_rounds_only_complete_sums(size, window, deterministic):
    """Hopper's blocks round early sums while they add to later ones. All sequences are alike."""
    q, k, v = make_qkv("cuda", torch.bfloat16, 1, 1100, 1000, 4, 2, size)
    grad, batch = torch.randn_like(q), 150
    many = {n: t.repeat(batch, 1, 1, 1) for n, t in {"q": q, "k": k, "v": v, "grad": grad}.items()}

    def ours(**qkv):
        return [warpmax.attention(**qkv, window=window, deterministic=deterministic)]

    got = gradients(ours, [many.pop("grad")], **many)
    extremes = [{n: t.aminmax(dim=0, keepdim=True)[end] for n, t in got.items()} for end in (0, 1)]
    assert_gradients(extremes, [grad], q, k, v, window=window)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_masks_that_hide_whole_tiles(backend, size):
    qkv = make_qkv(backend, torch.bfloat16, 1 if backend == "cpu" else 8, 900, 900, 4, 2, size)
    documents = torch.arange(900, device=backend) // 290
    hide = (documents[:, None] % 2 != documents % 2) | (documents[:, None] == 1)
    check_gradients(*qkv, hide=hide, window=(700, 30))


@every_type
def test_a_row_under_the_lowest_bias_keeps_its_sum(backend, dtype):
    q, k, v = make_qkv(backend, dtype, 1, 70, 136)
    bias = torch.full((70, 136), torch.finfo(torch.float32).min, device=backend)
    grads = [randn(*q.shape, device=backend, dtype=dtype)]
    got = gradients(lambda **a: [warpmax.attention(**a, bias=bias)], grads, q=q, k=k, v=v)["v"]
    want = grads[0].double().sum(1, keepdim=True).expand(v.shape) / 136
    working = torch.promote_types(dtype, torch.float32)
    rounding = torch.finfo(dtype).eps + math.log(136) * torch.finfo(working).eps  # of the log, too
    assert (got - want).norm() <= rounding * want.norm()


@every_type
@pytest.mark.parametrize("shape", [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_empty_tensors(backend, dtype, shape):
    check_gradients(*make_qkv(backend, dtype, *shape), bias=randn(*shape[1:], device=backend))


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_the_incoming_gradient_may_have_any_layout_and_is_kept(backend, dtype):
    q, k, v = make_qkv(backend, dtype, 2, 70, 70)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    full = randn(2, 70, 2, 64, device=backend, dtype=dtype)
    for grad in (
        full[:1].expand_as(q),
        full[:, :1].expand_as(q),
        full[0, 0, 0, 0].expand_as(q),
        full.mT.contiguous().mT,
    ):
        before = grad.clone()
        got = gradients(lambda **a: [warpmax.attention(**a)], [grad], q=q, k=k, v=v)
        assert_gradients([got], [grad], q, k, v)
        assert torch.equal(grad, before)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("by_pytorch", [False, True])
def test_deterministic_repeats_are_bitwise_equal(backend, size, by_pytorch):
    length, repeats = (1024, 200) if backend == "cuda" else (200, 2)
    q, k, v = make_qkv(backend, torch.bfloat16, 3, length, length, 8, 4, size)
    inputs = [t.requires_grad_() for t in (q, k, v, randn(length, device=backend, dtype=q.dtype))]
    torch.use_deterministic_algorithms(by_pytorch)
    bias = inputs[3] if by_pytorch else None
    out = warpmax.attention(q, k, v, bias=bias, causal=by_pytorch, deterministic=not by_pytorch)
    grad = torch.randn_like(out)

    def run():
        found = torch.autograd.grad(out, inputs[: 3 + by_pytorch], grad, retain_graph=True)
        return torch.cat([t.flatten() for t in found])

    first = run()
    assert torch.stack([(run() == first).all() for _ in range(repeats)]).all()


@every_type
@pytest.mark.parametrize("size", [64, 256])
@pytest.mark.parametrize("deterministic", [False, True])
def test_ragged(backend, dtype, size, deterministic):
    """Tokens that are in no sequence hold NaN."""
    starts_q, starts_k = [2, 140, 140, 141, 300, 305], [1, 150, 159, 360, 500, 500]
    used_q, used_k = [130, 0, 1, 159, 5], [149, 9, 200, 65, 0]
    q, k, v = (t[0] for t in make_qkv(backend, dtype, 1, 310, 503, 4, 2, size))
    grad = randn(*q.shape, device=backend, dtype=dtype)
    rows, keys = (
        [slice(start, start + n) for start, n in zip(*side, strict=False)]
        for side in ((starts_q, used_q), (starts_k, used_k))
    )
    unused = {"q": unused_tokens(rows, len(q)).to(backend)}
    unused["k"] = unused["v"] = unused_tokens(keys, len(k)).to(backend)
    q[unused["q"]] = grad[unused["q"]] = k[unused["k"]] = v[unused["v"]] = torch.nan

    def ours(q, k, v):
        integers = [torch.tensor(x, device=backend) for x in (starts_q, starts_k, used_q, used_k)]
        options = {
            "seqused_q": integers[2],
            "seqused_k": integers[3],
            "deterministic": deterministic,
        }
        return [warpmax.attention_varlen(q, k, v, *integers[:2], 200, 201, causal=True, **options)]

    got = gradients(ours, [grad], q=q, k=k, v=v)
    assert not any(got[name][unused[name]].any() for name in got)
    for i, j in zip(rows, keys, strict=True):
        own = {name: got[name][None, i if name == "q" else j] for name in got}
        assert_gradients([own], [grad[None, i]], q[None, i], k[None, j], v[None, j], causal=True)


@pytest.mark.cuda
@pytest.mark.parametrize("length", [16_384, 160_000])
def test_training_memory_is_linear_in_the_length(length):
    q, k, v = (t.requires_grad_() for t in make_qkv("cuda", torch.bfloat16, 1, length, length))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = warpmax.attention(q, k, v, causal=True, dropout_p=0.1)
    assert torch.autograd.grad(out, (q, k, v), q.detach())[0].isfinite().all()
    assert torch.cuda.max_memory_allocated() - before < 8 * q.numel() * q.element_size()
