"""Documents that are packed into a row stay apart."""

import itertools

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils
from transformers_checks import assert_like_eager, assert_no_matrices, assert_same_results, results
from transformers_models import LAYERS, TOKENS, batch, build, pair
from transformers_sweep.flash import on_flash_attention_2

import warpmax

DECODERS = ["llama", "gemma2", "gpt_oss"]
LENGTHS = [9, 1, 11]


def one_row(device="cpu", first_position=0):
    positions = torch.cat([torch.arange(length, device=device) for length in LENGTHS])
    return {
        "input_ids": batch(device)["input_ids"][:1],
        "position_ids": positions[None] + first_position,
    }


def each_alone(eager, inputs):
    padded = {
        name: torch.nn.utils.rnn.pad_sequence(inputs[name][0].split(LENGTHS), batch_first=True)
        for name in ("input_ids", "position_ids")
    }
    keep = padded["input_ids"] != 0
    return results(eager, padded | {"attention_mask": keep}, keep)


def assert_all_varlen(calls):
    assert [call.max_seqlen_q for call in calls] == [max(LENGTHS)] * LAYERS


@pytest.mark.parametrize("told_by", ["position_ids", "cu_seq_lens", "max_length too", "padded"])
@pytest.mark.parametrize("kind", DECODERS)
def test_packed_documents(device, attention_calls, kind, told_by):
    ours, eager = pair(kind, device)
    lengths = [9, 1, 11, 4, 17]  # two rows
    inputs = batch(device)
    documents = inputs["input_ids"].flatten().split(lengths)
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])
    inputs |= {"position_ids": positions.view(2, -1), "use_cache": told_by != "position_ids"}
    if told_by != "position_ids":
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    if told_by == "max_length too":
        inputs |= {"max_length_q": 17, "max_length_k": 17}
    if told_by == "padded":
        inputs["attention_mask"] = batch(device, "right")["attention_mask"]
        documents = [*documents[:-1], documents[-1][:-5]]

    got = results(ours, inputs, inputs.get("attention_mask"))
    assert len(attention_calls) == LAYERS
    if told_by != "padded":
        longest = 2 * TOKENS if told_by == "cu_seq_lens" else 17
        assert all(call.max_seqlen_q == longest for call in attention_calls)
    padded = torch.nn.utils.rnn.pad_sequence(documents, batch_first=True)
    assert_same_results(got, results(eager, {"input_ids": padded}, padded != 0))


@pytest.mark.parametrize("mask_of_ones", [False, True])
@pytest.mark.parametrize("first_position", [0, 2])
@pytest.mark.parametrize("kind", [*DECODERS, "gpt2", "bert"])
def test_positions_alone_part_one_row(device, attention_calls, kind, first_position, mask_of_ones):
    """With the default cache, where "eager" lets the documents see each other."""
    ours, eager = pair(kind, device)
    inputs = one_row(device, first_position)
    if mask_of_ones:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    assert_same_results(results(ours, inputs), each_alone(eager, inputs))
    assert_all_varlen(attention_calls)


def test_positions_part_documents_under_chunks():
    ours, eager = pair("llama")
    inputs = one_row()
    ours.config.attention_chunk_size = 6
    states = torch.zeros(1, TOKENS, 1)
    chunks = masking_utils.create_chunked_causal_mask(ours.config, states, None, None)
    tokens = torch.arange(TOKENS)
    groups = torch.stack([tokens // 6, (inputs["position_ids"][0] == 0).cumsum(0)], 1)
    keep = (groups[:, None] == groups).all(-1).tril()[None, None]
    want = results(eager, inputs | {"attention_mask": torch.where(keep, 0, -torch.inf)})
    assert_same_results(results(ours, inputs | {"attention_mask": chunks}), want)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@torch.no_grad()
def test_positions_part_documents_in_a_static_cache(device, kind):
    ours, inputs = build(kind, "warpmax", device), one_row(device)
    cache = transformers.StaticCache(config=ours.config, max_cache_len=32)
    got = ours(**inputs, past_key_values=cache).logits
    torch.testing.assert_close(got, ours(**inputs, use_cache=False).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "bert", "modernbert"])
def test_positions_part_what_flash_attention_2_parts(kind):
    """ModernBERT shows its positions to no attention function, so neither parts it."""
    ours, eager = pair(kind)
    inputs = one_row()
    with on_flash_attention_2(eager):
        assert_like_eager(ours, eager, inputs)


@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", [*DECODERS, "bert"])
def test_the_flattening_collator(attention_calls, kind, use_cache, offsets):
    ours, eager = pair(kind)
    inputs = collated(offsets)
    got = results(ours, inputs | {"use_cache": use_cache})
    assert_all_varlen(attention_calls)
    assert_same_results(got, each_alone(eager, inputs))


def test_offsets_part_modernbert(attention_calls):
    ours, eager = pair("modernbert")
    inputs = collated(offsets=True)
    assert_same_results(results(ours, inputs), each_alone(eager, inputs))
    assert_all_varlen(attention_calls)


def collated(offsets):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=offsets)
    return collator([{"input_ids": d.tolist()} for d in one_row()["input_ids"][0].split(LENGTHS)])


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_positions_of_padding_mark_no_document(side):
    keep = batch(padding=side)["attention_mask"][1:]
    inputs = one_row() | {"attention_mask": keep, "position_ids": (keep.cumsum(1) - 1) * keep}
    assert_like_eager(*pair("llama"), inputs, keep)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_from_one_row(attention_calls, cache):
    tokens = one_row()["input_ids"]
    options = {"max_new_tokens": 4, "do_sample": False, "disable_compile": True}
    got, want = (m.generate(tokens, cache_implementation=cache, **options) for m in pair("gemma2"))
    assert torch.equal(got, want)
    assert_no_matrices(attention_calls)


