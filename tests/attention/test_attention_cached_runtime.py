"""attention_cached with the rest of PyTorch, and the input that it refuses."""

import pytest
import torch
from cache_cases import assert_same_bits, cached_call, make_sequences
from torch.utils.flop_counter import FlopCounterMode

import warpmax
from warpmax._ops.cache import APPENDING, CACHED


def small_call(device="cpu", dtype=torch.float32, queries=(2, 2), keys=(40, 7), **layout):
    sequences = make_sequences(device, dtype, queries, keys, size=16)
    return cached_call(sequences, **{"ragged": False} | layout)


def copied(arguments):
    return {name: t.clone() if torch.is_tensor(t) else t for name, t in arguments.items()}


@pytest.mark.parametrize("op", [CACHED, APPENDING], ids=lambda op: op.name)
def test_opcheck(device, op):
    arguments, _ = small_call(device, appends=op is APPENDING)
    for name in ("k_cache", "v_cache"):
        arguments[name].nan_to_num_()
    torch.library.opcheck(op.overload, op.in_order(arguments | {"scale": 0.25, "right": 0}))


@pytest.mark.parametrize("ragged", [False, True])
def test_one_compiled_graph_serves_other_sizes(device, ragged):
    torch.compiler.reset()
    compiled = torch.compile(
        warpmax.attention_cached, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for number, keys in enumerate([(120, 17, 19, 30, 40), (150, 20, 70, 33, 18, 21)]):
        queries = [11 + number] * len(keys)
        arguments, after = small_call(device, queries=queries, keys=keys, ragged=ragged)
        want = warpmax.attention_cached(**copied(arguments))
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert torch.equal(compiled(**arguments), want)
        assert_same_bits(arguments["k_cache"], after[0])


def test_export(device):
    class Step(torch.nn.Module):
        def forward(self, arguments):
            return warpmax.attention_cached(**arguments)

    arguments, after = small_call(device)
    want = warpmax.attention_cached(**copied(arguments))
    program = torch.export.export(Step(), (copied(arguments),)).run_decompositions()
    assert torch.equal(program.module()(arguments), want)
    assert_same_bits(arguments["v_cache"], after[1])


@pytest.mark.cuda
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_one_cuda_graph_serves_every_step(batch_invariant):
    sequences = make_sequences("cuda", torch.bfloat16, [1] * 3, [5000] * 3)
    arguments, _ = cached_call(sequences, ragged=False)
    arguments["batch_invariant"] = batch_invariant
    warpmax.attention_cached(**arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = warpmax.attention_cached(**arguments)
    for lengths in ([0, 1, 2], [4999, 3, 1024], [2000, 3000, 4000]):
        arguments["lengths"].copy_(torch.tensor(lengths))
        eager = copied(arguments)
        graph.replay()
        assert torch.equal(out, warpmax.attention_cached(**eager))
        assert_same_bits(arguments["k_cache"], eager["k_cache"])


def test_only_appending_counts_as_a_write(device):
    for appends in (False, True):
        arguments, _ = small_call(device, appends=appends)
        version = arguments["k_cache"]._version
        warpmax.attention_cached(**arguments)
        assert (arguments["k_cache"]._version > version) == appends


def test_autocast_casts_the_new_tokens_and_never_the_cache(device):
    arguments, after = small_call(device, torch.bfloat16)
    want = warpmax.attention_cached(**copied(arguments))
    wide = arguments | {name: arguments[name].float() for name in "qkv"}
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(warpmax.attention_cached(**wide), want)
        with pytest.raises(TypeError, match=r"k_cache got torch\.float32"):
            warpmax.attention_cached(**wide | {"k_cache": arguments["k_cache"].float()})
    assert_same_bits(arguments["k_cache"], after[0])


def test_vmap():
    calls = [small_call() for _ in range(2)]
    stacked = {name: torch.stack([call[name] for call, _ in calls]) for name in calls[0][0]}
    got = torch.vmap(lambda arguments: warpmax.attention_cached(**arguments))(stacked)
    for index, (arguments, after) in enumerate(calls):
        assert torch.equal(got[index], warpmax.attention_cached(**arguments))
        assert_same_bits(stacked["k_cache"][index], after[0])
    with pytest.raises(ValueError, match="k_cache is written in place"):
        torch.vmap(lambda q: warpmax.attention_cached(**calls[0][0] | {"q": q}))(stacked["q"])


@pytest.mark.parametrize("appends", [False, True])
def test_flops_follow_the_lengths(appends):
    arguments, _ = small_call(queries=(3, 1), keys=(40, 7), ragged=True, appends=appends)
    with FlopCounterMode(display=False) as counter:
        warpmax.attention_cached(**arguments)
    assert counter.get_total_flops() == 2 * (3 * 40 + 7) * 4 * (16 + 16)


def test_it_has_no_derivative():
    arguments, _ = small_call()
    q = arguments.pop("q")
    with pytest.raises(ValueError, match="q requires a gradient, and attention_cached has none"):
        warpmax.attention_cached(q.requires_grad_(), **arguments)
    with torch.no_grad():
        assert not warpmax.attention_cached(q, **arguments).requires_grad
    with pytest.raises(ValueError, match="attention_cached has none"):
        torch.func.jvp(lambda q: warpmax.attention_cached(q, **arguments), (q,), (q,))


def both(change):
    return lambda a: {name: change(a[name]) for name in ("k_cache", "v_cache")}


def changed(name, change):
    return lambda a: {name: change(a[name])}


BAD_INPUT = [
    (changed("lengths", torch.Tensor.tolist), TypeError, "lengths got list"),
    (changed("lengths", torch.Tensor.float), TypeError, "lengths got torch.float32"),
    (changed("lengths", lambda t: t[:1]), ValueError, "lengths got shape"),
    (changed("lengths", lambda t: t.to("meta")), ValueError, "lengths is on meta"),
    (changed("page_table", torch.Tensor.long), TypeError, "page_table got torch.int64"),
    (changed("page_table", lambda t: t[0]), ValueError, "page_table got shape"),
    (changed("page_table", lambda t: None), ValueError, "without a page table"),
    (both(lambda t: t[:, :8]), ValueError, "a multiple of 16"),
    (both(lambda t: t[0]), ValueError, "k_cache got shape"),
    (both(lambda t: t[..., :8]), ValueError, "the head size of q"),
    (both(lambda t: t[:1].expand(t.shape)), ValueError, "k_cache overlaps itself"),
    (changed("v_cache", lambda t: t[1:]), ValueError, "v_cache got shape"),
    (changed("v_cache", torch.Tensor.double), TypeError, "v_cache got torch.float64"),
    (changed("v_cache", lambda t: t.mT.contiguous().mT), ValueError, "v_cache .* never copied"),
    (changed("q", lambda t: t[:, :, :3]), ValueError, "k_cache got 2 heads"),
    (changed("q", lambda t: t[0]), ValueError, "q got shape"),
    (changed("k", lambda t: t[:, :1]), ValueError, "a key for each query"),
    (changed("k", lambda t: t[:, :, :1]), ValueError, "k got shape"),
    (changed("v", lambda t: t[:, :1]), ValueError, "v got shape"),
    (changed("v", lambda t: None), ValueError, "v got None"),
    (lambda _: {"max_seqlen_q": 2}, ValueError, "without cu_seqlens_q"),
    (lambda _: {"batch_invariant": 1}, TypeError, "batch_invariant got int"),
    (lambda a: {"sink": a["q"].new_ones(3)}, ValueError, "sink got shape"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_INPUT, ids=[c[2] for c in BAD_INPUT])
def test_bad_input_raises_and_writes_nothing(device, change, error, message):
    arguments, _ = small_call(device)
    before = arguments["k_cache"].clone()
    with pytest.raises(error, match=message):
        warpmax.attention_cached(**arguments | change(arguments))
    assert_same_bits(arguments["k_cache"], before)


@pytest.mark.cuda
def test_a_half_cache_takes_whole_vectors():
    arguments, _ = cached_call(make_sequences("cuda", torch.float16, [1], [9], size=12))
    with pytest.raises(ValueError, match=r"k_cache .* a multiple of 8"):
        warpmax.attention_cached(**arguments)
