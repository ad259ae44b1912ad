"""Vision and audio towers attend within all their windows in one call a layer."""

import copy
import importlib
import inspect
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import is_flash_attention_requested
from transformers_checks import assert_same_results

import warpmax
from warpmax.transformers import _towers

warpmax.transformers.register()

LAYERS = 2
GRIDS = [[1, 8, 6], [2, 4, 4]]  # an image, and a video of two frames
SMALL = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 2, "initializer_range": 0.2}
QWEN = SMALL | {"depth": LAYERS, "num_heads": 2, "temporal_patch_size": 1, "out_hidden_size": 32}
TOWERS = {
    "qwen2_5_vl": (
        "Qwen2_5_VisionTransformerPretrainedModel",
        QWEN | {"window_size": 8, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": ("Qwen3VLVisionModel", QWEN | {"deepstack_visual_indexes": []}),
    "video_llama_3": (
        "VideoLlama3VisionModel",
        SMALL | {"num_hidden_layers": LAYERS, "num_attention_heads": 2},
    ),
}


def build(kind, attention, device="cpu"):
    name, settings = TOWERS[kind]
    tower = getattr(importlib.import_module(f"transformers.models.{kind}.modeling_{kind}"), name)
    config = type(transformers.AutoConfig.for_model(kind).vision_config)(**settings)
    torch.manual_seed(0)
    return tower._from_config(config, attn_implementation=attention).to(device)


def run(tower, **keywords):
    torch.manual_seed(1)
    grids = torch.tensor(GRIDS, device=tower.device)
    if "merge_sizes" in inspect.signature(tower.forward).parameters:
        keywords["merge_sizes"] = grids.new_ones(len(GRIDS))
    return tower(torch.randn(80, 12, device=tower.device), grids, **keywords)


def results(tower, **keywords):
    states = run(tower, **keywords).last_hidden_state
    tower.zero_grad()
    (states * torch.randn_like(states)).sum().backward()
    gradients = {name: p.grad for name, p in tower.named_parameters() if p.grad is not None}
    return states.detach(), gradients


@pytest.mark.parametrize("kind", TOWERS)
def test_one_call_a_layer_gives_eagers_results(device, kind, attention_calls):
    got = results(build(kind, "warpmax", device))
    assert [call.cu_seqlens_q is not None for call in attention_calls] == [True] * LAYERS
    assert_same_results(got, results(build(kind, "eager", device)))


def test_other_implementations_still_loop(attention_calls):
    tower = build("qwen2_5_vl", "warpmax")
    tower.set_attn_implementation("sdpa")
    sdpa = torch.nn.functional.scaled_dot_product_attention
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=sdpa) as pytorchs:
        want = results(tower)
    assert (pytorchs.call_count, attention_calls) == (6 + 3, [])  # windows, then frames
    tower.set_attn_implementation("warpmax")
    assert_same_results(results(copy.deepcopy(tower)), want)
    assert len(attention_calls) == LAYERS
    assert not is_flash_attention_requested(tower.config)


@pytest.mark.parametrize("output_attentions", [False, True])
def test_checkpointing_recomputes_the_same_branch(output_attentions):
    tower = build("qwen2_5_vl", "warpmax").train()
    want = results(tower)
    tower.gradient_checkpointing_enable()
    assert_same_results(results(tower, output_attentions=output_attentions), want)


def test_attention_maps_keep_eagers_form():
    towers = (build("video_llama_3", attention) for attention in ("warpmax", "eager"))
    got, want = (run(tower, output_attentions=True).attentions for tower in towers)
    assert len(want) == LAYERS
    torch.testing.assert_close(got, want)


def test_a_layer_compiles_whole():
    """The loop could not, as it reads the offsets."""
    layer = build("qwen2_5_vl", "warpmax").blocks[0].attn
    inputs = torch.randn(9, 32), torch.tensor([0, 4, 9])
    angles = {"position_embeddings": torch.randn(2, 9, 16).unbind()}
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    want = build("qwen2_5_vl", "eager").blocks[0].attn(*inputs, **angles)
    torch.testing.assert_close(compiled(*inputs, **angles), want)


def test_every_loop_of_transformers_is_recognised():
    """So that a release which changes their form does not slow them unseen."""
    missed, count = [], 0
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        if "cu_seq_lens_q=cu_seqlens" not in path.read_text():
            continue
        file = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
        for name, member in inspect.getmembers(file, inspect.isclass):
            forward = vars(member).get("forward") if name.endswith("Attention") else None
            source = inspect.getsource(forward) if forward else ""
            if "is_flash_attention_requested" in source and "zip(*splits)" in source:
                count += 1
                _towers.pack_windows(member)
                missed += [] if member.forward.__code__.co_filename == _towers.__file__ else [name]
    assert count > 20
    assert not missed


class Windows(nn.Module):
    """A layer in a model's own code, with several rows and a decorator."""

    @deprecate_kwarg("cuts", new_name="offsets", version="99")
    def forward(self, x, offsets, **kwargs):
        attend = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
        if is_flash_attention_requested(self.config):
            return attend(
                self,
                *(x, x, x, None),
                cu_seq_lens_q=offsets,
                cu_seq_lens_k=offsets,
                max_length_q=None,
                max_length_k=None,
                **kwargs,
            )[0]
        parts = x.split(offsets.diff().tolist(), 2)
        return torch.cat([attend(self, part, part, part, None, **kwargs)[0] for part in parts], 1)


class Fallback(nn.Module):
    """As in SAM, the question is about something else."""

    def forward(self, x, offsets, **kwargs):
        attend = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
        if is_flash_attention_requested(self.config):
            attend = ALL_ATTENTION_FUNCTIONS["sdpa"]
        return attend(self, x, x, x, None, **kwargs)[0]


class OwnTower(transformers.PreTrainedModel):
    config_class = transformers.PreTrainedConfig


@pytest.mark.parametrize(("layer_class", "lengths"), [(Windows, [4, 5]), (Fallback, [9])])
def test_a_models_own_code(device, layer_class, lengths, attention_calls):
    layer = layer_class()
    layer.config = OwnTower(transformers.PreTrainedConfig(attn_implementation="warpmax")).config
    x = torch.randn(3, 2, 9, 8, device=device)
    got = layer(x, torch.tensor([0, 4, 9], device=device))
    assert len(attention_calls) == 1
    sdpa = torch.nn.functional.scaled_dot_product_attention
    want = torch.cat([sdpa(part, part, part) for part in x.split(lengths, 2)], 2)
    torch.testing.assert_close(got, want.transpose(1, 2))
