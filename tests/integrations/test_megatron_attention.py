"""`DotProductAttention` against Megatron's own, in real models, and against plain PyTorch."""

import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from warpmax.megatron import DotProductAttention

models = pytest.importorskip("benchmarks.training.megatron_models")
Stock = models.DotProductAttention
PackedSeqParams = pytest.importorskip("megatron.core.packed_seq_params").PackedSeqParams
AttnMaskType = pytest.importorskip("megatron.core.transformer.enums").AttnMaskType

# Megatron warns about its own defaults, at every layer.
pytestmark = pytest.mark.filterwarnings(
    "ignore:::megatron.*", "ignore:.*without `pg_collection`:FutureWarning"
)

VOCABULARY, BATCH, LENGTH, LAYERS = 128, 3, 37, 2
SIZES = {"num_layers": LAYERS, "hidden_size": 64, "num_attention_heads": 4}
MLA = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_head_dim": 128,
    "qk_pos_emb_head_dim": 64,
    "v_head_dim": 128,
    "rope_type": "rope",
}


@pytest.fixture
def rank(device, monkeypatch):
    # Megatron's MLA tests for this class of Transformer Engine's, and without that it is None.
    monkeypatch.setattr("megatron.core.transformer.multi_latent_attention.QuantizedTensor", ())
    with models.one_rank(device):
        if device == "cuda":
            models.tensor_parallel.model_parallel_cuda_manual_seed(0, force_reset_rng=True)
        else:
            keep_on_the_cpu(monkeypatch)
        yield device


def keep_on_the_cpu(monkeypatch):
    """Megatron puts its window's mask, and its cache of rotary embeddings, on a GPU."""
    from megatron.core.fusions import fused_softmax
    from megatron.core.models.common.embeddings import RotaryEmbedding

    window_mask, ones = fused_softmax.get_sliding_window_causal_mask, torch.ones
    on_cpu = mock.patch("torch.ones", lambda *shape, dtype, device: ones(shape, dtype=dtype))
    monkeypatch.setattr(fused_softmax, "get_sliding_window_causal_mask", on_cpu(window_mask))
    monkeypatch.setattr(RotaryEmbedding, "forward", lambda self, length, **_: self.get_emb(length))


def build(kind, device, core_attention=DotProductAttention, dtype=torch.float32, **settings):
    # Large weights, so that attention is far from uniform and a wrong mask shows.
    settings = {**SIZES, "init_method_std": 0.15, **settings}
    return models.build(kind, VOCABULARY, LENGTH, dtype, device, core_attention, **settings)


def layer(device, mask_type="causal", **settings):
    config = models.TransformerConfig(**{**SIZES, "attention_dropout": 0.0, **settings})
    return DotProductAttention(config, 1, AttnMaskType[mask_type], "self").to(device)


def some_tokens(device, batch=BATCH):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(VOCABULARY, (batch, LENGTH), generator=generator).to(device)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters()}}


def assert_alike(results, wanted, tolerance=1e-4):
    assert results.keys() == wanted.keys()
    for name, want in wanted.items():
        assert (results[name].float() - want).norm() <= tolerance * want.norm(), name


def gpt_gradients(model, device, mask=None):
    return gradients(model, models.gpt_loss(model, some_tokens(device), mask))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_query_groups": 2},
        {"num_query_groups": 1, "kv_channels": 24},
        {"softmax_scale": 0.4},
        {"apply_query_key_layer_scaling": True, "attn_logit_softcapping": 2.0},
        {"window_size": (9, 0), "window_attn_skip_freq": 2},
        {"softmax_type": "off-by-one"},
        {"softmax_type": "learnable", "num_query_groups": 2, "window_size": (5, 0)},
    ],
    ids=str,
)
def test_gpt_has_the_stock_weights_loss_and_gradients(rank, attention_calls, settings):
    stock, ours = build("gpt", rank, Stock, **settings), build("gpt", rank, **settings)
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    wanted = gpt_gradients(stock, rank, models.causal_mask(1, LENGTH, rank))
    assert not attention_calls
    assert_alike(gpt_gradients(ours, rank), wanted)
    assert len(attention_calls) == LAYERS


@pytest.mark.parametrize("batch", [1, BATCH])
def test_gpt_takes_the_data_loaders_mask(rank, batch):
    documents = (
        torch.arange(LENGTH, device=rank) // torch.arange(7, 7 + batch, device=rank)[:, None]
    )
    apart = documents[:, None, :, None] != documents[:, None, None, :]
    mask = models.causal_mask(batch, LENGTH, rank) | apart
    wanted = gpt_gradients(build("gpt", rank, Stock), rank, mask)
    assert_alike(gpt_gradients(build("gpt", rank), rank, mask), wanted)


