"""Two processes against one. Each `check_` function runs on both ranks."""

import contextlib
import copy
import functools
from pathlib import Path

import pytest
import torch
from ranks import Ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import warpmax

EXAMPLES = Path(__file__).parents[2] / "examples"
randn = functools.partial(torch.randn, dtype=torch.float64)


@pytest.fixture(scope="module")
def pair():
    with Ranks() as processes:
        yield processes


def shard(tensor, mesh, placement):
    """None leaves a plain tensor."""
    if placement is None:
        part = tensor.detach().clone()
    elif placement == Partial():
        part = DTensor.from_local(
            tensor.detach() * (0.25, 0.75)[mesh.get_rank()], mesh, [placement]
        )
    else:
        part = distribute_tensor(tensor.detach(), mesh, [placement], src_data_rank=None)
    return part.requires_grad_(tensor.requires_grad)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def compare(mesh, function, inputs, placements, reference=None):
    """Asserts one process's results and gradients. Returns their placements and the collectives.

    A compiled function comes with a `reference`, and is not counted: that would run it eagerly.
    """
    parts = {name: shard(t, mesh, placements.get(name)) for name, t in inputs.items()}
    learnt = [name for name, tensor in inputs.items() if tensor.requires_grad]
    wanted = (reference or function)(**inputs)
    grads = [randn(result.shape) for result in wanted]
    wanted += torch.autograd.grad(wanted, [inputs[name] for name in learnt], grads)
    with CommDebugMode() if reference is None else contextlib.nullcontext() as collectives:
        results = function(**parts)
        grads = [shard(g, mesh, r.placements[0]) for g, r in zip(grads, results, strict=True)]
        results += torch.autograd.grad(results, [parts[name] for name in learnt], grads)
    assert_close([whole(result) for result in results], list(wanted), rtol=1e-10, atol=1e-10)
    layout = [r.placements[0] if isinstance(r, DTensor) else None for r in results]
    return layout, collectives and collectives.get_total_counts()


def attention_inputs(batch, heads, key_heads):
    return {
        "q": randn(batch, 9, heads, 8, requires_grad=True),
        "k": randn(batch, 11, key_heads, 8, requires_grad=True),
        "v": randn(batch, 11, key_heads, 5, requires_grad=True),
        **score_inputs(batch, heads),
    }


def score_inputs(batch, heads):
    return {
        "bias": randn(heads, 9, 11, requires_grad=True),
        "sink": randn(heads, requires_grad=True),
        "hide": torch.rand(batch, 1, 1, 11) < 0.3,
        "alibi_slopes": randn(batch, heads).abs(),
    }


def attend(q, k, v, **options):
    return warpmax.attention(q, k, v, causal=True, softcap=5.0, return_lse=True, **options)


def normalise(x, **options):
    return (warpmax.softmax(x, scale=0.5, window=(4, 1), softcap=5.0, **options),)


def qkv(placement):
    return dict.fromkeys("qkv", placement)


def check_attention_by_head(mesh, heads, key_heads):
    placements = {**qkv(Shard(2)), "bias": Shard(0), "sink": Shard(0)}
    layout, collectives = compare(mesh, attend, attention_inputs(2, heads, key_heads), placements)
    assert layout == [Shard(2), Shard(1), Shard(2), Shard(2), Shard(2), Shard(0), Shard(0)]
    assert collectives == 0


@pytest.mark.parametrize(("heads", "key_heads"), [(4, 4), (8, 2), (3, 3), (1, 1)])
def test_attention_by_head_communicates_nothing(pair, heads, key_heads):
    pair.run(check_attention_by_head, heads, key_heads)


def check_attention_by_batch(mesh, batch):
    placements = {**qkv(Shard(0)), "bias": Replicate(), "sink": Replicate(), "hide": Shard(0)}
    layout, collectives = compare(mesh, attend, attention_inputs(batch, 4, 2), placements)
    assert layout == [Shard(0)] * 5 + [Partial()] * 2
    assert collectives == 0


@pytest.mark.parametrize("batch", [4, 3, 1])
def test_attention_by_batch_communicates_nothing(pair, batch):
    pair.run(check_attention_by_batch, batch)


def check_max_logit(mesh, batch, dim):
    torch.manual_seed(0)
    q = torch.randn(batch, 6, 2, 8)
    got, want = (
        warpmax.attention(t, t, t, return_max_logit=True)[1]
        for t in (distribute_tensor(q, mesh, [Shard(dim)]), q)
    )
    assert_close(got.full_tensor(), want)


@pytest.mark.parametrize(("batch", "dim"), [(1, 0), (3, 0), (2, 2)])
def test_the_largest_logit(pair, batch, dim):
    pair.run(check_max_logit, batch, dim)


def check_shared_key_heads(mesh, heads, key_heads):
    placements = {**qkv(Replicate()), "q": Shard(2), "bias": Shard(0), "sink": Shard(0)}
    layout, collectives = compare(mesh, attend, attention_inputs(2, heads, key_heads), placements)
    assert layout[:5] == [Shard(2), Shard(1), Shard(2), Partial(), Partial()]
    assert collectives == 0


