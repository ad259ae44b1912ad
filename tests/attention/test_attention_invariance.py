"""With batch_invariant, a row has the same bits however it is computed."""

import pytest
import torch
from accuracy import ALL_TYPES
from attention_accuracy import assert_attention, make_qkv
from attention_cases import every_option
from cache_cases import (
    Sequence,
    assert_accurate,
    assert_same_bits,
    assert_same_rows,
    make_sequences,
    run_alone,
    run_cached,
    run_packed,
)

import warpmax

INVARIANT = {"batch_invariant": True, "causal": True}
EDGES = {"cpu": 256, "cuda": 2048}  # where one of the CPU's tiles, or of a GPU's chunks, ends


@pytest.fixture
def device(backend):
    """Every test here runs on both of a GPU's kernels."""
    return backend


def check_every_way(sequences, cuts, **options):
    """`cuts` gives each sequence's end and number of queries, for each further call."""
    trained = run_alone(sequences, **options)
    assert_same_rows(sequences, trained, sequences, run_packed(sequences, **options))
    for cut in cuts:
        parts = [sequence.up_to(*where) for sequence, where in zip(sequences, cut, strict=True)]
        for results in (
            run_alone(parts, **options),
            run_packed(parts, **options),
            run_cached(parts, {"page_size": 16}, **options),
            run_cached(parts, {"page_size": None, "appends": False}, **options),
        ):
            assert_same_rows(sequences, trained, parts, results)
    return trained


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
@pytest.mark.parametrize("sizes", [(24, 24), (128, 128), (192, 128), (256, 256)])
def test_training_prefill_and_decoding_agree(device, dtype, sizes):
    edge = EDGES[device]
    lengths = [edge + 150, 70]
    sequences = make_sequences(device, dtype, lengths, lengths, 4, 2, *sizes)
    cuts = [
        [(edge + 150, 1), (1, 1)],
        [(edge + 1, 1), (65, 1)],
        [(edge + 50, 90), (64, 3)],
        [(edge + 2, 5), (70, 70)],
    ]
    assert_accurate(sequences, check_every_way(sequences, cuts, **INVARIANT))


