"""Small random transformers models, and inputs for them."""

import torch
import transformers

import warpmax

warpmax.transformers.register()

LAYERS, TOKENS, WINDOW = 2, 21, 6
SMALL = {
    "vocab_size": 97,
    "hidden_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # large enough that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 64}
SETTINGS = {
    "llama": GROUPED,
    "gemma2": {
        **GROUPED,
        "sliding_window": WINDOW,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 24,
    },
    "gemma4_text": {
        **GROUPED,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
    },
    "gpt_oss": {
        **GROUPED,
        "sliding_window": WINDOW,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "experts_implementation": "eager",
    },
    "llama4_text": {
        **GROUPED,
        "attention_chunk_size": WINDOW,
        "moe_layers": [],
        "intermediate_size_mlp": 64,
    },
    "modernbert": {"local_attention": WINDOW, "intermediate_size": 64},
    "t5": {"d_kv": 16, "d_ff": 64, "num_decoder_layers": LAYERS, "decoder_start_token_id": 0},
    "bert": {"intermediate_size": 64},
    "xglm": {"ffn_dim": 64},
    "doge": {"intermediate_size": 64},
}
AUTO_CLASSES = {
    "bert": transformers.AutoModelForMaskedLM,
    "modernbert": transformers.AutoModelForMaskedLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
}


def build(kind, attention, device="cpu", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | SETTINGS.get(kind, {}) | settings)
    auto_class = AUTO_CLASSES.get(kind, transformers.AutoModelForCausalLM)
    return auto_class.from_config(config, attn_implementation=attention).to(device).eval()


def pair(kind, device="cpu"):
    return build(kind, "warpmax", device), build(kind, "eager", device)


def batch(device="cpu", padding=None, tokens=TOKENS):
    inputs = {"input_ids": torch.randint(2, 97, (2, tokens), device=device)}
    if padding:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs["attention_mask"][1, slice(5) if padding == "left" else slice(-5, None)] = 0
    return inputs
