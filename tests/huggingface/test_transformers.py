"""Small random transformers models on warpmax, against "eager"."""

import subprocess
import sys

import pytest
import torch
import transformers
from transformers import masking_utils
from transformers_checks import assert_like_eager, assert_no_matrices, assert_same_results, results
from transformers_models import LAYERS, TOKENS, batch, build, pair

from warpmax import _reference

decoders = pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])


def test_import_leaves_transformers_alone_and_register_names_what_is_missing():
    program = """
import sys, warpmax
assert "transformers" not in sys.modules
sys.modules["transformers"] = None
warpmax.transformers.register()
"""
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "ImportError: warpmax.transformers needs transformers 5.17 or later" in error


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize(
    "kind", ["llama", "gemma2", "gemma4_text", "gpt_oss", "gpt2", "modernbert"]
)
def test_logits_and_gradients(device, attention_calls, kind, padding):
    inputs = batch(device, padding)
    assert_like_eager(*pair(kind, device), inputs, inputs.get("attention_mask"))
    assert len(attention_calls) == LAYERS
    assert_no_matrices(attention_calls)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gemma4_text", "gpt_oss", "t5"])
def test_bf16_is_as_accurate_as_eager(backend, attention_calls, kind, autocast):
    inputs = batch(backend, "right", tokens=150)
    if kind == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"]

    def flat_results(attention, half):
        model = build(kind, attention, backend).bfloat16()
        with torch.autocast(backend, torch.bfloat16, enabled=half and autocast):
            model = model if half and not autocast else model.float()
            logits, gradients = results(model, inputs, inputs["attention_mask"])
        return logits.float(), torch.cat([g.float().flatten() for g in gradients.values()])

    runs = flat_results("warpmax", True), flat_results("eager", True), flat_results("eager", False)
    for ours, eager, exact in zip(*runs, strict=True):
        assert (ours - exact).norm() <= 2 * (eager - exact).norm()
    assert len(attention_calls) == LAYERS * (3 if kind == "t5" else 1)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("padding", "tokens"), [(None, 3), (None, 9), ("left", 9)])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "gpt2"])
def test_generation(device, attention_calls, kind, padding, tokens, cache):
    inputs = batch(device, padding, tokens)
    got, want = (
        model.generate(
            **inputs,
            max_new_tokens=6,
            do_sample=False,
            cache_implementation=cache,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        for model in pair(kind, device)
    )
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.logits, want.logits, rtol=0, atol=1e-4)
    assert len(attention_calls) == 6 * LAYERS
    assert_no_matrices(attention_calls)


@pytest.mark.parametrize("cache_class", [transformers.DynamicCache, transformers.StaticCache])
@decoders
@torch.no_grad()
def test_prefill_in_pieces(device, attention_calls, kind, cache_class):
    ours, eager = pair(kind, device)
    tokens = batch(device)["input_ids"]
    size = {"max_cache_len": 32} if cache_class is transformers.StaticCache else {}
    cache = cache_class(config=ours.config, **size)
    got = [ours(piece, past_key_values=cache).logits for piece in tokens.split([2, 3, 1, 8, 7], 1)]
    torch.testing.assert_close(torch.cat(got, 1), eager(tokens).logits, rtol=0, atol=1e-4)
    assert len(attention_calls) == 5 * LAYERS
    assert_no_matrices(attention_calls)


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "not reentrant"])
def test_position_bias(device, attention_calls, checkpointing):
    inputs = batch(device, "right") | {"decoder_input_ids": batch(device, tokens=8)["input_ids"]}
    found = []
    for attention in ("warpmax", "eager"):
        model = build("t5", attention, device, dropout_rate=0.0).train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
        logits = model(**inputs, use_cache=False).logits
        logits.square().mean().backward()
        found.append((logits, {name: p.grad for name, p in model.named_parameters()}))
    assert_same_results(*found)
    assert len(attention_calls) == 3 * LAYERS * (2 if checkpointing else 1)
    first, second = (call.bias for call in attention_calls[:2])
    assert first.stride()[2:] == (24, 1)
    assert first is second or checkpointing == "reentrant"


def test_dropout_acts_in_training_only(device, attention_calls):
    model, inputs = build("llama", "warpmax", device, attention_dropout=0.25), batch(device)
    assert torch.equal(model(**inputs).logits, model(**inputs).logits)
    maps = model.train()(**inputs, output_attentions=True).attentions[0]
    visible = torch.ones_like(maps, dtype=torch.bool).tril()
    assert (maps[visible] == 0).float().mean().item() == pytest.approx(0.25, abs=0.04)
    assert len(attention_calls) == 3 * LAYERS


@pytest.mark.parametrize(
    ("kind", "packed"), [("llama", False), ("gemma2", True), ("gpt_oss", False), ("gpt2", False)]
)
def test_attention_maps(device, attention_calls, kind, packed):
    inputs = batch(device, None if packed else "right") | {"use_cache": False}
    if packed:
        inputs["position_ids"] = torch.arange(TOKENS, device=device)[None] % 8
    ours, eager = pair(kind, device)
    got, want = (model(**inputs, output_attentions=True).attentions for model in (ours, eager))
    assert len(got) == len(attention_calls) == LAYERS
    torch.testing.assert_close(got, want)
    (grad,), (exact,) = (
        torch.autograd.grad(
            maps[-1][..., -1, :].square().sum(), model.get_input_embeddings().weight
        )
        for maps, model in ((got, ours), (want, eager))
    )
    torch.testing.assert_close(grad, exact, rtol=0, atol=2e-5 * exact.abs().max().item())
    ours(**inputs, output_hidden_states=True)
    assert [call.wants_probs for call in attention_calls] == [True] * LAYERS + [False] * LAYERS