def test_bf16_gpt_is_as_near_to_fp32_as_the_stock_one(rank):
    mask = models.causal_mask(1, LENGTH, rank)
    settings = {"softmax_type": "learnable", "num_query_groups": 2}
    stock = build("gpt", rank, Stock, torch.bfloat16, **settings)
    ours = build("gpt", rank, dtype=torch.bfloat16, **settings)
    exact = build("gpt", rank, Stock, **settings)
    exact.load_state_dict(stock.state_dict())
    wanted = gpt_gradients(exact, rank, mask)

    def error(results):
        return torch.cat([(results[name] - wanted[name]).flatten() for name in wanted]).norm()

    assert error(gpt_gradients(ours, rank)) <= 2 * error(gpt_gradients(stock, rank, mask))


def test_padded_bert(rank):
    tokens = some_tokens(rank)
    real = torch.arange(LENGTH, device=rank) < torch.tensor([[LENGTH], [20], [3]], device=rank)

    def results(model):
        return gradients(model, model(tokens, real.long(), lm_labels=tokens)[0][real].mean())

    assert_alike(results(build("bert", rank)), results(build("bert", rank, Stock)))


def explicit(q, k, v, hide=None, bias=0, scale=None):
    """Plain PyTorch, from `[S, B, H, D]` to `[S, B, H * Dv]`."""
    k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (k, v))
    scores = torch.einsum("qbhd,kbhd->bhqk", q, k) * (scale or q.shape[-1] ** -0.5) + bias
    if hide is not None:
        scores = scores.masked_fill(hide, -torch.inf)
    return torch.einsum("bhqk,kbhd->qbhd", scores.softmax(-1), v).flatten(2)