OPTIONS = {
    "window": lambda device: {"window": (EDGES[device] // 2 + 70, None)},
    "narrow window": lambda _: {"window": (5, None)},
    "large scale": lambda _: {"scale": 9.0},
    "huge scale": lambda _: {"scale": 3000.0},
    "softcap": lambda _: {"softcap": 6.0},
    "slopes": lambda device: {"alibi_slopes": torch.rand(2, 4, device=device) / 9},
    "sink": lambda device: {"sink": torch.randn(4, device=device)},
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_options(device, dtype, name):
    edge = EDGES[device]
    sequences = make_sequences(device, dtype, [140, 140], [edge + 100, 140], size=32)
    cuts = [[(edge + 100, 1), (77, 1)], [(edge + 12, 30), (140, 40)]]
    options = INVARIANT | OPTIONS[name](device)
    assert_accurate(sequences, check_every_way(sequences, cuts, **options), **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_other_rows_and_hidden_keys_change_nothing(device, dtype):
    """They are huge, and so send their warp down the kernels' rare branches."""
    q, k, v = make_qkv(device, dtype, 1, 300, 300)
    want = warpmax.attention(q, k, v, **INVARIANT)[:, :200:2]
    q[:, 1::2] *= 1e4
    k[:, 200:] *= 1e4
    v[:, 200:] *= 1e30
    assert_same_bits(warpmax.attention(q, k, v, **INVARIANT)[:, :200:2], want)


@pytest.mark.parametrize(
    ("queries", "sizes"),
    [(2, [32]), (2, [128]), (40, [64]), (40, [128]), (20, [256]), (1, [256]), (40, [192, 128])],
)
def test_the_size_of_the_batch_changes_nothing(device, queries, sizes):
    """On a GPU, the larger ones leave blocks to fold several chunks themselves."""
    keys, batches = (9000, [3, 40, 700]) if device == "cuda" else (300, [3])
    q, k, v = make_qkv(device, torch.bfloat16, 1, queries, keys, 8, 2, *sizes)
    options = INVARIANT | {"sink": 8 + torch.randn(8, device=device), "return_lse": True}
    wanted = warpmax.attention(q, k, v, **options)
    for batch in batches:
        many = [tokens.expand(batch, -1, -1, -1) for tokens in (q, k, v)]
        lengths = torch.full((batch,), keys, device=device)
        cached = warpmax.attention_cached(*many, lengths, **options)
        for results in (warpmax.attention(*many, **options), cached):
            for got, want in zip(results, wanted, strict=True):
                assert_same_bits(got, want.expand_as(got))


def test_the_machines_settings_change_nothing(device, monkeypatch):
    sequences = make_sequences(device, torch.bfloat16, [70], [3000])
    want = run_alone(sequences, **INVARIANT)
    monkeypatch.setenv("WARPMAX_FREE_MULTIPROCESSORS", "20")
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_same_rows(sequences, want, sequences, run_alone(sequences, **INVARIANT))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_right_padding_changes_nothing(device, dtype):
    q, k, v = make_qkv(device, dtype, 2, 200, 1300, 4, 2, 13, 50)
    hide = torch.arange(1300, device=device) >= torch.tensor([[1100], [1300]], device=device)
    padded = warpmax.attention(q, k, v, hide=hide[:, None, None], batch_invariant=True)
    [(alone, _)] = run_alone([Sequence(q[0], k[0, :1100], v[0, :1100])], batch_invariant=True)
    assert_same_bits(padded[0], alone)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_option_of_attention(device, dtype):
    q, k, v = make_qkv(device, dtype, 2, 100, 1200, 4, 2)
    options = every_option(device, dtype, 2, 4, 100, 1200)
    del options["dropout_p"]
    flags = {"batch_invariant": True, "return_lse": True, "return_probs": True}
    assert_attention(warpmax.attention(q, k, v, **options, **flags), q, k, v, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_ranges_give_the_bits_of_their_matrix(device, dtype):
    q, k, v = make_qkv(device, dtype, 2, 150, 2500, 4, 2)
    runs = torch.randint(2500, (2, 1, 150, 4), device=device).sort().values.unflatten(3, (2, 2))
    keys = torch.arange(2500, device=device)
    hide = ((keys < runs[..., :1]) | (keys >= runs[..., 1:])).all(3)
    got, want = (
        warpmax.attention(q, k, v, **mask, batch_invariant=True)
        for mask in ({"ranges": runs}, {"hide": hide})
    )
    assert_attention((got, None, None), q, k, v, hide=hide)
    assert torch.equal(got, want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("batch", [1, 300])  # few items split their keys
def test_hidden_chunks_change_no_bit(device, dtype, batch):
    q, k, v = make_qkv(device, dtype, batch if device == "cuda" else 1, 70, 5000, 1, 1)
    ranges = torch.tensor([[3, 9], [2100, 3100]], device=device).expand(1, 1, 70, 2, 2)
    got = warpmax.attention(q, k, v, ranges=ranges, batch_invariant=True)
    # Beside a row that sees every key, no chunk is skipped.
    widened = ranges.clone()
    widened[0, 0, ::64, 0, 1] = 5000
    want = warpmax.attention(q, k, v, ranges=widened, batch_invariant=True)
    assert_attention((got, None, None), q, k, v, ranges=ranges)
    assert torch.equal(got[:, 1:64], want[:, 1:64])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_gradients_are_those_of_an_ordinary_call(device, dtype):
    tokens = [t.requires_grad_() for t in make_qkv(device, dtype, 2, 150, 1100, 4, 2)]
    grad = torch.randn_like(tokens[0])
    got, want = (
        torch.autograd.grad(
            warpmax.attention(*tokens, causal=True, batch_invariant=flag), tokens, grad
        )
        for flag in (True, False)
    )
    for ours, ordinary in zip(got, want, strict=True):
        assert (ours - ordinary).norm() <= max(torch.finfo(dtype).eps, 1e-13) * ordinary.norm()


def test_it_holds_under_the_compiler_and_vmap(device):
    def attend(q, k, v):
        return warpmax.attention(q, k, v, **INVARIANT)

    tokens = make_qkv(device, torch.float32, 2, 3, 300)
    want = attend(*tokens)
    assert_same_bits(torch.compile(attend, fullgraph=True, backend="aot_eager")(*tokens), want)
    assert_same_bits(torch.vmap(attend)(*(t[:, None] for t in tokens))[:, 0], want)
    assert_same_bits(torch.func.jvp(attend, tokens, tokens)[0], want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_cpus_softmax_and_log_probs_are_always_invariant(dtype):
    x, target = torch.randn(50, 1001).to(dtype), torch.randint(1001, (50,))
    for function in (lambda x, _: warpmax.softmax(x), warpmax.log_probs):
        assert_same_bits(function(x[7:8].clone(), target[7:8]), function(x, target)[7:8])


def test_dropout_and_the_largest_heads_raise(device):
    q, k, v = make_qkv(device, torch.float32, 1, 3, 3)
    with pytest.raises(ValueError, match=r"dropout_p got 0\.1; with batch_invariant"):
        warpmax.attention(q, k, v, dropout_p=0.1, batch_invariant=True)
    with pytest.raises(ValueError, match="with batch_invariant they take 1 to 256"):
        warpmax.attention(q, k, v.repeat(1, 1, 1, 5), batch_invariant=True)
