"""`warpmax.distributed.attention` on several processes. Each `check_` function runs on them all."""

import functools
import io

import pytest
import torch
from split_sequences import held_tokens, named, random_case
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import warpmax

EXCHANGES = ["ring", "all_gather", "all_to_all"]


def compare(case, group, exchange, function=warpmax.distributed.attention, tolerance=1e-10):
    inputs = case.inputs(group.rank())
    split = {"group": group, "layout": case.layout, "exchange": exchange}
    results = function(**inputs, **split, **case.packing, **case.options, return_lse=True)
    assert all(result.is_contiguous() for result in results)
    got = named(results, inputs, case.grads_of(group.rank()))
    if "sink" in got:
        distributed.all_reduce(got["sink"], group=group)
    want = {name: case.part(name, whole, group.rank()) for name, whole in case.whole().items()}
    assert_close(got, want, rtol=tolerance, atol=tolerance)


def check_random_cases(mesh, exchange):
    heads = 2 * mesh.size() if exchange == "all_to_all" else None
    for seed in range(30):
        case = random_case(seed, mesh.size(), mesh.device_type, heads=heads)
        compare(case, mesh.get_group(), exchange)
    for seed in range(3):
        case = random_case(seed, mesh.size(), mesh.device_type, torch.bfloat16, heads)
        compare(case, mesh.get_group(), exchange, tolerance=0.06)


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("exchange", EXCHANGES)
def test_random_cases_equal_one_process(ranks, count, exchange):
    ranks.run(check_random_cases, exchange, count=count)


def check_subgroups(mesh):
    grid = init_device_mesh(mesh.device_type, (2, 2))
    for dim in range(2):
        for seed, exchange in enumerate(EXCHANGES):
            compare(random_case(seed, 2, mesh.device_type, heads=2), grid.get_group(dim), exchange)


def test_groups_that_are_not_the_world(ranks):
    ranks.run(check_subgroups, count=4)


def check_cross_attention(mesh, exchange):
    q, k = (torch.randn(2, n, 2, 8, device=mesh.device_type).double() for n in (4, 12))
    queries, keys = (held_tokens("zigzag", mesh.get_rank(), 2, n) for n in (4, 12))
    attend = functools.partial(warpmax.distributed.attention, layout="zigzag", exchange=exchange)
    want = warpmax.attention(q, k, k.requires_grad_())
    own = k[:, keys].detach().requires_grad_()
    out = attend(q[:, queries], own.detach(), own, None)
    assert_close(out, want[:, queries])
    want = warpmax.attention(q, k.detach(), k)
    assert_close(
        torch.autograd.grad(out.sum(), own)[0], torch.autograd.grad(want.sum(), k)[0][:, keys]
    )
    assert attend(q[:, :0], k, k, None).shape == (2, 0, 2, 8)
    assert not attend(q, k[:, :0], k[:, :0], None).any()


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_keys_of_another_length(ranks, exchange):
    ranks.run(check_cross_attention, exchange)


def check_dropout(mesh, exchange):
    device = mesh.device_type
    q = torch.zeros(1, 32, 2, 4, device=device, dtype=torch.float64)
    v = torch.eye(64, device=device, dtype=q.dtype).chunk(2)[mesh.get_rank()]
    v = v[None, :, None].repeat(1, 1, 2, 1).requires_grad_()
    attend = functools.partial(
        warpmax.distributed.attention, layout="contiguous", exchange=exchange, dropout_p=0.5
    )
    probs = checkpoint(attend, q, q, v, None, use_reentrant=False)
    every = [torch.empty_like(probs) for _ in range(2)]
    distributed.all_gather(every, probs.detach())
    signs = (128 * torch.cat(every, 1) - 2) / 2
    blocks = signs.view(2, 32, 2, 2, 32).permute(0, 2, 3, 1, 4).reshape(8, 1024)
    assert_close(blocks @ blocks.T / 1024, torch.eye(8).to(blocks), rtol=0, atol=0.15)
    column_sums = torch.cat(every, 1).sum(1).mT.chunk(2, 1)[mesh.get_rank()]
    assert_close(torch.autograd.grad(probs.sum(), v)[0][..., 0], column_sums)


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_ranks_seeded_alike_drop_apart_and_checkpointing_keeps_the_mask(ranks, exchange):
    ranks.run(check_dropout, exchange)