def test_chunked_attention(attention_calls):
    inputs = batch(padding="left")
    assert_like_eager(*pair("llama4_text"), inputs, inputs["attention_mask"])
    assert len(attention_calls) == LAYERS
    assert_no_matrices(attention_calls)


def test_a_decoder_run_both_ways(attention_calls):
    assert_like_eager(*pair("gemma2"), batch() | {"is_causal": False, "use_cache": False})
    assert len(attention_calls) == LAYERS


def test_a_mask_from_the_caller_says_all(device, attention_calls):
    ours, eager = pair("llama", device)
    inputs, keep = batch(device), torch.rand(2, 1, TOKENS, TOKENS, device=device) > 0.3
    added = torch.where(keep, 0, torch.finfo(torch.float32).min)
    want = results(eager, inputs | {"attention_mask": added})
    for mask in (keep, added):
        assert_same_results(results(ours, inputs | {"attention_mask": mask}), want)
    assert len(attention_calls) == 2 * LAYERS


@pytest.mark.parametrize("padding", [None, "right"])
@pytest.mark.parametrize("kind", ["bloom", "xglm", "mpt", "doge"])
def test_models_that_read_the_mask_stay_right(attention_calls, kind, padding):
    inputs = batch(padding=padding)
    with pytest.warns(UserWarning, match="reads its attention mask itself"):
        assert_like_eager(*pair(kind), inputs, inputs.get("attention_mask"))
    assert len(attention_calls) == (LAYERS if kind == "doge" else 0)


@pytest.mark.filterwarnings("ignore:This model reads")
def test_an_edit_of_the_mask_counts():
    def hide_a_key(layer, arguments, keywords):
        keywords["attention_mask"][..., 3] = -torch.inf

    models = pair("llama")
    for model in models:
        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    with torch.no_grad():
        inputs = batch()
        torch.testing.assert_close(*(m(**inputs).logits for m in models), rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore:This model reads")
def test_the_mask_moves_and_casts_as_a_tensor_does():
    arguments = torch.zeros(2, TOKENS, 1), batch(padding="left")["attention_mask"], None
    ours, eager = (
        masking_utils.create_sliding_window_causal_mask(model.config, *arguments)
        for model in pair("gemma2")
    )
    assert ours.to("cpu", non_blocking=True) is ours
    assert ours.to("meta").hide.is_meta
    assert torch.equal(ours.to(torch.float64), eager.double())
    assert torch.equal(
        torch.cat([ours, ours[..., :2] == 0], -1), torch.cat([eager, eager[..., :2] == 0], -1)
    )


@pytest.mark.parametrize(
    ("queries", "keywords", "meaning"),
    [
        (4, {}, {"causal": True, "align": "top_left"}),
        (1, {}, {}),
        (1, {"sliding_window": 3}, {"window": (2, 0)}),
        (9, {"sliding_window": (3, -1), "is_causal": False}, {"window": (3, None)}),
        (9, {"sliding_window": 3, "is_causal": False}, {"window": (2, 2)}),
    ],
)
def test_a_layer_without_a_mask(device, queries, keywords, meaning):
    layer = build("llama", "warpmax").model.layers[0].self_attn
    q, k, v = (torch.randn(2, length, 4, 16, device=device) for length in (queries, 9, 9))
    forward = transformers.AttentionInterface()["warpmax"]
    out, _ = forward(layer, *(t.transpose(1, 2) for t in (q, k, v)), None, **keywords)
    torch.testing.assert_close(out, _reference.attention(q, k, v, **meaning)[0])


def test_a_mask_that_hides_nothing_overrules_is_causal():
    """As when a decoder's layers are made bidirectional by their mask alone."""
    ours, eager = pair("bert")
    for layer in ours.bert.encoder.layer:
        layer.attention.self.is_causal = True
    assert_like_eager(ours, eager, batch())


def test_compiles_whole():
    ours, eager = pair("gemma2")
    inputs = batch(padding="left")
    ours.compile(fullgraph=True, backend="eager")
    assert_like_eager(ours, eager, inputs, inputs["attention_mask"])


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"cu_seq_lens_q": torch.tensor([0, 42])}, TypeError, "two tensors, or neither"),
        ({"attention_mask": torch.ones(2, 1, TOKENS, TOKENS).long()}, TypeError, "True = keep"),
    ],
)
def test_malformed_arguments_raise(keywords, error, message):
    with pytest.raises(error, match=message):
        build("llama", "warpmax")(**batch(), **keywords)


def test_a_mask_for_other_keys_raises():
    model = build("llama", "warpmax")
    mask = masking_utils.create_causal_mask(model.config, torch.zeros(2, 5, 1), None, None)
    with pytest.raises(ValueError, match="made for 5 queries and 5 keys"):
        model(**batch(), attention_mask=mask)
