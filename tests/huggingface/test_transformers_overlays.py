"""Masks that are more than a band reach the layers as ranges."""

import contextlib

import pytest
import torch
import transformers
from transformers import masking_utils
from transformers_checks import assert_same_results, results
from transformers_models import GROUPED, LAYERS, SMALL, TOKENS, WINDOW, batch, build, pair

IMAGE_TOKEN = 96


@contextlib.contextmanager
def saving_no_matrix():
    def check(tensor):
        assert tensor.shape[-2:] != (TOKENS, TOKENS), "a matrix is saved for the backward pass"
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(check, lambda tensor: tensor):
        yield


def gemma_3(attention, device):
    torch.manual_seed(0)
    text = SMALL | GROUPED | {"sliding_window": WINDOW}
    text["layer_types"] = ["sliding_attention", "full_attention"]
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=IMAGE_TOKEN
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation=attention
    )
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model.to(device).eval()


@pytest.mark.parametrize("padding", [None, "left"])
def test_gemma_3_with_images(device, padding):
    inputs = batch(device, padding)
    tokens = inputs["input_ids"].clamp_(max=IMAGE_TOKEN - 1)
    tokens[0, 2:6] = tokens[0, 12:16] = tokens[1, 9:13] = IMAGE_TOKEN
    inputs["token_type_ids"] = (tokens == IMAGE_TOKEN).long()
    inputs["pixel_values"] = torch.randn(3, 3, 8, 8, device=device)
    with saving_no_matrix():
        got = results(gemma_3("warpmax", device), inputs, inputs.get("attention_mask"))
    assert_same_results(
        got, results(gemma_3("eager", device), inputs, inputs.get("attention_mask"))
    )


def test_a_packed_and_padded_llama(device, attention_calls):
    ours, eager = pair("llama", device)
    inputs = batch(device, "right")
    offsets = torch.tensor([0, 9, TOKENS, TOKENS + 4, 2 * TOKENS], device=device)
    ids = torch.bucketize(torch.arange(2 * TOKENS, device=device), offsets, right=True).view(
        2, 1, -1
    )
    keep = inputs["attention_mask"]
    added = torch.where((ids[..., None] == ids[:, None]).tril(), 0, -torch.inf)
    with saving_no_matrix():
        got = results(ours, inputs | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}, keep)
    assert_same_results(got, results(eager, inputs | {"attention_mask": added}, keep))
    assert len(attention_calls) == LAYERS
    assert len({id(call.ranges) for call in attention_calls}) == 1


@pytest.mark.parametrize(("kind", "rows"), [("llama", 1), ("gemma2", 2)])
def test_packing_under_compile(kind, rows):
    model = build(kind, "warpmax")
    inputs = {"input_ids": batch()["input_ids"][:rows], "use_cache": rows == 1}
    inputs["position_ids"] = torch.arange(TOKENS)[None] % 8
    want = results(model, inputs)
    model.compile(fullgraph=True, backend="eager")
    results(model, inputs)
    with saving_no_matrix():
        assert_same_results(results(model, inputs), want)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("period", "runs"), [(7, 3), (2, 11)])
def test_blocks_in_many_runs(compiled, period, runs):
    """They take a matrix where there are too many, or where nobody can count them."""
    ours, eager = pair("llama")
    positions = torch.arange(TOKENS).expand(2, -1)

    def make_mask(config):
        return masking_utils.create_causal_mask(
            config,
            torch.zeros(2, TOKENS, 1),
            None,
            None,
            positions,
            block_sequence_ids=positions % period,
        )

    make_ours = torch.compile(make_mask, fullgraph=True, backend="eager") if compiled else make_mask
    mask, inputs = make_ours(ours.config), batch()
    assert (mask.ranges is None) == (compiled or runs > 8)
    want = results(eager, inputs | {"attention_mask": make_mask(eager.config)})
    assert_same_results(results(ours, inputs | {"attention_mask": mask}), want)


def test_a_compiled_mask_is_never_taken_for_one_run_wrongly():
    make_mask, ids = transformers.AttentionMaskInterface()["warpmax"], torch.arange(8)[None] % 2

    @torch.compile(fullgraph=True, backend="eager")
    def ranges_of(part):
        function = masking_utils.and_masks(masking_utils.causal_mask_function, part)
        return make_mask(1, 8, 8, mask_function=function).ranges

    blocks = masking_utils.blockwise_overlay(ids)
    assert ranges_of(masking_utils.or_masks(blocks)) is None
    with pytest.raises(RuntimeError, match="use_vmap=True"):
        ranges_of(blocks)


@pytest.mark.filterwarnings("ignore:This model reads")
def test_ranges_move_and_turn_into_eagers_matrix():
    arguments = torch.zeros(2, TOKENS, 1), batch(padding="left")["attention_mask"], None
    ours, eager = (
        masking_utils.create_chunked_causal_mask(model.config, *arguments)
        for model in pair("llama4_text")
    )
    assert ours.to("meta").ranges.is_meta
    assert torch.equal(ours.to(torch.float64), eager.double())