@pytest.mark.parametrize(("heads", "key_heads"), [(4, 1), (6, 3), (9, 3)])
def test_key_heads_that_the_ranks_do_not_divide(pair, heads, key_heads):
    pair.run(check_shared_key_heads, heads, key_heads)


def check_other_placements(mesh, key_heads, placements, result):
    layout, _ = compare(mesh, attend, attention_inputs(2, 6, key_heads), placements)
    assert layout[0] == result


@pytest.mark.parametrize(
    ("key_heads", "placements", "result"),
    [
        (6, qkv(Shard(1)), Shard(2)),
        (6, qkv(Shard(3)), Shard(2)),
        (6, qkv(Partial()), Shard(2)),
        (3, qkv(Shard(2)), Shard(2)),
        (2, {"q": Shard(0), "k": Shard(2), "bias": Shard(2)}, Shard(0)),
        (2, {"q": Replicate(), "k": Shard(2), "v": Shard(2)}, Shard(2)),
        (2, {**qkv(Replicate()), "sink": Shard(0)}, Replicate()),
    ],
    ids=["tokens", "features", "partial", "uneven groups", "mixed", "keys only", "replicated"],
)
def test_other_placements_are_redistributed(pair, key_heads, placements, result):
    pair.run(check_other_placements, key_heads, placements, result)


def check_ragged(mesh):
    def ragged(q, k, v, offsets, sink):
        used = torch.tensor([3, 0, 6])
        return warpmax.attention_varlen(
            q, k, v, offsets, offsets, 8, 8, seqused_k=used, causal=True, sink=sink, return_lse=True
        )

    inputs = {name: randn(12, 4 if name == "q" else 2, 8, requires_grad=True) for name in "qkv"}
    inputs.update(offsets=torch.tensor([0, 4, 4, 12]), sink=randn(4, requires_grad=True))
    placements = {**qkv(Shard(1)), "offsets": Replicate(), "sink": Shard(0)}
    layout = [Shard(1), Shard(0), Shard(1), Shard(1), Shard(1), Shard(0)]
    assert compare(mesh, ragged, inputs, placements) == (layout, 0)
    assert compare(mesh, ragged, inputs, qkv(Shard(0)))[0][0] == Shard(1)


def test_ragged_attention(pair):
    pair.run(check_ragged)


def check_softmax(mesh, dim):
    inputs = {"x": randn(3, 5, 9, 11, requires_grad=True), **score_inputs(3, 5)}
    per_head = Shard(0) if dim == 1 else Replicate()
    placements = {"x": Shard(dim), "bias": per_head, "sink": per_head}
    layout, collectives = compare(mesh, normalise, inputs, placements)
    assert layout[0] == Shard(min(dim, 1))
    assert (collectives == 0) == (dim < 2)


@pytest.mark.parametrize("dim", range(4), ids=["batch", "heads", "queries", "keys"])
def test_softmax(pair, dim):
    pair.run(check_softmax, dim)


def check_softmax_of_any_rank(mesh, shape, sharded, dim):
    inputs = {"x": randn(shape, requires_grad=True), "hide": torch.rand(shape[1:]) < 0.3}
    layout, collectives = compare(
        mesh, lambda x, hide: (warpmax.softmax(x, dim, hide=hide),), inputs, {"x": Shard(sharded)}
    )
    assert (layout[0], collectives) == (Shard(sharded), 0)


@pytest.mark.parametrize(
    ("shape", "sharded", "dim"), [((5, 7), 0, -1), ((2, 3, 2, 4, 6), 0, -1), ((3, 4, 6), 2, 1)]
)
def test_softmax_of_any_rank(pair, shape, sharded, dim):
    pair.run(check_softmax_of_any_rank, shape, sharded, dim)


def check_softmax_backward(mesh):
    grad, y = randn(2, 3, 4, 5), randn(2, 3, 4, 5).softmax(-1)
    parts = shard(grad, mesh, Replicate()), shard(y, mesh, Shard(1))
    result = warpmax.softmax_backward(*parts, scale=0.5)
    assert result.placements == (Shard(1),)
    assert_close(result.full_tensor(), warpmax.softmax_backward(grad, y, scale=0.5))


def test_softmax_backward(pair):
    pair.run(check_softmax_backward)


def dropped(op, x):
    """The probabilities after dropout."""
    if op == "softmax":
        return warpmax.softmax(x, dropout_p=0.5)
    tokens = x.transpose(1, 2)
    return warpmax.attention(tokens, tokens, tokens, dropout_p=0.5, return_probs=True)[1]


def check_dropout(mesh, op, placement):
    x = shard(torch.zeros(2, 4, 32, 32), mesh, placement)
    torch.manual_seed(1)
    first, second = dropped(op, x), dropped(op, x)
    torch.manual_seed(1)
    assert torch.equal(dropped(op, x).to_local(), first.to_local())
    assert not torch.equal(second.to_local(), first.to_local())
    return (first.to_local() != 0).flatten(0, 1).flatten(1).tolist()