def test_a_document_starts_only_where_all_axes_start_again():
    layer = build("llama", "warpmax").model.layers[0].self_attn
    forward = transformers.AttentionInterface()["warpmax"]
    q = torch.randn(1, 4, 8, 16)
    image = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1]])  # time, row and column
    got, _ = forward(layer, q, q, q, None, position_ids=image.repeat(1, 2)[:, None])
    alone = [forward(layer, half, half, half, None)[0] for half in q.chunk(2, 2)]
    torch.testing.assert_close(got, torch.cat(alone, 1))


class Waits(TorchDispatchMode):
    """Counts the operators that wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name = operator.overloadpacket.__name__
        self.count += name in ("equal", "nonzero", "_local_scalar_dense", "item", "is_nonzero")
        return operator(*arguments, **keywords or {})


def without_masks(model):
    for layer in model.model.layers:
        layer.register_forward_pre_hook(
            lambda _, arguments, keywords: (arguments, keywords | {"attention_mask": None}),
            with_kwargs=True,
        )
    return model


@pytest.mark.parametrize("prepare", [lambda model: model, without_masks], ids=["masks", "no masks"])
@torch.no_grad()
def test_more_layers_add_no_wait(prepare):
    counts = []
    for layers in (2, 6):
        model = prepare(build("gemma2", "warpmax", num_hidden_layers=layers))
        with Waits() as waits:
            model(**one_row())
        counts.append(waits.count)
    assert counts[0] == counts[1] > 0


@torch.inference_mode()
def test_layers_without_a_mask_follow_positions_that_were_overwritten():
    model, masked = without_masks(build("llama", "warpmax")), build("llama", "warpmax")
    inputs = one_row()
    for _ in range(2):
        assert torch.equal(model(**inputs).logits, masked(**inputs).logits)
        inputs["position_ids"].copy_(torch.arange(TOKENS) % 8)


@pytest.mark.parametrize("padding", [0, 5])
def test_compiling_changes_no_result(padding):
    model, inputs = build("gemma2", "warpmax"), one_row()
    keep = inputs["attention_mask"] = (torch.arange(TOKENS) < TOKENS - padding)[None]
    want = results(model, inputs, keep)
    model.compile(fullgraph=True, backend="eager")
    assert_same_results(results(model, inputs, keep), want)


def test_a_layer_compiled_alone_keeps_documents_apart():
    model = build("gpt_oss", "warpmax")
    inputs = batch() | {"position_ids": torch.arange(TOKENS)[None] % 8, "use_cache": False}
    want = results(model, inputs)
    model.model.layers[0].self_attn.compile(fullgraph=True, backend="eager")
    assert_same_results(results(model, inputs), want)


def test_offsets_that_leave_the_padding_out_are_refused():
    offsets = torch.tensor([0, TOKENS, 2 * TOKENS - 5])
    with pytest.raises(ValueError, match="the padding too"):
        pair("llama")[0](**batch("cpu", "right"), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


def test_a_reused_mask_follows_the_positions_of_each_call():
    ours, eager = pair("llama")
    packed = one_row()
    tokens = packed["input_ids"]
    mask = masking_utils.create_causal_mask(
        ours.config, ours.model.embed_tokens(tokens), None, None
    )
    ours(**packed, attention_mask=mask)
    whole = ours(tokens, attention_mask=mask, position_ids=torch.arange(TOKENS)[None])
    torch.testing.assert_close(whole.logits, eager(tokens).logits)


def test_a_vision_tower_ignores_the_offsets_of_the_text():
    text = {
        "vocab_size": 100,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
    }
    vision = {"depth": 1, "num_heads": 2, "embed_dim": 32, "hidden_size": 32}
    vision |= {"patch_size": 2, "temporal_patch_size": 1, "initializer_range": 0.2}
    offsets = torch.tensor([0, 6, 9])
    inputs = {
        "input_ids": torch.tensor([[5, 99, 99, 99, 99, 6, 7, 8, 9]]),
        "position_ids": torch.tensor([0, 1, 2, 3, 4, 5, 0, 1, 2]).expand(4, 1, -1),
        "pixel_values": torch.randn(16, 12),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "use_cache": False,
    }

    def states(attention):
        torch.manual_seed(0)
        config = transformers.Qwen2VLConfig(
            text_config=text, vision_config=vision, image_token_id=99
        )
        model = transformers.AutoModel.from_config(config, attn_implementation=attention)
        return model(**inputs, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).last_hidden_state

    warpmax.transformers.register()
    torch.testing.assert_close(states("warpmax"), states("eager"))