class ExplicitMla(torch.nn.Module):
    """The stock class takes neither MLA's arguments nor its head sizes."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, q, k, v, mask, **_):
        return explicit(q, k, v, mask, scale=self.scale)


def test_mla(rank):
    mask = models.causal_mask(1, LENGTH, rank)
    wanted = gpt_gradients(build("mla", rank, ExplicitMla, **MLA), rank, mask)
    assert_alike(gpt_gradients(build("mla", rank, **MLA), rank), wanted)


def packing(lengths, slots, device):
    offsets, padded = (
        torch.tensor([0, *sizes], device=device).cumsum(0).int() for sizes in (lengths, slots)
    )
    padded = None if slots == lengths else padded
    return PackedSeqParams("thd", offsets, offsets, padded, padded, max(slots), max(slots))


@pytest.mark.parametrize("kind", ["gpt", "mla"])
@pytest.mark.parametrize("lengths", [(12, 4, 21), (9, 1, 20)], ids=["tight", "padded"])
def test_packed_documents_match_each_alone(rank, kind, lengths):
    slots = (12, 4, 21)
    settings = MLA if kind == "mla" else {"num_query_groups": 2, "softmax_type": "learnable"}
    tokens = some_tokens(rank, batch=1)
    positions = torch.cat([torch.arange(slot, device=rank) for slot in slots])[None]

    def documents(row):
        return [part[:, :n] for part, n in zip(row.split(slots, 1), lengths, strict=True)]

    alone = build(kind, rank, ExplicitMla if kind == "mla" else Stock, **settings)
    losses = [
        alone(ids, places, models.causal_mask(1, ids.shape[1], rank), labels=ids)
        for ids, places in zip(documents(tokens), documents(positions), strict=True)
    ]
    wanted = gradients(alone, torch.cat(losses, 1).mean())

    ours = build(kind, rank, **settings)
    params = packing(lengths, slots, rank)
    losses = ours(tokens, positions, None, labels=tokens, packed_seq_params=params)
    assert_alike(gradients(ours, torch.cat(documents(losses), 1).mean()), wanted)


def qkv(device, queries=7, keys=7, batch=2):
    shapes = [(queries, batch, 4, 16), (keys, batch, 2, 16), (keys, batch, 2, 8)]
    return [torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes]


def assert_same_function(out, want, inputs):
    assert out.is_contiguous()
    assert_close(out, want)
    grad = torch.randn_like(want)
    assert_close(torch.autograd.grad(out, inputs, grad), torch.autograd.grad(want, inputs, grad))


@pytest.mark.parametrize("mask_type", list(AttnMaskType), ids=lambda member: member.name)
def test_the_calls_mask_type_wins_and_joins_the_mask(device, mask_type):
    inputs = qkv(device, queries=5)
    hide = torch.rand(2, 1, 5, 7, device=device) < 0.3
    hide[..., 0] = False
    causal = "causal" in mask_type.name
    future = torch.ones(5, 7, dtype=torch.bool, device=device).triu(3) & causal
    out = layer(device, "no_mask" if causal else "causal")(*inputs, hide, attn_mask_type=mask_type)
    assert_same_function(out, explicit(*inputs, hide | future), inputs)


@pytest.mark.parametrize("shape", [(2, 4, 7, 7), (1, 4, 7, 7), (1, 1, 7, 7)], ids=str)
def test_bias(device, shape):
    inputs = qkv(device)
    bias = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    out = layer(device, "no_mask")(*inputs, None, attention_bias=bias)
    assert_same_function(out, explicit(*inputs, bias=bias), [*inputs, bias])


def test_cross_attention_takes_a_pair_of_padding_masks(device):
    inputs = qkv(device, queries=5)
    ends = torch.tensor([5, 3], device=device).view(2, 1, 1, 1)
    padding = tuple(torch.arange(length, device=device) >= ends for length in (5, 7))
    want = explicit(*inputs, padding[1]).clone()
    want[3:, 1] = 0
    assert_same_function(layer(device, "padding")(*inputs, padding), want, inputs)


def test_a_decoding_step_keeps_its_window(device):
    q, k, v = qkv(device, queries=1)
    out = layer(device, window_size=(2, 0))(q, k, v, None, attn_mask_type=AttnMaskType.no_mask)
    assert_close(out, explicit(q, k[-3:], v[-3:]))


def test_input_stored_batch_first(device):
    inputs = qkv(device)
    views = [t.transpose(0, 1).contiguous().transpose(0, 1) for t in inputs]
    assert_same_function(layer(device, "no_mask")(*views, None), explicit(*inputs), inputs)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_training_call_copies_nothing(device, batch, attention_calls):
    inputs = qkv(device, batch=batch)
    out = layer(device, "no_mask")(*inputs, None)
    (call,) = attention_calls
    assert [t.data_ptr() for t in (call.q, call.k, call.v)] == [t.data_ptr() for t in inputs]
    assert out._base.shape[:2] == (1, len(out))
    assert_same_function(out, explicit(*inputs), inputs)


def test_saved_tensors_and_the_gradient_may_come_back_in_any_layout(device):
    def reversed_strides(tensor):
        axes = range(tensor.dim())[::-1]
        return tensor.detach().permute(*axes).contiguous().permute(*axes)

    inputs = qkv(device)
    with torch.autograd.graph.saved_tensors_hooks(reversed_strides, lambda tensor: tensor):
        out = layer(device, "no_mask")(*inputs, None)
    grad = reversed_strides(torch.randn_like(out))
    want = torch.autograd.grad(explicit(*inputs), inputs, grad)
    assert_close(torch.autograd.grad(out, inputs, grad), want)


@pytest.mark.parametrize("changed", range(4))
def test_changing_a_saved_tensor_raises(device, changed):
    inputs = [t.clone() for t in qkv(device)]
    out = layer(device)(*inputs, None)
    [*inputs, out][changed].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_forward_mode_and_the_second_derivative(device):
    inputs, attention = [t.detach().double().requires_grad_() for t in qkv(device)], layer(device)

    def function(*inputs):
        return attention(*inputs, None)

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_every_way_to_call_it_agrees(device):
    inputs, module = qkv(device), layer(device, "no_mask")
    with torch.no_grad():
        assert_close(module(*inputs, None), explicit(*inputs))
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_same_function(compiled(*inputs, None), explicit(*inputs), inputs)
    got = torch.func.grad(lambda q: module(q, *inputs[1:], None).sum())(inputs[0])
    assert_close(got, torch.autograd.grad(explicit(*inputs).sum(), inputs[0])[0])
    with torch.autocast(device, torch.bfloat16):
        assert module(*(t.float() for t in inputs), None).dtype == torch.bfloat16


@pytest.mark.parametrize("longest", [None, torch.tensor(4)], ids=str)
def test_packed_cross_attention_with_any_form_of_the_longest_length(device, longest):
    q, k, v = qkv(device, queries=5, batch=1)
    offsets = [torch.tensor(starts, device=device) for starts in ([0, 2, 5], [0, 4, 7])]
    params = PackedSeqParams("thd", *offsets, max_seqlen_q=longest, max_seqlen_kv=longest)
    out = layer(device, "padding")(q[:, 0], k[:, 0], v[:, 0], None, packed_seq_params=params)
    want = torch.cat([explicit(q[:2], k[:4], v[:4]), explicit(q[2:], k[4:], v[4:])])
    assert_same_function(out, want[:, 0], [q, k, v])


def test_dropout_has_its_rate_in_training_only(rank):
    q = torch.zeros(64, 2, 4, 64, device=rank)
    identity = torch.eye(64, device=rank)[:, None, None].expand_as(q)
    attention = layer(rank, "no_mask", attention_dropout=0.25)
    kept = (attention(q, q, identity, None) != 0).view(q.shape)
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.015)
    assert not torch.equal(kept[:, 0], kept[:, 1])
    assert attention.eval()(q, q, identity, None).all()


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_dropout_forks_the_tracker_when_the_stock_class_does(rank, sequence_parallel):
    attention = layer(rank, attention_dropout=0.5)
    attention.config.sequence_parallel = sequence_parallel
    stock = Stock(attention.config, 1, AttnMaskType.causal, "self")
    q, mask = torch.randn(7, 2, 4, 16, device=rank), models.causal_mask(1, 7, rank)
    with mock.patch.object(models.tensor_parallel, "get_cuda_rng_tracker") as tracker:
        for module in (stock, attention):
            tracker.reset_mock()
            module(q, q, q, mask)
            assert tracker().fork().__enter__.call_count == (0 if sequence_parallel else 1)


@pytest.mark.cuda
def test_dropout_draws_from_the_trackers_generator_alone():
    with models.one_rank("cuda"):
        models.tensor_parallel.model_parallel_cuda_manual_seed(0, force_reset_rng=True)
        tracker = models.tensor_parallel.get_cuda_rng_tracker()
        attention, inputs = layer("cuda", attention_dropout=0.5), qkv("cuda")
        states, default = tracker.get_states(), torch.cuda.get_rng_state()
        first, second = attention(*inputs, None), attention(*inputs, None)
        assert torch.equal(torch.cuda.get_rng_state(), default)
        assert not torch.equal(first, second)
        tracker.set_states(states)
        torch.cuda.manual_seed(1)
        assert torch.equal(attention(*inputs, None), first)


@pytest.mark.cuda
def test_recomputation_repeats_the_dropout_mask(attention_calls):
    with models.one_rank("cuda"):
        wanted = gpt_gradients(build("gpt", "cuda", attention_dropout=0.3), "cuda")
        model = build("gpt", "cuda", attention_dropout=0.3, recompute_granularity="selective")
        attention_calls.clear()
        assert_alike(gpt_gradients(model, "cuda"), wanted)
        assert len(attention_calls) == 2 * LAYERS


@pytest.mark.parametrize("softmax_type", ["vanilla", "off-by-one", "learnable"])
def test_distributed_checkpoint_has_the_stock_entries(rank, softmax_type):
    def entries(core_attention):
        model = build("gpt", rank, core_attention, softmax_type=softmax_type)
        group = models.parallel_state.get_data_parallel_group(with_context_parallel=True)
        shards = model.sharded_state_dict(metadata={"dp_cp_group": group})
        marks = {n: getattr(p, "partition_dim", None) for n, p in model.named_parameters()}
        return {key: shard.without_data() for key, shard in shards.items()}, marks

    assert entries(DotProductAttention) == entries(Stock)


@pytest.mark.parametrize("setting", ["qk_clip", "log_max_attention_logit"])
def test_the_largest_logits_leave_out_padding_and_add_up_over_calls(device, setting):
    module = layer(device, "no_mask")
    setattr(module.config, setting, True)
    q, k = torch.randn(2, 9, BATCH, 4, 16, device=device)
    scores = torch.einsum("qbhd,kbhd->hbqk", q, k) * module.softmax_scale
    padding = (torch.arange(9, device=device) >= 4).expand(BATCH, 1, 1, 9)
    module(q, k, k, (padding, padding))
    assert_close(module.current_max_attn_logits, scores[..., :4, :4].amax((1, 2, 3)))
    module(q, k, k, None)
    module(q / 2, k, k, None)
    assert_close(module.current_max_attn_logits, scores.amax((1, 2, 3)))


def test_a_head_with_only_negative_logits_is_not_clipped(device):
    module = layer(device, "no_mask")
    module.config.qk_clip = True
    q = torch.ones(9, BATCH, 4, 16, device=device)
    module(q, -q, q, None)
    factors = (module.config.qk_clip_threshold / module.current_max_attn_logits).clamp(max=1)
    assert factors.tolist() == [1] * 4


def test_qk_clip_brings_a_gpts_logits_to_its_threshold(rank):
    model = build("gpt", rank, qk_clip=True, qk_clip_threshold=1.0, add_bias_linear=False)
    attention, tokens = model.decoder.layers[0].self_attention, some_tokens(rank)
    positions = torch.arange(LENGTH, device=rank).expand_as(tokens)
    with torch.no_grad():
        model.eval()(tokens, positions, None)
        assert (attention.core_attention.current_max_attn_logits > 1.5).all()
        attention.clip_qk()
        model(tokens, positions, None)
    assert_close(attention.core_attention.current_max_attn_logits, torch.ones(4, device=rank))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("context_parallel_size", 2),
        ("fp8_dot_product_attention", True),
        ("softmax_type", "other"),
    ],
)
def test_unserved_settings_raise(name, value):
    config = models.TransformerConfig(**SIZES)
    setattr(config, name, value)
    with pytest.raises(ValueError, match=name):
        DotProductAttention(config, 1, AttnMaskType.causal, "self")


def test_batch_invariant_mode_gives_a_token_the_same_bits_in_any_batch(device):
    attention = layer(device)
    attention.config.batch_invariant_mode = True
    tokens = [torch.randn(300, 3, 4, 16, device=device).bfloat16() for _ in "qkv"]
    want = attention(*tokens, None)[:290, 1]
    own = [t[:290, 1:2] for t in tokens]
    assert torch.equal(attention(*own, None)[:, 0], want)
    assert torch.equal(attention(own[0][-1:], *own[1:], None)[0, 0], want[-1])
    packed = [torch.cat([t[:9, 0], t[:290, 1]]) for t in tokens]
    params = packing((9, 290), (9, 290), device)
    assert torch.equal(attention(*packed, None, packed_seq_params=params)[9:], want)

    attention.attention_dropout.p = 0.1
    with pytest.raises(ValueError, match="with batch_invariant it takes 0"):
        attention.cpu()(*(t.cpu() for t in own), None)
    attention.cp_group = mock.Mock()
    with pytest.raises(ValueError, match="cannot serve it with context parallelism"):
        attention(*own, None)


def test_bad_calls_raise():
    attention, dense = layer("cpu"), qkv("cpu")
    packed, params = [t[:, 0] for t in dense], packing((3, 4), (3, 4), "cpu")
    hide = torch.zeros(2, 1, 1, 7, dtype=torch.bool)
    with pytest.raises(ValueError, match=r"query got shape.*sequence, batch"):
        attention(*packed, None)
    with pytest.raises(ValueError, match=r"query got shape.*when packed"):
        attention(*dense, None, packed_seq_params=params)
    with pytest.raises(ValueError, match="attn_mask_type got 'prefix'"):
        attention(*dense, None, attn_mask_type="prefix")
    with pytest.raises(ValueError, match="attention_mask got 3 masks"):
        attention(*dense, (hide, hide, hide))
    with pytest.raises(ValueError, match="the queries' padding"):
        attention(*dense, (hide[..., :5], hide))
    with pytest.raises(ValueError, match="attention_bias got a tensor"):
        attention(*packed, None, attention_bias=torch.zeros(7), packed_seq_params=params)
    with pytest.raises(ValueError, match="attention_mask is arbitrary"):
        attention(*packed, hide, attn_mask_type="arbitrary", packed_seq_params=params)
    with pytest.raises(ValueError, match="qkv_format got 'bshd'"):
        attention(*dense, None, packed_seq_params=PackedSeqParams("bshd"))
    with pytest.raises(TypeError, match="cu_seqlens_q got NoneType"):
        attention(*packed, None, packed_seq_params=PackedSeqParams("thd"))
    params.local_cp_size = 2
    with pytest.raises(ValueError, match="local_cp_size got 2"):
        attention(*packed, None, packed_seq_params=params)


def test_benchmarks_steps_train_alike(device, attention_calls):
    losses = {}
    for name in models.CORE_ATTENTIONS:
        attention_calls.clear()
        with models.gpt_training_step(name, device, tiny=True, dropout=0.0) as (step, _):
            losses[name] = [step().item() for _ in range(2)]
        assert len(attention_calls) == (2 * LAYERS if name == "warpmax" else 0)
    for name in ("warpmax", "sdpa"):
        assert losses[name] == pytest.approx(losses["eager"], rel=1e-3)


def test_example(device, monkeypatch, capsys, attention_calls):
    script = str(Path(__file__).parents[2] / "examples" / "megatron_gpt.py")
    monkeypatch.setattr(sys, "argv", [script, "--device", device])
    runpy.run_path(script, run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(attention_calls) == LAYERS * len(losses)
    assert losses[-1] < losses[0] - 0.5