@pytest.mark.parametrize("op", ["softmax", "attention"])
@pytest.mark.parametrize("placement", [Shard(0), Shard(1)], ids=["batch", "heads"])
def test_no_two_heads_share_a_dropout_mask(pair, op, placement):
    kept = torch.tensor(pair.run(check_dropout, op, placement)).flatten(0, 1)
    agreement = (kept[:, None] == kept).double().mean(-1).fill_diagonal_(0.5)
    assert (agreement - 0.5).abs().max() < 0.08  # five standard deviations


@pytest.mark.parametrize("op", ["softmax", "attention"])
def test_replicas_share_a_dropout_mask(pair, op):
    first, second = pair.run(check_dropout, op, Replicate())
    assert first == second


def check_dropout_gradient(mesh):
    q, k, v, grad = (shard(randn(2, 16, 4, 8), mesh, Shard(2)) for _ in range(4))
    out, probs = warpmax.attention(q, k, v.requires_grad_(), dropout_p=0.5, return_probs=True)
    out.backward(grad)
    assert_close(whole(v.grad), torch.einsum("bhqk,bqhd->bkhd", whole(probs), whole(grad)))


def test_backward_has_its_own_ranks_dropout_mask(pair):
    pair.run(check_dropout_gradient)


def check_second_derivative(mesh):
    x = shard(randn(2, 4, 3, 5, requires_grad=True), mesh, Shard(0))
    for y in (warpmax.softmax(x), warpmax.attention(x, x, x)):
        with pytest.raises(NotImplementedError, match="no second derivative through a DTensor"):
            torch.autograd.grad(y.square().sum(), x, create_graph=True)


def test_second_derivative_raises(pair):
    pair.run(check_second_derivative)


def check_compiled(mesh):
    def both(q, k, v, bias, **options):
        out, lse = attend(q, k, v, bias=bias, **options)
        return out, lse, *normalise(bias)

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    placements = {**qkv(Shard(2)), "bias": Shard(0), "sink": Shard(0)}
    compare(mesh, compiled, attention_inputs(2, 4, 2), placements, reference=both)


def test_torch_compile(pair):
    pair.run(check_compiled)


def check_bad_input(mesh):
    plain = randn(2, 4, 4, 8)
    x = shard(plain, mesh, Shard(2))
    # Half of this bias would broadcast to a rank's two heads.
    with pytest.raises(ValueError, match=r"bias got shape \[2, 4, 4\].*\[2, 4, 4, 4\]"):
        warpmax.attention(x, x, x, bias=randn(2, 4, 4))
    with pytest.raises(ValueError, match=r"sink got shape \[2\]"):
        warpmax.softmax(shard(plain, mesh, Shard(1)), sink=randn(2))
    with pytest.raises(TypeError, match="v got a DTensor"):
        warpmax.attention(plain, plain, x)
    with pytest.raises(TypeError, match="bias got a DTensor"):
        warpmax.softmax(plain, bias=x)
    with pytest.raises(TypeError, match="x got a DTensor, and softmax_ takes none"):
        warpmax.softmax_(x)
    with pytest.raises(TypeError, match="out got a DTensor"):
        warpmax.softmax_backward(plain, plain, out=x)
    other = init_device_mesh("cpu", (2,), mesh_dim_names=("other",))
    with pytest.raises(ValueError, match="it takes one device mesh"):
        warpmax.attention(x, x, shard(plain, other, Shard(2)))


def test_bad_input_raises_on_every_rank(pair):
    pair.run(check_bad_input)


class Block(nn.Module):
    """Has parameters that reach both ops directly, and through a layer."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        self.bias = nn.Parameter(torch.randn(4, 6, 6))
        self.sink = nn.Parameter(torch.randn(4))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 4)).unbind(2)
        out = warpmax.attention(q, k, v, causal=True, bias=self.bias, sink=self.sink)
        return x + warpmax.softmax(out.transpose(1, 2), sink=self.sink).transpose(1, 2).flatten(2)


def check_data_parallel(mesh, wrapper):
    def train(model, batches):
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        for x in batches:
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [whole(parameter).detach() for parameter in model.parameters()]

    alone = nn.Sequential(Block(), Block()).double()
    model, initial = copy.deepcopy(alone), copy.deepcopy(alone)
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    batches = randn(3, 4, 6, 16)
    trained = train(model, batches.chunk(2, dim=1)[mesh.get_rank()])
    assert_close(trained, train(alone, batches), rtol=1e-10, atol=1e-10)
    assert not any(map(torch.equal, trained, initial.parameters()))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_data_parallel_training(pair, wrapper):
    pair.run(check_data_parallel, wrapper)


@pytest.mark.parametrize("name", ["tensor_parallel.py", "split_sequence.py"])
def test_example(pair, name):
    assert pair.run_script(EXAMPLES / name) == [
        f"rank {rank}: output and gradient match one process\n" for rank in range(2)
    ]
