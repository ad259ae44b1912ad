"""Small configurations, made from each model type's defaults by the names of their fields."""

import copy
import functools
import re
from typing import NamedTuple

import torch
import transformers

from .exceptions import FIELDS

WIDTH, HEADS, HEAD_SIZE, WINDOW, VOCABULARY = 64, 4, 16, 5, 320

# The first pattern that matches a field's whole name caps it.
_SHORTER = {
    r"(attention_)?sliding_window(_size)?|attention_chunk_size": WINDOW,
    r"local_attention": 2 * WINDOW - 2,
    r"(.*_)?experts_per_tok(en)?|moe_k|moe_top_?k": 2,
    r"(.*_)?(num|n)_(local_|routed_|zero_)?experts|zero_expert_num": 4,
    r"n_groups?|topk_group|mamba_n_groups": 1,
    r"mamba_chunk_size": 8,
    r"ngram_vocab_size_base": VOCABULARY,
    r".*(intermediate|ffn|ff|mlp|feed_?forward|inner|expert)_?(hidden_)?(size|dim)(_mlp)?": WIDTH,
    r"d_ff|d_inner|dim_feedforward|(.*_)?linear_units|moe_hidden_size": WIDTH,
}
_NARROWER = {
    r"(.*_)?(key_value|kv)_heads": HEADS // 2,
    r"linear_num_.*heads": HEADS,
    r"mamba_(n|num)_heads": 2 * HEADS,
    r"(.*_)?(n|num|attention)_heads?|heads": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD_SIZE // 2,
    r"(.*_)?head_(dim|size)|d_kv|(mamba_)?d_head|dim_head|kv_channels": HEAD_SIZE,
    r"query_pre_attn_scalar|.*_lora_rank|.*state_size|mamba_d_state": HEAD_SIZE,
    r"(.*_)?hidden_(size|dim)(_.*)?|d_model|n_embd|dim|(.*_)?emb(ed|edding)?_(dim|size)": WIDTH,
    r"(.*_)?proj(ection)?_(dims?|size)|output_dim|conv_dim|subsampling_conv_channels": WIDTH,
}
_DEPTHS = r"(.*_)?(num|n)_((hidden|decoder|encoder)_)?layers?|(.*coder_)?layers|depth"
_LAYER_NUMBERS = r"indexes|indices|idxs?|layers|layer_ids"


class _Recipe(NamedTuple):
    caps: dict
    fills_gaps: bool = False
    shrinks_images: bool = True


# Tried in turn. Six layers hold most models' pattern of local and global attention.
_RECIPES = [
    _Recipe({**_SHORTER, **_NARROWER, _DEPTHS: 6}),
    _Recipe({**_SHORTER, **_NARROWER, _DEPTHS: 6}, fills_gaps=True),
    _Recipe({**_SHORTER, **_NARROWER, _DEPTHS: 6}, shrinks_images=False),
    _Recipe({**_SHORTER, **_NARROWER}),
    _Recipe({**_SHORTER, **_NARROWER}, fills_gaps=True),
    _Recipe({**_SHORTER, _DEPTHS: 2}),
    _Recipe({_DEPTHS: 2}, shrinks_images=False),
]


def _capped(name, value, caps):
    cap = next((cap for pattern, cap in caps.items() if re.fullmatch(pattern, name)), None)
    if cap and name == "conv_dim":
        return [cap] * len(value)
    return min(value, cap) if cap and type(value) is int else value


def _shrunk(fields, recipe):
    if fields.get("model_type") == "timm_backbone":  # timm is not among the tests' packages
        return {"model_type": "resnet", "depths": [1] * 4, "out_indices": fields["out_indices"]}
    small = {
        name: _shrunk(value, recipe)
        if isinstance(value, dict)
        else _capped(str(name), value, recipe.caps)
        for name, value in fields.items()
    }
    _keep_heads_consistent(fields, small)
    _keep_layers_consistent(fields, small)
    _shrink_vocabulary(small)
    if recipe.shrinks_images:
        _shrink_images(small)
    else:
        _quarter_large_images(small)
    if recipe.fills_gaps:
        _fill_gaps(small)
    return small | FIELDS.get(fields.get("model_type"), {})