def check_compiled(mesh, exchange):
    torch.compiler.reset()
    compiled = torch.compile(
        warpmax.distributed.attention, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for seed in range(3):
        compare(
            random_case(seed, 2, mesh.device_type, heads=2), mesh.get_group(), exchange, compiled
        )


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_compiled_whole_with_dynamic_shapes(ranks, exchange):
    ranks.run(check_compiled, exchange)


def check_op(mesh):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return warpmax.distributed.attention(x, x, x, None, layout="zigzag", causal=True)

    q = torch.randn(1, 6, 2, 8, device=mesh.device_type) + mesh.get_rank()
    saved = io.BytesIO()
    torch.export.save(torch.export.export(Layer(), (q,)), saved)
    assert_close(torch.export.load(saved).module()(q), Layer()(q))

    op = warpmax.distributed._op.DISTRIBUTED_ATTENTION
    arguments = {name: q.clone().requires_grad_() for name in "qkv"}
    arguments |= {"group": mesh.get_group().group_name, "layout": "zigzag", "exchange": "ring"}
    arguments |= {"dropout_p": 0.5, "seed": torch.tensor(7, device=q.device), "right": 0}
    torch.library.opcheck(op.overload, op.in_order(arguments))

    out = Layer()(q.requires_grad_())
    (grad,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        grad.sum().backward()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(Layer(), (q,), (q,))

    attend = functools.partial(warpmax.distributed.attention, group=None, layout="contiguous")
    slopes = torch.ones(2, device=q.device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="alibi_slopes gets a gradient only"):
        attend(q, q, q, alibi_slopes=slopes).sum().backward()

    def derivatives(function, x):
        def layer(x):
            return function(x, x, x, alibi_slopes=slopes, causal=True)

        (first,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        of_x, of_slopes = torch.autograd.grad(first.square().sum(), (x, slopes))
        product = torch.func.jvp(torch.func.grad(lambda x: layer(x).square().sum()), (x,), (x,))[1]
        return torch.stack([of_x, product]), of_slopes

    parts = [torch.empty_like(q) for _ in range(mesh.size())]
    distributed.all_gather(parts, q.detach())
    whole = torch.cat(parts, 1).double().requires_grad_()
    want = derivatives(warpmax.attention, whole)
    got = derivatives(functools.partial(attend, exchange="all_to_all"), q.double())
    distributed.all_reduce(got[1])
    assert_close(got, (want[0].chunk(mesh.size(), 2)[mesh.get_rank()], want[1]))


def test_export_opcheck_and_refused_derivatives(ranks):
    ranks.run(check_op)


def check_errors(mesh):
    q = torch.randn(1, 4, 3, 8, device=mesh.device_type)
    offsets = torch.tensor([0, 8], device=q.device)
    packed = {"q": q[0], "k": q[0], "v": q[0], "cu_seqlens": offsets}
    cases = [
        (ValueError, "layout got 'striped'", {"layout": "striped"}),
        (ValueError, "exchange got 'p2p'", {"exchange": "p2p"}),
        (TypeError, "group got DeviceMesh", {"group": mesh}),
        (ValueError, "q got 3 heads", {"exchange": "all_to_all"}),
        (ValueError, "even numbers", dict.fromkeys("qkv", q[:, :3])),
        (ValueError, "k got 2 tokens", {"k": q[:, :2], "v": q[:, :2], "causal": True}),
        (TypeError, "v got torch.float64", {"v": q.double()}),
        (ValueError, "sink got shape", {"sink": q.new_zeros(2)}),
        (ValueError, "sink got a tensor on meta", {"sink": torch.zeros(3, device="meta")}),
        (ValueError, "need cu_seqlens", {"max_seqlen": 8}),
        (ValueError, "tokens, heads, size", {"cu_seqlens": offsets}),
    ]
    if q.is_cpu:
        cases += [
            (ValueError, "multiples of 4", packed | {"cu_seqlens": torch.tensor([0, 2, 8])}),
            (ValueError, "all ranks' 8 tokens", packed | {"cu_seqlens": torch.tensor([0, 12])}),
        ]
    good = {"q": q, "k": q, "v": q, "group": None, "layout": "zigzag"}
    want = warpmax.distributed.attention(**good)
    for error, message, change in cases:
        with pytest.raises(error, match=message):
            warpmax.distributed.attention(**good | change)
    assert torch.equal(warpmax.distributed.attention(**good), want)


def test_bad_input_raises_and_leaves_the_group_in_step(ranks):
    ranks.run(check_errors)