def _keep_heads_consistent(fields, small):
    heads, groups = "num_attention_heads", "num_key_value_heads"
    if type(small.get(heads)) is not int or small[heads] == fields[heads]:
        return
    if type(small.get(groups)) is int:
        ungrouped = fields[groups] == fields[heads] or small[groups] > small[heads]
        small[groups] = small[heads] if ungrouped else small[groups]
    if "qk_rope_head_dim" in fields and fields.get("head_dim") == fields["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]


def _keep_layers_consistent(fields, small):
    """Lists with an entry for each layer keep every kind, and layer numbers stay in range."""
    depths = [name for name in fields if re.fullmatch(_DEPTHS, str(name))]
    depth = "num_hidden_layers" if "num_hidden_layers" in depths else next(iter(depths), None)
    before, after = fields.get(depth), small.get(depth)
    if before == after:
        return
    for name, value in fields.items():
        if name in ("stage_names", "out_features", "out_indices"):
            del small[name]
        elif name == "per_layer_config" and value:
            small[name] = {n: own for n, own in small[name].items() if int(n) < after}
        elif not isinstance(value, list | tuple):
            continue
        elif len(value) == before:
            missing = list({str(v): v for v in value if v not in value[:after]}.values())
            small[name] = [*value[: max(after - len(missing), 1)], *missing][:after]
        elif re.search(_LAYER_NUMBERS, name) and all(type(number) is int for number in value):
            small[name] = sorted({number * after // before for number in value})


def _shrink_vocabulary(small):
    """Special tokens keep distinct ids, above those that the inputs use."""
    for name, value in small.items():
        if type(value) is not int:
            continue
        if re.fullmatch(r"(text_|unpadded_)?vocab_size(_per_layer_input)?", str(name)):
            small[name] = VOCABULARY if value > 20_000 else value
        elif re.fullmatch(r".*_(token_id|token_index|patch_id)", str(name)) and value >= VOCABULARY:
            small[name] = 100 + value % 211


def _shrink_images(small):
    image, patch = small.get("image_size"), small.get("patch_size")
    if type(image) is int and type(patch) is int and patch > 7:
        small["image_size"] = min(image, 4 * patch)
    elif type(image) is int and patch is None:
        small["image_size"] = min(image, 64)


def _quarter_large_images(small):
    """SAM and its kin spell out the sizes of their feature maps."""
    for name in ("backbone_feature_sizes", "memory_attention_rope_feat_sizes"):
        if small.get(name):
            small[name] = (torch.tensor(small[name]) // 4).tolist()
    for name, least in (("image_size", 1000), ("image_embedding_size", 64)):
        if small.get(name) and torch.tensor(small[name]).min() >= least:
            small[name] = (torch.tensor(small[name]) // 4).tolist()


def _fill_gaps(small):
    """Some defaults leave out what the model needs, or count in the default head size."""
    for name, value in _GAPS.items():
        if small.get(name, 0) is None:
            small[name] = value
    rope = small.get("rope_parameters")
    if isinstance(rope, dict) and "rope_type" in rope:
        pairs = int(HEAD_SIZE * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]


_GAPS = {
    "pad_token_id": 0,
    "vocab_size": VOCABULARY,
    "head_dim": HEAD_SIZE,
    "num_key_value_heads": HEADS,
    "num_experts_per_tok": 2,
    "num_experts": 4,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "prediction_length": 4,
    "context_length": 8,
    "attn_layer_indices": [1],
    "shared_expert_intermediate_size": WIDTH,
    "vocabulary_map": {"<image>": 100},
}


def small_configs(model_type):
    """Functions that each make a configuration, smallest first. Any of them may raise."""
    config_class = transformers.CONFIG_MAPPING[model_type]

    def make(recipe):
        return config_class.from_dict(copy.deepcopy(_shrunk(config_class().to_dict(), recipe)))

    return [functools.partial(make, recipe) for recipe in _RECIPES]
